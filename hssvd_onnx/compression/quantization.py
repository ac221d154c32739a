"""The stages that bring a model to int8. Precisions are chosen first, so that ranks are priced as they will run."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.quantized import quantized_nodes
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.working import Quantized, WorkingModel, apply_exact
from hssvd_onnx.drift.results import excess
from hssvd_onnx.drift.rounding import relative_change
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.passes import ExactPass, Skip
from hssvd_onnx.passes.float16 import reading_raw_inputs
from hssvd_onnx.passes.quantization.equalization import EqualizeChannels
from hssvd_onnx.passes.quantization.finder import chosen_kernels, find_kernels
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.passes.quantization.opset import RaiseOpset
from hssvd_onnx.passes.quantization.precision import Noise, PrecisionChoice
from hssvd_onnx.passes.quantization.quantizer import Ranges, measure_ranges, round_fitted, round_plainly
from hssvd_onnx.targets.timing import LEAST_SPEEDUP, own_share

_log = logging.getLogger(__name__)
_PRICE, _LEAST_PRICE = 0.04, 0.01
"""The share of the time that int8 must save for each drift limit that it uses. The first is about what the last of the
limit would buy in pruning and factors on a lean model, and the second applies where neither will follow."""
_FIRST_ALLOWANCE, _AIM, _ATTEMPTS = 2.0, 0.85, 4
"""The first choice may be predicted at this many limits, as fitting removes drift. Later ones aim at the second."""
_ENOUGH, _CLOSE = 0.6, 0.98
"""The search ends at a choice that uses the first share of its room, or has the second share of the best speed."""
_HARMLESS = 0.2
"""Plain rounding that uses less of the limit isn't fitted yet, since the smaller model that follows will be."""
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
    elif kernels:
        why = _DRIFTS
        quantized = (
            _within_limit(context, prepared, kernels, room) if data else _without_data(context, prepared, kernels)
        )
    feed = model.analysis.trace.feed
    if quantized and is_timed and own_share(model.analysis.graph, quantized.graph, feed) * LEAST_SPEEDUP > 1:
        quantized, why = None, "int8 within the drift limit is no faster on this machine"
    left = (x for x in kernels if x.site and not (quantized and x in quantized.kernels))
    reasons |= {kernel.name: why for kernel in left}
    if quantized is None:
        model = replace(model, float_reasons=reasons)
        return model.noting(f"the model stays in floating point, because {why_float(model)}")
    names = (name for kernel in quantized.kernels for name in (kernel.name, *(node.name for node in kernel.nodes)))
    return replace(prepared, analysis=prepared.analysis.with_int8(names), quantized=quantized, float_reasons=reasons)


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


def _within_limit(context: Context, model: WorkingModel, kernels: Sequence[Kernel], room: float) -> Quantized | None:
    """Each build shows how far off the predicted drift is, and the next leaves more or less in float."""
    evaluator, options = context.reference.evaluator, context.options
    assert evaluator
    ranges = measure_ranges(model.analysis, kernels, evaluator, options.seed, options.progress)
    choice, allowed, is_tight = PrecisionChoice(model.analysis, kernels), _FIRST_ALLOWANCE * room, False
    price = choice.time(kernels) * (_PRICE if context.method.lossy_passes() else _LEAST_PRICE)
    chosen = choice.at(ranges[0].noise, price)
    if context.method.lossy_passes() and any(x.site for x in chosen) and ranges[0].noise.of(chosen) <= _HARMLESS * room:
        graph = round_plainly(model.analysis, chosen, ranges[0])
        if (ratio := _limit_ratio(context, graph)) <= _HARMLESS * room:
            _log.info("with %d kernels in int8, plain rounding uses %.3g of the limit", len(chosen), ratio)
            return Quantized(graph, chosen, ratio)
    best, tried, failures = None, list[Sequence[Kernel]](), 0
    for attempt in range(_ATTEMPTS):
        chosen = choice.within(ranges[is_tight].noise, allowed, price)
        if (
            chosen in tried
            or not any(x.site for x in chosen)
            or (best and choice.time(chosen) >= choice.time(best.kernels))
        ):
            break
        tried.append(chosen)
        built = _fitted(context, model, chosen, ranges, is_tight)
        is_all = choice.time(chosen) * _CLOSE <= choice.time(choice.at(ranges[True].noise, price))
        if not attempt and ranges[0].grids and not (is_all and built.limit_ratio <= room):
            built = min(built, _fitted(context, model, chosen, ranges, True), key=lambda x: x.limit_ratio)
            is_tight = built.is_tight
        if built.limit_ratio <= room:
            best = built
            if is_all or built.limit_ratio > _ENOUGH * room:
                break
        shortfall = _AIM * room / max(built.limit_ratio, 1e-3) / (1 if best else 2**failures)
        allowed, failures = ranges[is_tight].noise.of(chosen) * shortfall, failures + (built is not best)
    return best


def _fitted(
    context: Context, model: WorkingModel, kernels: Sequence[Kernel], ranges: Sequence[Ranges], is_tight: bool
) -> Quantized:
    evaluator, options, own = context.reference.evaluator, context.options, ranges[is_tight]
    assert evaluator
    graph = round_fitted(model.analysis, model.teacher, kernels, own, evaluator, options.seed, options.progress)
    ratio, predicted = _limit_ratio(context, graph), own.noise.of(kernels)
    _log.info(
        "with %d kernels in int8, rounding is predicted at %.3g of the limit, and the model uses %.3g",
        len(kernels),
        predicted,
        ratio,
    )
    return Quantized(graph, kernels, ratio, is_tight)


def _without_data(context: Context, model: WorkingModel, chosen: Sequence[Kernel]) -> Quantized | None:
    """Made-up inputs show only gross damage."""
    graph, reference = round_plainly(model.analysis, chosen), context.reference
    change = relative_change(Session(model.analysis.graph), Session(graph), reference.checks)
    _log.info("int8 moves the outputs by %.2g of their size on made-up inputs", change)
    return Quantized(graph, chosen, 0) if change <= _MOST_UNCHECKED else None


def quantize(context: Context, model: WorkingModel, before: Quantized) -> WorkingModel:
    """Quantize a model that has been rewritten since its precisions were chosen, as `before`."""
    analysis, evaluator, options = model.analysis, context.reference.evaluator, context.options
    kernels = chosen_kernels(analysis, evaluator is not None)
    if not (evaluator and kernels):
        return replace(model, quantized=Quantized(round_plainly(analysis, kernels), kernels, 0))
    ranges = measure_ranges(analysis, kernels, evaluator, options.seed, options.progress)
    return replace(model, quantized=_fitted(context, model, kernels, ranges, before.is_tight))


def _limit_ratio(context: Context, graph: Graph) -> float:
    """A budget lifts the limit for the compression that it asks for, but not for int8."""
    verdict = context.gate(graph)
    return verdict.limit_ratio if context.options.max_drop else excess(verdict.drifts)
