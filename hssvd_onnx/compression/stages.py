"""The stages of an optimization. Each takes a model and returns one, so it can follow any other, or run twice.

Whatever came before it, a stage is fitted to the user's original and judged against it.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.calibrate import calibrate
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.gate import AccuracyGate, Verdict
from hssvd_onnx.compression.proposals import propose_all
from hssvd_onnx.compression.quantization import quantize
from hssvd_onnx.compression.search import Outcome, Search, timed_share
from hssvd_onnx.compression.working import Compression, Quantized, WorkingModel, apply_exact
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.options import seconds
from hssvd_onnx.passes import ExactPass, LossyPass
from hssvd_onnx.passes.exact.base import FunctionPass
from hssvd_onnx.passes.float16 import StoreFloat16, has_float16_weights
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.targets.timing import LEAST_SPEEDUP, own_share
from hssvd_onnx.training import entry

_log = logging.getLogger(__name__)
_LEAST_ROOM = 0.1
_BESIDE_BOTTLENECKS = 0.8
"""The tensors between factors will be rounded too, which leaves about this share of the room to the factors."""
_ROUNDING_ADDS = 1.05
"""A model that is over its limit anyway may drift this much further for float16 weights."""


@dataclass(frozen=True)
class PreparedSearch:
    model: WorkingModel
    """After the exact passes that only serve the lossy ones."""
    search: Search
    quantized: Quantized | None
    """The whole model in int8, if it is to be in that."""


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
        context, model, [*passes, *method.exact_passes(model.analysis.capabilities), *_finishing(context)]
    )


def _finishing(context: Context) -> Sequence[ExactPass]:
    """Whether these pay depends on the true sizes of the inputs."""
    return context.method.finishing_passes() if context.reference.data else []


def needs_compression(context: Context, model: WorkingModel, share: float | None) -> bool:
    """Whether anything lossy is both allowed and wanted. `share` is that of the budget, if there is one."""
    budget, analysis = context.method.budget, model.analysis
    if not context.method.lossy_passes():
        return False
    if budget is None or share is None:
        return context.method.fixes_ranks or (context.searches and _room(model) > _LEAST_ROOM)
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


def prepare_search(context: Context, model: WorkingModel) -> PreparedSearch:
    """Gather the statistics and the candidates. That is costly, and serves any number of budgets."""
    quantized, model = model.quantized, apply_exact(context, model, context.method.preparing_passes())
    calibrated = calibrate(context, model.analysis, model.teacher)
    return PreparedSearch(model, Search(context, propose_all(context, calibrated)), quantized)


def compress(
    context: Context, model: WorkingModel, prepared: PreparedSearch, share: float | None, room: float = 1
) -> WorkingModel:
    """Choose and build the lossy rewrites: for the budget's `share`, or else to use the share `room` of the limits."""
    search, method = prepared.search, context.method
    if method.budget and share is not None:
        return _built(context, prepared, search.to_budget(method.budget, share))
    if method.fixes_ranks:
        return _built(context, prepared, outcome) if (outcome := search.to_ranks()) else model
    if not (lossy := _within_limits(context, prepared, room * _room(model))):
        return model
    if method.seeks_speed and (speedup := _speedup(model, lossy)) < LEAST_SPEEDUP:
        assert lossy.compression
        choices = lossy.compression.outcome.plan.choices
        layers = dict.fromkeys(name for x, _ in choices if not isinstance(x, Whole) for name in x.names)
        state = "only quantized, since a smaller" if model.quantized else "exact, since a lossy"
        note = f"the model is {state} one within the limit was only {speedup:.2f} times as fast"
        return replace(model, undone=(*model.undone, *layers)).noting(note)
    return lossy


def _within_limits(context: Context, prepared: PreparedSearch, room: float) -> WorkingModel | None:
    """The search builds in floating point. If rounding then adds more than it did before, there is another."""
    evaluator, noisy = context.reference.evaluator, bool(context.options.max_drop)
    assert evaluator
    for attempt in range(3):
        check = partial(_share_of, context.gate, room)
        outcome = prepared.search.to_limit(room * evaluator.allowance, check, noisy, is_retry=attempt > 0)
        if outcome is None:
            break
        lossy = _built(context, prepared, outcome)
        if not lossy.quantized or lossy.quantized.limit_ratio <= 1:
            return lossy
        room = max(0.9 * room + 1 - lossy.quantized.limit_ratio, room / 4)
    return None


def _share_of(gate: AccuracyGate, room: float, graph: Graph) -> float:
    return gate(graph).limit_ratio / room


def _built(context: Context, prepared: PreparedSearch, outcome: Outcome) -> WorkingModel:
    model = prepared.model
    lossy = replace(
        model,
        analysis=model.analysis.of(outcome.graph),
        teacher=model.teacher or model.analysis,
        compression=Compression(prepared.search.proposed, outcome),
        quantized=None,
    )
    lossy = apply_exact(context, lossy, _finishing(context))
    return quantize(context, lossy, chosen) if (chosen := prepared.quantized) else lossy


def _speedup(before: WorkingModel, after: WorkingModel) -> float:
    if after.analysis.capabilities.is_this_machine:
        kept = own_share(before.graph, after.graph, after.analysis.trace.feed)
    else:
        old, new = (budgets.spent("latency", x, x.target) for x in (before.analysis, after.analysis))
        kept = new / old if old else 1
    _log.info("the lossy model takes %.3g of the time", kept)
    return 1 / max(kept, 1e-3)


def train(context: Context, model: WorkingModel) -> WorkingModel:
    """Distil the original into the model, if that was asked for."""
    reference, options = context.reference, context.options
    if options.finetune is None:
        return model
    if not (model.teacher or model.quantized):
        return model.noting("nothing was trained, since the model is exact")
    assert reference.evaluator and reference.all_data
    student = model.analysis.of(model.quantized.graph) if model.quantized else model.analysis
    graph, report = entry.train(
        reference.graph, student, reference.evaluator, reference.all_data, options, seconds(options.finetune)
    )
    if model.quantized:
        return replace(model, quantized=replace(model.quantized, graph=graph), training=report)
    return replace(model, analysis=model.analysis.of(graph), training=report)


def store(context: Context, model: WorkingModel) -> StoredModel:
    """Round the weights to float16 if that is wanted and harmless, and measure the model that results."""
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
