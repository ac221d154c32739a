"""Turning what the stages did into a report."""

from collections import Counter
from collections.abc import Iterator, Sequence

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.op_shapes import count_parameters
from hssvd_onnx.analysis.quantized import quantized_nodes
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.quantization import estimated_speedup
from hssvd_onnx.compression.search import Outcome
from hssvd_onnx.compression.stages import StoredModel
from hssvd_onnx.compression.working import Contribution, WorkingModel
from hssvd_onnx.drift.results import OutputDrift, excess, over_limit, worst
from hssvd_onnx.graph.fixing import describe_fixed
from hssvd_onnx.reporting.layers import describe_attention, describe_layers
from hssvd_onnx.reporting.schema import AxisReport, Report, Totals, TradeOff
from hssvd_onnx.targets.rk3588 import Rk3588
from hssvd_onnx.targets.timing import time_graphs

_MOST_NAMES = 6
_WORTH_INT8 = 1.3


def totals(analysis: ModelAnalysis, size: int, measured_us: float | None) -> Totals:
    ops, target = analysis.ops.values(), analysis.target
    cycles = int(sum(target.cycles(op) * op.repeats for op in ops)) if isinstance(target, Rk3588) else None
    time = budgets.spent("latency", analysis, target) if measured_us is None else measured_us
    return Totals(
        int(budgets.total(budgets.macs, ops)), count_parameters(analysis.graph, target), size, round(time, 1), cycles
    )


def trade_off(
    original: ModelAnalysis, final: ModelAnalysis, outcome: Outcome, drifts: Sequence[OutputDrift]
) -> TradeOff | None:
    plan, allocator = outcome.plan, outcome.allocator
    if not (drifts and plan.drift > 0 and outcome.budget):
        return None
    whole, now = (budgets.spent(outcome.budget, analysis, outcome.target) for analysis in (original, final))
    scale = max(drift.drift / drift.limit for drift in drifts) / plan.drift
    points = {now / whole: plan.drift * scale}
    for other in allocator.frontier(plan):
        points.setdefault((now + plan.saved - other.saved) / whole, other.drift * scale)
    shares = sorted(points)
    return TradeOff(outcome.budget, list(map(float, shares)), [points[share] for share in shares], now / whole)


def describe_axes(original: ModelAnalysis, model: WorkingModel) -> list[AxisReport]:
    """What no lossy stage accounts for was saved by the exact rewrites."""
    if not (parts := list(model.contributions)):
        return []
    saved = budgets.time_saved(original, model.analysis)
    if model.exact:
        parts.insert(0, Contribution("exact", [], saved - sum(part.saved_us for part in parts), 0))
    drift = sum(part.drift for part in parts)
    return [
        AxisReport(
            axis=axis,
            changes=dict(Counter(text for part in own for text in part.descriptions)),
            time_share=sum(part.saved_us for part in own) / saved if saved > 0 else 0,
            drift_share=sum(part.drift for part in own) / drift if drift > 0 else 0,
        )
        for axis in dict.fromkeys(part.axis for part in parts)
        for own in [[part for part in parts if part.axis == axis]]
    ]


def build_report(context: Context, stored: StoredModel, size: int, in_sweep: bool = False) -> Report:
    """`size` is that of the file. A sweep's points are timed briefly, and need no predicted curve."""
    reference, model, verdict = context.reference, stored.model, stored.verdict
    final, compression, data = model.analysis, model.compression, reference.data
    is_measured = final.capabilities.is_this_machine
    before = after = curve = None
    if is_measured:
        before, after = time_graphs([reference.graph, stored.graph], final.trace.feed, 0.15 if in_sweep else 0.4)
    if compression and not (in_sweep or model.changes):
        curve = trade_off(context.original, final, compression.outcome, verdict.drifts)
    context.options.progress("verifying", 1, 1)
    notes = [*describe_fixed(reference.graph), *model.notes, *_notes(context, stored)]
    if not in_sweep and excess(verdict.drifts) > 1:
        notes.append(over_limit(verdict.drifts))
    was_quantized = bool(quantized_nodes(reference.graph))
    halved = (value for name, value in model.graph.tensors.items() if name not in stored.graph.tensors)
    return Report(
        target=final.target.name,
        dtype="i8" if model.quantized or was_quantized else "fp" if is_measured else context.dtype,
        method=context.method.name,
        before=totals(context.original, reference.bytes, before),
        after=totals(final, size, after),
        time_is="measured" if is_measured else "estimated",
        float16_bytes_saved=sum(value.nbytes // 2 for value in halved),
        samples=data.count if data else 0,
        held_out=len(data.held_out) if data else 0,
        outputs=verdict.drifts,
        exact=dict(model.exact),
        layers=describe_layers(model),
        attention=describe_attention(compression.proposed.model if compression else final),
        notes=notes,
        training=model.training,
        score_before=context.gate.score,
        score_after=verdict.score,
        trade_off=curve,
        axes=describe_axes(context.original, model),
        not_restructured=dict(model.left_alone),
    )


def _notes(context: Context, stored: StoredModel) -> Iterator[str]:
    evaluator, compression, drifts = context.reference.evaluator, stored.model.compression, stored.verdict.drifts
    is_lossy = bool(stored.model.teacher or stored.model.quantized)
    for output, name in evaluator.data.stream.states.items() if evaluator and evaluator.data.stream else ():
        if all(drift.name != output for drift in drifts):
            yield f"{output!r} is fed back to {name!r} as a state, and is judged by its effect on later outputs"
    if is_lossy and not evaluator:
        yield "accuracy was not checked on real data: give --calib to measure the drift"
    if not (is_lossy or evaluator) and context.method.needs_data:
        yield "only exact rewrites were made: sample inputs (--calib) would let layers be factorized and narrowed"
    if compression and (failure := compression.proposed.model.statistics.no_gradients):
        yield f"went on without gradients, which costs some accuracy: {failure}"
    if compression and stored.model.analysis.graph.rebuilding:
        yield "second-level factors shrink this file only: weights are rebuilt at load, in memory and in an RKNN model"
    if lost := [x.name for x in context.reference.graph.defaults if x.name not in stored.graph.tensors]:
        others = f" and {len(lost) - _MOST_NAMES} more" if len(lost) > _MOST_NAMES else ""
        yield f"these inputs with a stored default can no longer be fed: {', '.join(lost[:_MOST_NAMES])}{others}"
    for name in evaluator.thin if evaluator else ():
        yield (
            f"few held-out samples show the rare events in {name!r}, so its log-odds are held to a strict limit: "
            "more samples of those events would allow a smaller model"
        )
    if context.searches and drifts and (over := worst(drifts)).limited_by and over.upper > over.limit / 2:
        yield (
            f"{over.name!r} is also held to the limit for {over.limited_by}, which it might be: "
            "if it isn't, --output-kind allows a smaller model"
        )
    is_float = context.options.dtype is None and not quantized_nodes(context.reference.graph)
    if is_float and context.original.capabilities.is_this_machine:
        speedup = estimated_speedup(stored.model.analysis, evaluator is not None)
        if speedup > _WORTH_INT8:
            yield f"--dtype i8 would make this model up to an estimated {speedup:.1f} times as fast again"
    if excess(drifts) > 1 and context.method.expects_training and context.options.finetune is None:
        yield "this method's paper trains afterwards, as --finetune does"
