"""The stages that bring a model to int8. Precisions are chosen first, so that ranks are priced as they will run."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.working import Quantized, WorkingModel, apply_exact
from hssvd_onnx.drift.results import excess
from hssvd_onnx.drift.rounding import relative_change
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.passes import ExactPass, Skip
from hssvd_onnx.passes.float16 import reading_raw_inputs
from hssvd_onnx.passes.quantization.equalization import EqualizeChannels
from hssvd_onnx.passes.quantization.kernels import DYNAMIC_OPSET, STATIC_OPSET, Kernel, chosen_kernels, find_kernels
from hssvd_onnx.passes.quantization.opset import RaiseOpset
from hssvd_onnx.passes.quantization.precision import Noise, PrecisionChoice
from hssvd_onnx.passes.quantization.quantizer import measure_ranges, round_fitted, round_plainly
from hssvd_onnx.targets.timing import LEAST_SPEEDUP, own_share

_log = logging.getLogger(__name__)
_PRICE = 0.1
"""Spent on pruning and factors, a whole drift limit buys at least this share of the time. int8 must do as well."""
_FIRST_ALLOWANCE, _AIM, _ATTEMPTS = 2.0, 0.75, 4
"""The first choice may be predicted at this many limits, since fitting removes some drift. Later ones aim at the second."""
_EQUALIZING_SAMPLES = 32
_MOST_UNCHECKED = 0.2
"""Without data, the relative change in an output that int8 may cause on made-up inputs."""
_SLOWER, _DRIFTS = "int8 would be no faster", "int8 would add too much drift for the time that it saves"


def estimated_speedup(model: ModelAnalysis, has_data: bool) -> float:
    """Of int8 over float, if accuracy were no concern."""
    choice = PrecisionChoice(model, [x for x in find_kernels(model, has_data) if isinstance(x, Kernel)])
    return choice.float_time / max(choice.time(choice.at(Noise(), 0)), 1e-9)


def choose_precisions(context: Context, model: WorkingModel) -> WorkingModel:
    """Quantize the model as it is, within the drift limit. If that gains nothing, it stays in floating point."""
    if not context.quantizes:
        return model
    kernels, _ = _fast_kernels(context, model.analysis)
    opset = STATIC_OPSET if any(kernel.kind != "dynamic" for kernel in kernels) else DYNAMIC_OPSET
    passes: list[ExactPass] = [RaiseOpset(opset)]
    if data := context.reference.data:
        passes.append(EqualizeChannels(data.fit[:_EQUALIZING_SAMPLES]))
    prepared = apply_exact(context, model, passes if kernels else [])
    kernels, reasons = _fast_kernels(context, prepared.analysis)
    quantized, why = None, _SLOWER
    if kernels and prepared.analysis.graph.opset < opset:
        why = f"the model can't be converted to opset {opset}, which int8 needs"
    elif kernels:
        quantized, why = (_within_limit if data else _without_data)(context, prepared, kernels), _DRIFTS
    if quantized and own_share(model.analysis.graph, quantized.graph, model.analysis.trace.feed) * LEAST_SPEEDUP > 1:
        quantized, why = None, "int8 within the drift limit is no faster on this machine"
    left = (x for x in kernels if x.site and not (quantized and x in quantized.kernels))
    reasons |= {kernel.name: why for kernel in left}
    if quantized is None:
        causes = "; ".join(dict.fromkeys(reasons.values())) or "it has no layer with an int8 kernel"
        return replace(model, float_reasons=reasons).noting(f"the model stays in floating point, because {causes}")
    names = (name for kernel in quantized.kernels for name in (kernel.name, *(node.name for node in kernel.nodes)))
    return replace(prepared, analysis=prepared.analysis.with_int8(names), quantized=quantized, float_reasons=reasons)


def _fast_kernels(context: Context, model: ModelAnalysis) -> tuple[list[Kernel], dict[str, str]]:
    """Those that would be in int8 if only time counted, and the reasons of the layers that wouldn't."""
    found = list(find_kernels(model, context.reference.data is not None))
    kernels = [x for x in found if isinstance(x, Kernel)]
    fast = PrecisionChoice(model, kernels).at(Noise(), 0)
    reasons = {x.layer: x.reason for x in found if isinstance(x, Skip)}
    return fast, reasons | {x.name: _SLOWER for x in kernels if x.site and x not in fast}


def _within_limit(context: Context, model: WorkingModel, kernels: Sequence[Kernel]) -> Quantized | None:
    """Each build shows how far off the predicted drift is, and the next leaves more in float."""
    evaluator, options = context.reference.evaluator, context.options
    assert evaluator
    ranges = measure_ranges(model.analysis, kernels, evaluator, options.seed, options.progress)
    choice, allowed = PrecisionChoice(model.analysis, kernels), _FIRST_ALLOWANCE
    for attempt in range(_ATTEMPTS):
        if not (chosen := choice.within(ranges.noise, allowed, _PRICE * choice.time(kernels))):
            break
        graph = round_fitted(model.analysis, model.teacher, chosen, ranges, evaluator, options.seed, options.progress)
        predicted, ratio = ranges.noise.of(chosen), _limit_ratio(context, graph)
        _log.info(
            "%d of %d kernels in int8 are predicted at %.3g of the limit, and use %.3g",
            len(chosen),
            len(kernels),
            predicted,
            ratio,
        )
        if ratio <= 1:
            return Quantized(graph, chosen, ratio)
        allowed = predicted * _AIM / ratio / 2**attempt
    return None


def _without_data(context: Context, model: WorkingModel, kernels: Sequence[Kernel]) -> Quantized | None:
    """Made-up inputs show only gross damage, and nothing of how real ones spread over a first layer's input."""
    first = reading_raw_inputs(model.analysis.graph)
    chosen = [kernel for kernel in kernels if first.isdisjoint(kernel.nodes[0].reads[1:])]
    graph, reference = round_plainly(model.analysis, chosen), context.reference
    change = relative_change(Session(model.analysis.graph), Session(graph), reference.checks)
    _log.info("int8 moves the outputs by %.2g of their size on made-up inputs", change)
    return Quantized(graph, chosen, 0) if chosen and change <= _MOST_UNCHECKED else None


def quantize(context: Context, model: WorkingModel) -> WorkingModel:
    """Quantize a model whose precisions have been chosen, and which has been rewritten since."""
    analysis, evaluator, options = model.analysis, context.reference.evaluator, context.options
    if model.quantized or not (context.quantizes and analysis.in_int8):
        return model
    kernels = chosen_kernels(analysis, evaluator is not None)
    if not (evaluator and kernels):
        return replace(model, quantized=Quantized(round_plainly(analysis, kernels), kernels, 0))
    ranges = measure_ranges(analysis, kernels, evaluator, options.seed, options.progress)
    graph = round_fitted(analysis, model.teacher, kernels, ranges, evaluator, options.seed, options.progress)
    ratio = _limit_ratio(context, graph)
    _log.info("in int8, the compressed model uses %.3g of the limit", ratio)
    return replace(model, quantized=Quantized(graph, kernels, ratio))


def _limit_ratio(context: Context, graph: Graph) -> float:
    """A budget lifts the limit for the compression that it asks for, but not for int8."""
    verdict = context.gate(graph)
    return verdict.limit_ratio if context.options.max_drop else excess(verdict.drifts)
