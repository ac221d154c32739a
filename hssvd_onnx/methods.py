"""A method is a choice of forms, of statistics, and of whether to probe and refit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hssvd_onnx.graph.layers import Layer
from hssvd_onnx.linalg.forms import Forms
from hssvd_onnx.linalg.moments import Weighting
from hssvd_onnx.passes import embedding, heads, lowrank, narrowing, recurrent
from hssvd_onnx.passes.offer import Curve, Survey

Proposal = Callable[[], Sequence[Curve]]


@dataclass(frozen=True)
class Method:
    name: str
    proposals: Sequence[Callable[[Survey], Sequence[Proposal]]]
    needs_data: bool = True
    published: bool = False
    """As its paper has it: no gradients, probes or refit, and no regard for the target."""


def _by_energy(weighting: Callable[[Survey, Layer], list[Weighting]], survey: Survey) -> list[Proposal]:
    """One SVD for each layer, and ranks that keep the greatest sum of the layers' shares of energy."""

    def propose(layer: Layer) -> list[Curve]:
        groups = list(map(Forms, np.split(layer.weight, layer.groups), weighting(survey, layer)))
        form = lowrank.MATRIX if layer.window.taps == 1 else lowrank.REDUCE_OUTPUTS
        offer = lowrank.LowRank(survey, [layer], form, groups, every_rank=True)
        offer.drift = offer.drift / max(offer.energy, 1e-30)
        return [offer] if len(offer.ranks) else []

    return [partial(propose, layer) for layer in lowrank.candidates(survey)]


def _plain(survey: Survey, layer: Layer) -> list[Weighting]:
    return [Weighting.plain(weight, layer.window.kernel) for weight in np.split(layer.weight, layer.groups)]


def _whitened(survey: Survey, layer: Layer) -> list[Weighting]:
    """BALF whitens by the second moment, mean included, and leaves the bias alone."""
    result = []
    for weight, w in zip(
        np.split(layer.weight, layer.groups), survey.statistics.layers[layer.name].groups, strict=True
    ):
        if w.response is None:
            moments = replace(w, strip=w.strip + np.outer(w.mean, w.mean))
        else:
            moments = replace(w, response=w.response + np.outer(weight @ w.mean, weight @ w.mean))
        result.append(replace(moments, mean=np.zeros_like(w.mean)))
    return result


FACTORIZING = (lowrank.proposals, recurrent.proposals, embedding.proposals)
NARROWING = (narrowing.proposals, heads.proposals)
METHODS = {
    method.name: method
    for method in (
        Method("auto", (*FACTORIZING, *NARROWING)),
        Method("factorize", FACTORIZING),
        Method("narrow", NARROWING),
        Method("svd", [partial(_by_energy, _plain)], needs_data=False, published=True),
        Method("balf", [partial(_by_energy, _whitened)], published=True),
    )
}
