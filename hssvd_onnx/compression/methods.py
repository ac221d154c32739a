"""A method is a choice of forms, of statistics, and of whether to probe and refit."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.linalg.forms import Forms
from hssvd_onnx.options import OptimizeOptions
from hssvd_onnx.passes.candidates import Candidates, Proposal
from hssvd_onnx.passes.factorization import embedding, low_rank, published, recurrent, tensor_train, tucker
from hssvd_onnx.passes.pruning import channels, heads


@dataclass(frozen=True)
class Method:
    name: str
    proposals: Sequence[Callable[[CalibratedModel], Iterable[Proposal]]]
    needs_data: bool = True
    published: bool = False
    """Its own forms alone, with no regard for whether the target runs them faster."""
    learns: Literal["nothing", "inputs", "gradients"] = "gradients"
    """What it takes from data. With gradients come probes and the refit."""
    saves: str = "flops"
    """What a published method makes least under a drift limit."""


def _by_energy(groups: Callable[[CalibratedModel, Layer], list[Forms]], calibrated: CalibratedModel) -> list[Proposal]:
    """One SVD for each layer, at every rank."""

    def propose(layer: Layer) -> list[Candidates]:
        ranks = np.arange(1, min(layer.outputs // layer.groups, layer.weight.shape[1]))
        return [
            low_rank.LowRank(
                calibrated, [layer], low_rank.pair_form(layer.geometry), groups(calibrated, layer), [ranks]
            )
        ]

    return [partial(propose, layer) for layer in low_rank.candidates(calibrated)]


def _whitened(calibrated: CalibratedModel, layer: Layer) -> list[Forms]:
    """BALF whitens by the second moment, mean included, and leaves the bias alone."""
    result = []
    for weight, w in ((forms.weight, forms.weighting) for forms in low_rank.by_groups(calibrated, layer)):
        if w.response is None:
            moments = replace(w, strip=w.strip + np.outer(w.mean, w.mean))
        else:
            moments = replace(w, response=w.response + np.outer(weight @ w.mean, weight @ w.mean))
        result.append(Forms(weight, replace(moments, mean=np.zeros_like(w.mean))))
    return result


FACTORIZING = (low_rank.proposals, recurrent.proposals, embedding.proposals, published.hssvd, tensor_train.proposals)
NARROWING = (channels.proposals, heads.proposals)
_paper = partial(Method, needs_data=False, published=True)
METHODS = {
    method.name: method
    for method in (
        Method("auto", (*FACTORIZING, *NARROWING)),
        Method("factorize", FACTORIZING),
        Method("narrow", NARROWING),
        _paper("svd", [partial(_by_energy, low_rank.by_groups)], learns="nothing"),
        _paper("balf", [partial(_by_energy, _whitened)], learns="inputs", needs_data=True),
        _paper("hssvd", [published.hssvd], saves="size"),
        _paper("kcpstack", [published.kcpstack]),
        _paper("tucker", [tucker.proposals]),
        _paper("tucker-pca", [tucker.pca_proposals]),
        _paper("htt", [tensor_train.hypoformer], saves="size"),
    )
}


def choose_method(options: OptimizeOptions, has_data: bool) -> Method:
    one_of("--method", options.method, METHODS)
    method, budget = METHODS[options.method], options.budget
    if method.name == "tucker-pca" and not options.training:
        raise UsageError("--method tucker-pca changes the basis across activations, so it needs --finetune")
    if not has_data and (method.name != "auto" or budget):
        if method.needs_data:
            asked = f"--{budget[0]}" if budget else f"--method {method.name}"
            raise UsageError(f"{asked} loses accuracy, so it needs sample inputs: give --calib")
        if options.max_drift or not (budget or options.fixes_ranks):
            raise UsageError(f"without --calib, --method {method.name} needs --flops, --size or --latency, and no more")
    return replace(method, learns="nothing") if options.mse else method  # that bound is on the weights themselves
