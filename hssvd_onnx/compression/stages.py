"""The stages of an optimization. Each takes a model and returns one, so it can follow any other, or run twice.

Whatever came before it, a stage is fitted to the user's original and judged against it.
"""

import logging
from dataclasses import dataclass, replace

from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.axes import LEAST_ROOM, to_budget, within_limits
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.distillation import FIRST_CUT, alternates, train_between
from hssvd_onnx.compression.gate import Verdict
from hssvd_onnx.compression.preparation import (
    PreparedSearch,
    built,
    finished,
    finishing_passes,
    prepare_search,
)
from hssvd_onnx.compression.search import timed_share
from hssvd_onnx.compression.working import WorkingModel, apply_exact
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes import ExactPass, LossyPass
from hssvd_onnx.passes.exact.base import FunctionPass
from hssvd_onnx.passes.float16 import StoreFloat16, has_float16_weights
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.targets.timing import LEAST_SPEEDUP, own_share

_log = logging.getLogger(__name__)
_BESIDE_BOTTLENECKS = 0.8
"""The tensors between factors will be rounded too, which leaves about this share of the room to the factors."""
_ROUNDING_ADDS = 1.05
"""A model that is over its limit anyway may drift this much further for float16 weights."""


@dataclass(frozen=True)
class StoredModel:
    model: WorkingModel
    graph: Graph
    """As it will be saved."""
    verdict: Verdict


def rewrite_exactly(context: Context, model: WorkingModel) -> WorkingModel:
    """Run the user's exact passes, and then the method's."""
    method = context.method
    own = [x for x in context.options.rewrites if not isinstance(x, LossyPass)]
    passes = [x if isinstance(x, ExactPass) else FunctionPass(x) for x in own]
    return apply_exact(
        context, model, [*passes, *method.exact_passes(model.analysis.capabilities), *finishing_passes(context)]
    )


def needs_compression(context: Context, model: WorkingModel, share: float | None) -> bool:
    """Whether anything lossy is both allowed and wanted. `share` is that of the budget, if there is one."""
    budget, analysis = context.method.budget, model.analysis
    if not context.method.is_lossy:
        return False
    if budget is None or share is None:
        return context.method.fixes_ranks or (context.searches and _room(model) > LEAST_ROOM)
    if budget == "latency" and analysis.capabilities.is_this_machine:
        return share < 1 and timed_share(context.original, model.graph) > share
    now, whole = (budgets.spent(budget, x, x.target) for x in (analysis, context.original))
    return now > share * whole or (whole <= 0 and share < 1)


def _room(model: WorkingModel) -> float:
    """The share of the limits that int8 leaves."""
    if not model.quantized:
        return 1
    is_static = any(kernel.kind == "static" for kernel in model.quantized.kernels)
    return (1 - model.quantized.limit_ratio) * (_BESIDE_BOTTLENECKS if is_static else 1)


def compress(
    context: Context, model: WorkingModel, prepared: PreparedSearch, share: float | None, room: float = 1
) -> WorkingModel:
    """Choose and build the lossy rewrites: for the budget's `share`, or else to use the share `room` of the limits."""
    return replace(_compressed(context, model, prepared, share, room), left_alone=prepared.restructuring.skipped)


def _compressed(
    context: Context, model: WorkingModel, prepared: PreparedSearch, share: float | None, room: float
) -> WorkingModel:
    search, method = prepared.search, context.method
    if method.budget and share is not None:
        if alternates(context):
            prepared = _cut_and_trained(context, prepared, method.budget, share)
        return to_budget(context, prepared, method.budget, share)
    if method.fixes_ranks:
        return built(context, prepared, outcome) if (outcome := search.to_ranks()) else model
    if not (lossy := within_limits(context, prepared, room * _room(model))):
        return model
    if method.seeks_speed and (speedup := _speedup(finished(context, model), lossy)) < LEAST_SPEEDUP:
        choices = lossy.compression.outcome.plan.choices if lossy.compression else ()
        parts = [*(x.layers for x in lossy.changes), *(x.names for x, _ in choices if not isinstance(x, Whole))]
        layers = dict.fromkeys(name for part in parts for name in part)
        state = "only quantized, since a smaller" if model.quantized else "exact, since a lossy"
        note = f"the model is {state} one within the limit was only {speedup:.2f} times as fast"
        return replace(model, undone=(*model.undone, *layers)).noting(note)
    return lossy


def _cut_and_trained(context: Context, prepared: PreparedSearch, budget: str, share: float) -> PreparedSearch:
    """A model that has recovered from most of the cut takes the rest better than one that is cut all at once."""
    now = 1 / prepared.search.share_of_now(budget, 1)
    first = to_budget(context, replace(prepared, quantized=None), budget, now - FIRST_CUT * (now - share))
    return prepare_search(context, replace(train_between(context, first), quantized=prepared.quantized))


def _speedup(before: WorkingModel, after: WorkingModel) -> float:
    if after.analysis.capabilities.is_this_machine:
        kept = own_share(before.graph, after.graph, after.analysis.trace.feed)
    else:
        old, new = (budgets.spent("latency", x, x.target) for x in (before.analysis, after.analysis))
        kept = new / old if old else 1
    _log.info("the lossy model takes %.3g of the time", kept)
    return 1 / max(kept, 1e-3)


def store(context: Context, model: WorkingModel) -> StoredModel:
    """Round the weights to float16 if that is wanted and harmless, and measure the model that results."""
    model = finished(context, model)
    reference, gate, graph = context.reference, context.gate, model.graph
    context.options.progress("verifying", 0, 1)
    if context.options.weights == "keep" and not has_float16_weights(reference.graph):
        return StoredModel(model, graph, gate(graph))
    rounding = StoreFloat16(has_data=bool(reference.data), scales=context.method.budget != "size")
    half = rounding.apply(model.analysis, reference.session, reference.checks)
    if model.quantized:  # in int8 the least change is noise, so the weights are chosen on the float model
        half = replace(half, graph=rounding.convert(replace(model.analysis, graph=graph), half.changed))
    verdict = None if half.is_undone else gate(half.graph)
    if verdict and verdict.limit_ratio <= 1:
        return StoredModel(model, half.graph, verdict)
    full = gate(graph)
    if verdict and full.limit_ratio > 1 and verdict.limit_ratio <= _ROUNDING_ADDS * full.limit_ratio:
        return StoredModel(model, half.graph, verdict)
    note = "the weights stay in float32, because float16 moved the outputs too far"
    return StoredModel(model.noting(note), graph, full)
