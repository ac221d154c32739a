"""The stages that bring a model to int8. Precisions are chosen first, so that ranks are priced as they will run."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.quantized import quantized_nodes
from hssvd_onnx.compression.budgets import time_saved
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.precision_search import PrecisionSearch
from hssvd_onnx.compression.working import Contribution, Quantized, WorkingModel, apply_exact
from hssvd_onnx.drift.rounding import relative_change
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.passes import ExactPass, Skip
from hssvd_onnx.passes.float16 import reading_raw_inputs
from hssvd_onnx.passes.quantization.equalization import EqualizeChannels
from hssvd_onnx.passes.quantization.finder import chosen_kernels, find_kernels
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.passes.quantization.opset import RaiseOpset
from hssvd_onnx.passes.quantization.precision import Noise, PrecisionChoice
from hssvd_onnx.passes.quantization.quantizer import round_plainly
from hssvd_onnx.targets.timing import LEAST_SPEEDUP, own_share

_log = logging.getLogger(__name__)
_OPSET, _PER_CHANNEL_OPSET = 11, 13
_EQUALIZING_SAMPLES = 32
_MOST_UNCHECKED = 0.2
"""Without data, the relative change in an output that int8 may cause on made-up inputs."""
_SLOWER, _DRIFTS = "int8 would be no faster", "int8 would add too much drift for the time that it saves"


def estimated_speedup(model: ModelAnalysis, has_data: bool) -> float:
    """Of int8 over float, if accuracy were no concern."""
    choice = PrecisionChoice(model, [x for x in find_kernels(model, has_data) if isinstance(x, Kernel)])
    return choice.float_time / max(choice.time(choice.at(Noise(), 0)), 1e-9)


def choose_precisions(context: Context, model: WorkingModel, room: float = 1) -> WorkingModel:
    """Quantize the model as it is, within this share of the limits. If that gains nothing, it stays as it is."""
    if not context.quantizes:
        return model
    if quantized_nodes(model.analysis.graph):
        return model.noting("the model is quantized already, so it keeps its own scales")
    kernels, _ = _fast_kernels(context, model.analysis)
    is_timed = model.analysis.capabilities.is_this_machine
    opset = _PER_CHANNEL_OPSET if is_timed and any(kernel.kind != "dynamic" for kernel in kernels) else _OPSET
    passes: list[ExactPass] = [RaiseOpset(opset)]
    if data := context.reference.data:
        passes.append(EqualizeChannels(data.fit[:_EQUALIZING_SAMPLES]))
    prepared = apply_exact(context, model, passes if kernels else [])
    kernels, reasons = _fast_kernels(context, prepared.analysis)
    quantized, why = None, _SLOWER
    if kernels and prepared.analysis.graph.opset < opset:
        why = f"the model can't be converted to opset {opset}, which int8 needs"
    elif kernels and data:
        quantized, why = PrecisionSearch(context, prepared, kernels).within(room), _DRIFTS
    elif kernels:
        quantized, why = _without_data(context, prepared, kernels), "int8 moved the outputs too far on made-up inputs"
    feed = model.analysis.trace.feed
    if quantized and is_timed and own_share(model.analysis.graph, quantized.graph, feed) * LEAST_SPEEDUP > 1:
        quantized, why = None, "int8 within the drift limit is no faster on this machine"
    left = (x for x in kernels if x.site and not (quantized and x in quantized.kernels))
    reasons |= {kernel.name: why for kernel in left}
    if quantized is None:
        model = replace(model, float_reasons=reasons)
        return model.noting(f"the model stays in floating point, because {why_float(model)}")
    result, evaluator = _in_int8(prepared, quantized, reasons), context.reference.evaluator
    saved, drift = (
        time_saved(model.analysis, result.analysis),
        quantized.limit_ratio * (evaluator.allowance if evaluator else 0),
    )
    return replace(result, contributions=(*result.contributions, Contribution("precision", [], saved, drift)))


def why_float(model: WorkingModel) -> str:
    """Why no layer of a model was quantized."""
    return "; ".join(dict.fromkeys(model.float_reasons.values())) or "it has no layer with an int8 kernel"


def _fast_kernels(context: Context, model: ModelAnalysis) -> tuple[list[Kernel], dict[str, str]]:
    """Those that would be in int8 if only time counted, and the reasons of the layers that wouldn't."""
    found = list(find_kernels(model, context.reference.data is not None))
    kernels = [x for x in found if isinstance(x, Kernel)]
    if not context.reference.data:
        weights = reading_raw_inputs(model.graph)
        first = [kernel for kernel in kernels if not weights.isdisjoint(kernel.nodes[0].reads[1:])]
        found += [Skip(kernel.name, "only sample inputs could show that its input suits int8") for kernel in first]
        kernels = [kernel for kernel in kernels if kernel not in first]
    fast = PrecisionChoice(model, kernels).at(Noise(), 0)
    reasons = {x.layer: x.reason for x in found if isinstance(x, Skip)}
    return fast, reasons | {x.name: _SLOWER for x in kernels if x.site and x not in fast}


def _without_data(context: Context, model: WorkingModel, chosen: Sequence[Kernel]) -> Quantized | None:
    """Made-up inputs show only gross damage."""
    graph, reference = round_plainly(model.analysis, chosen), context.reference
    change = relative_change(Session(model.analysis.graph), Session(graph), reference.checks)
    _log.info("int8 moves the outputs by %.2g of their size on made-up inputs", change)
    return Quantized(graph, chosen, 0) if change <= _MOST_UNCHECKED else None


def quantize(context: Context, model: WorkingModel, before: Quantized) -> WorkingModel:
    """Quantize a model that has been rewritten since its precisions were chosen, as `before`."""
    has_data = context.reference.data is not None
    kernels = chosen_kernels(model.analysis, has_data)
    if not (has_data and kernels):
        return replace(model, quantized=Quantized(round_plainly(model.analysis, kernels), kernels, 0))
    search = PrecisionSearch(context, model, kernels)
    quantized = search.build(kernels, before.is_tight)
    if context.searches and quantized.limit_ratio > 1:
        quantized = search.mended(quantized)
    left = {kernel.name: _DRIFTS for kernel in kernels if kernel.site and kernel not in quantized.kernels}
    return _in_int8(model, quantized, {**model.float_reasons, **left})


def _in_int8(model: WorkingModel, quantized: Quantized, reasons: Mapping[str, str]) -> WorkingModel:
    names = (name for kernel in quantized.kernels for name in (kernel.name, *(node.name for node in kernel.nodes)))
    return replace(model, analysis=model.analysis.with_int8(names), quantized=quantized, float_reasons=reasons)
