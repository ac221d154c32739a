"""Finding what may be changed, and gathering its statistics."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.analysis.tables_and_cells import Table
from hssvd_onnx.arrays import Feed
from hssvd_onnx.calibration.cache import cache_path, cached
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.calibration.settings import Settings
from hssvd_onnx.calibration.statistics import Statistics, collect
from hssvd_onnx.compression.methods import Method
from hssvd_onnx.data.dataset import Samples
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.options import OptimizeOptions
from hssvd_onnx.passes.factorization.low_rank import why_not
from hssvd_onnx.system.progress import Progress

_GRADIENT_SAMPLES = 128, 512


def calibrate(
    analysis: ModelAnalysis,
    method: Method,
    evaluator: DriftEvaluator | None,
    options: OptimizeOptions,
    progress: Progress,
) -> CalibratedModel:
    settings = _settings(method, options)
    others = [site for site in analysis.others if analysis.allows(site.name)]
    found = [
        *(layer for layer in analysis.layers if not (layer.groups > 1 and why_not(layer))),
        *(site for site in others if settings.budget == "size" or not isinstance(site, Table)),
    ]
    place = {node: index for index, node in enumerate(analysis.ops)}
    sites = sorted(found, key=lambda site: place[site.nodes[0]])
    calibrated = partial(CalibratedModel, **vars(analysis), sites=sites, settings=settings)
    if not evaluator or method.learns == "nothing" or not sites:
        return calibrated(statistics=Statistics({}), samples=[])
    calibrated, gradients = partial(calibrated, padding=evaluator.data.padding), method.learns == "gradients"
    samples = used = evaluator.data.fit
    if gradients:
        if evaluator.data.views and (viewed := evaluator.data.views.for_fitting(samples, options.seed)):
            samples = Samples.of(viewed)
        used = samples[: _gradient_samples(analysis, sites, samples)]
    gather = partial(
        collect, analysis.graph, sites, used, evaluator, gradients, options.seed, options.provider, progress
    )
    if options.cache is None:
        return calibrated(statistics=gather(), samples=samples)
    others_that_matter = method.learns, options.seed, [(x.name, x.kind, x.limit) for x in evaluator.metrics]
    path = cache_path(Path(options.cache), analysis.graph, sites, used, others_that_matter)
    return calibrated(statistics=cached(path, sites, gather), samples=samples)


def _settings(method: Method, options: OptimizeOptions) -> Settings:
    ranks = options.ranks or ()
    return Settings(
        options.budget[0] if options.budget else method.saves,
        options.fixes_ranks,
        not method.published,
        ranks[0] if len(ranks) == 3 else None,
        [[rank] for rank in ranks[-2:]] or None,
        options.mse,
        Settings.alpha if options.alpha is None else options.alpha,
    )


def _gradient_samples(analysis: ModelAnalysis, sites: Sequence[Site], samples: Sequence[Feed]) -> int:
    """Enough for four rows to each column of the widest covariance. Layers that see one row a sample get what comes."""
    sizes = [sum(value.size for value in feed.values()) for feed in (analysis.trace.feed, *samples[:16])]
    trimmed = min(float(np.mean(sizes[1:])) / max(sizes[0], 1), 1)
    positions = [(site.strip, analysis.op(site).positions) for site in sites]
    needs = [4 * strip / (count * trimmed) for strip, count in positions if count > 1]
    return int(np.clip(max(needs, default=np.inf), *_GRADIENT_SAMPLES))
