"""Finding what may be changed, and gathering its statistics."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.analysis.tables_and_cells import Table
from hssvd_onnx.arrays import Feed
from hssvd_onnx.calibration.cache import cache_path, cached
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.calibration.sequences import choose_sequences
from hssvd_onnx.calibration.statistics import Statistics, collect
from hssvd_onnx.compression.context import Context
from hssvd_onnx.data.dataset import Samples
from hssvd_onnx.graph.branches import BRANCHES, conditionals, only_in
from hssvd_onnx.passes.factorization.low_rank import why_not

_log = logging.getLogger(__name__)

_GRADIENT_SAMPLES = 128, 512


def calibrate(context: Context, analysis: ModelAnalysis, teacher: ModelAnalysis | None = None) -> CalibratedModel:
    """`teacher` is for a model that no longer computes what the original does."""
    method, options, evaluator = context.method, context.options, context.reference.evaluator
    sites = _sites(
        analysis,
        with_tables=method.saves == "size",
        with_depthwise=method.refits_whole_layers,
    )
    model = CalibratedModel(**vars(analysis), sites=sites, statistics=Statistics({}), samples=[], saves=method.saves)
    if not evaluator or method.learns == "nothing" or not sites:
        return model
    data, gradients = evaluator.data, method.learns == "gradients"
    samples = used = data.fit
    if sequences := choose_sequences(analysis, evaluator):
        used = sequences
    elif gradients:
        if data.views and (viewed := data.views.for_fitting(samples, options.seed)):
            samples = Samples.of(viewed)
        used = samples[: _gradient_samples(analysis, sites, samples)]
    _log.info("gathering the statistics of %d layers on %d samples", len(sites), len(used))

    def gather() -> Statistics:
        return collect(
            analysis.graph, sites, used, evaluator, gradients, options.seed, options.provider, options.progress
        )

    if options.cache is None:
        statistics = gather()
    else:
        states = sorted(context.reference.states.items())
        job = method.learns, options.seed, [(x.name, x.kind, x.limit) for x in evaluator.metrics], states
        statistics = cached(cache_path(Path(options.cache), analysis.graph, sites, used, job), sites, gather)
    model = replace(model, statistics=statistics, samples=samples, padding=data.padding, teacher=teacher)
    return replace(model, stream=data.stream, sequences=sequences)


def _sites(analysis: ModelAnalysis, with_tables: bool, with_depthwise: bool) -> list[Site]:
    others = [site for site in analysis.others if analysis.allows(site.name)]
    found = [
        *(x for x in analysis.layers if x.groups == 1 or not why_not(x) or (with_depthwise and x.is_depthwise)),
        *(site for site in others if with_tables or not isinstance(site, Table)),
    ]
    place = {node: index for index, node in enumerate(analysis.ops)}
    return sorted(found, key=lambda site: place[site.nodes[0]])


def _gradient_samples(analysis: ModelAnalysis, sites: Sequence[Site], samples: Sequence[Feed]) -> int:
    """Enough for four rows to each column of the widest covariance. Layers that see one row a sample get what comes."""
    if any(all(only_in(analysis.graph, x, branch) for branch in BRANCHES) for x in conditionals(analysis.graph)):
        return len(samples)  # each branch has only some of them
    sizes = [sum(value.size for value in feed.values()) for feed in (analysis.trace.feed, *samples[:16])]
    trimmed = min(float(np.mean(sizes[1:])) / max(sizes[0], 1), 1)
    positions = [(site.strip, analysis.op(site).positions) for site in sites]
    needs = [4 * strip / (count * trimmed) for strip, count in positions if count > 1]
    return int(np.clip(max(needs, default=np.inf), *_GRADIENT_SAMPLES))
