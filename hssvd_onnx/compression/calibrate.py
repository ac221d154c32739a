"""Finding what may be changed, and gathering its statistics."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import Scene
from hssvd_onnx.analysis.sites import Table
from hssvd_onnx.arrays import Feed
from hssvd_onnx.calibration.cache import cache_path, cached
from hssvd_onnx.calibration.model import Survey
from hssvd_onnx.calibration.settings import Settings
from hssvd_onnx.calibration.statistics import Statistics, collect
from hssvd_onnx.compression.methods import Method
from hssvd_onnx.data.dataset import Samples
from hssvd_onnx.drift.evaluator import Judge
from hssvd_onnx.options import Options
from hssvd_onnx.passes.factorization.low_rank import why_not
from hssvd_onnx.system.progress import Progress

_GRADIENT_SAMPLES = 128, 512


def survey_of(scene: Scene, method: Method, judge: Judge | None, options: Options, progress: Progress) -> Survey:
    settings = _settings(method, options)
    others = [site for site in scene.others if scene.selection.allows(site.name)]
    found = [
        *(layer for layer in scene.layers if not (layer.groups > 1 and why_not(layer))),
        *(site for site in others if settings.budget == "size" or not isinstance(site, Table)),
    ]
    place = {node: index for index, node in enumerate(scene.ops)}
    sites = sorted(found, key=lambda site: place[site.nodes[0]])
    survey = partial(Survey, **vars(scene), sites=sites, settings=settings)
    if not judge or method.learns == "nothing" or not sites:
        return survey(statistics=Statistics({}), samples=[])
    survey, gradients = partial(survey, padding=judge.data.padding), method.learns == "gradients"
    samples = used = judge.data.fit
    if gradients:
        if judge.data.views and (viewed := judge.data.views.for_fitting(samples, options.seed)):
            samples = Samples.of(viewed)
        used = samples[: _gradient_samples(scene, sites, samples)]
    gather = partial(collect, scene.graph, sites, used, judge, gradients, options.seed, options.provider, progress)
    if options.cache is None:
        return survey(statistics=gather(), samples=samples)
    others_that_matter = method.learns, options.seed, [(x.name, x.kind, x.limit) for x in judge.measures]
    path = cache_path(Path(options.cache), scene.graph, sites, used, others_that_matter)
    return survey(statistics=cached(path, sites, gather), samples=samples)


def _settings(method: Method, options: Options) -> Settings:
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


def _gradient_samples(scene: Scene, sites: Sequence[Layer], samples: Sequence[Feed]) -> int:
    """Enough for four rows to each column of the widest covariance. Layers that see one row a sample get what comes."""
    sizes = [sum(value.size for value in feed.values()) for feed in (scene.trace.feed, *samples[:16])]
    trimmed = min(float(np.mean(sizes[1:])) / max(sizes[0], 1), 1)
    positions = [(site.strip, scene.op(site).positions) for site in sites]
    needs = [4 * strip / (count * trimmed) for strip, count in positions if count > 1]
    return int(np.clip(max(needs, default=np.inf), *_GRADIENT_SAMPLES))
