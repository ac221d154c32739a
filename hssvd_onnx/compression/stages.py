"""The stages of an optimization. Each takes a model and returns one, so it can follow any other, or run twice.

Whatever came before it, a stage is fitted to the user's original and judged against it.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.allocator import Plan
from hssvd_onnx.compression.calibrate import calibrate
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.distillation import FIRST_CUT, alternates, train_between
from hssvd_onnx.compression.gate import AccuracyGate, Verdict
from hssvd_onnx.compression.proposals import propose_all
from hssvd_onnx.compression.quantization import quantize
from hssvd_onnx.compression.restructuring import Restructuring, expected_drift
from hssvd_onnx.compression.search import Outcome, Search, timed_share
from hssvd_onnx.compression.working import Compression, Contribution, Quantized, WorkingModel, apply_exact
from hssvd_onnx.errors import BudgetError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes import ExactPass, LossyPass, WidthCandidates
from hssvd_onnx.passes.exact.base import FunctionPass
from hssvd_onnx.passes.float16 import StoreFloat16, has_float16_weights
from hssvd_onnx.passes.restructuring.base import Change
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.targets.timing import LEAST_SPEEDUP, own_share

_log = logging.getLogger(__name__)
_LEAST_ROOM = 0.1
_BESIDE_BOTTLENECKS = 0.8
"""The tensors between factors will be rounded too, which leaves about this share of the room to the factors."""
_FIRST_GOAL, _RESTRUCTURINGS, _MOST_RESTRUCTURED, _NEAR = 0.6, 3, 0.95, 0.75
"""The first plan over all axes is predicted at this share of the room. There are so many builds of its changes, which
may use so much of the room, and which end once their drift is this near to the prediction."""
_ROUNDING_ADDS = 1.05
"""A model that is over its limit anyway may drift this much further for float16 weights."""


@dataclass(frozen=True)
class PreparedSearch:
    model: WorkingModel
    """After the exact passes that only serve the lossy ones."""
    search: Search
    quantized: Quantized | None
    """The whole model in int8, if it is to be in that."""
    restructuring: Restructuring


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
    if not context.method.is_lossy:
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
    search = Search(context, propose_all(context, calibrated))
    return PreparedSearch(model, search, quantized, Restructuring(context, search))


def _prepare_again(context: Context, prepared: PreparedSearch, changed: WorkingModel) -> PreparedSearch:
    """Other activations or positions have other statistics."""
    again = prepare_search(context, replace(changed, quantized=prepared.quantized))
    again.search.inherit(prepared.search)
    return again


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
        return _to_budget(context, prepared, method.budget, share)
    if method.fixes_ranks:
        return _built(context, prepared, outcome) if (outcome := search.to_ranks()) else model
    if not (lossy := _within_limits(context, prepared, room * _room(model))):
        return model
    if method.seeks_speed and (speedup := _speedup(model, lossy)) < LEAST_SPEEDUP:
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
    first = _to_budget(context, replace(prepared, quantized=None), budget, now - FIRST_CUT * (now - share))
    return prepare_search(context, replace(train_between(context, first), quantized=prepared.quantized))


def _to_budget(context: Context, prepared: PreparedSearch, budget: str, share: float) -> WorkingModel:
    """Where ranks and widths can't do their part after all, the other axes are asked for more."""
    search, restructuring = prepared.search, prepared.restructuring
    if not restructuring.has_changes:
        return _built(context, prepared, search.to_budget(budget, share))
    aim = search.share_of_now(budget, share)
    curve, failures = search.curve(share=aim), dict[tuple[Change, ...], BudgetError]()
    for less in (1, 0.92, 0.8, 0.6, 1e-3):
        if (changes := restructuring.for_share(aim * less, curve)) in failures:
            continue
        changed = (
            _prepare_again(context, prepared, restructuring.apply(prepared.model, changes)) if changes else prepared
        )
        try:
            return _built(context, changed, changed.search.to_budget(budget, share))
        except BudgetError as error:
            _log.info("with %d changes, %s", len(changes), error)
            failures[changes] = error
    raise list(failures.values())[-1]


def _within_limits(context: Context, prepared: PreparedSearch, room: float) -> WorkingModel | None:
    changed, used = _restructured(context, prepared, room)
    has_room = room - used > _LEAST_ROOM
    if changed and has_room and (lossy := _cut(context, _prepare_again(context, prepared, changed), room, used)):
        return lossy
    if changed and _holds(alone := _requantized(context, prepared, changed)):
        return alone
    return _cut(context, prepared, room, 0)


def _restructured(context: Context, prepared: PreparedSearch, room: float) -> tuple[WorkingModel | None, float]:
    """The model with its changes' part of the room used, and that part. Each build corrects the scale of the drift."""
    evaluator, restructuring = context.reference.evaluator, prepared.restructuring
    best: tuple[WorkingModel | None, float] = None, 0
    if not (evaluator and restructuring.has_changes):
        return best
    goal, tried = _FIRST_GOAL * room * evaluator.allowance, [tuple[Change, ...]()]
    curve = prepared.search.curve(drift=goal)
    while (changes := restructuring.for_drift(goal, curve)) not in tried and len(tried) <= _RESTRUCTURINGS:
        tried.append(changes)
        model = restructuring.apply(prepared.model, changes)
        used, part = context.gate(model.graph).limit_ratio, expected_drift(changes) / goal
        _log.info("changes with %.2g of the predicted drift use %.3g of a room of %.3g", part, used, room)
        error = _MOST_RESTRUCTURED * room * part / max(used, 1e-9)
        if used <= _MOST_RESTRUCTURED * room:
            best = model, max(used, 0)
            if _NEAR < error < 1 / _NEAR:
                break
        goal *= float(np.clip(error if used <= _MOST_RESTRUCTURED * room else min(error, 0.85), 0.1, 3))
    return best


def _cut(context: Context, prepared: PreparedSearch, room: float, used: float) -> WorkingModel | None:
    """The search builds in floating point. If rounding then adds more than it did before, there is another."""
    evaluator, noisy = context.reference.evaluator, bool(context.options.max_drop)
    assert evaluator
    for attempt in range(3):
        check = partial(_share_of, context.gate, room, used)
        outcome = prepared.search.to_limit((room - used) * evaluator.allowance, check, noisy, is_retry=attempt > 0)
        if outcome is None:
            break
        if _holds(lossy := _built(context, prepared, outcome)):
            return lossy
        assert lossy.quantized
        room = max(0.9 * room + 1 - lossy.quantized.limit_ratio, used + (room - used) / 4)
    return None


def _holds(model: WorkingModel) -> bool:
    """Whether a model that is within its room in floating point is within the limits as it will run."""
    return not model.quantized or model.quantized.limit_ratio <= 1


def _share_of(gate: AccuracyGate, room: float, used: float, graph: Graph) -> float:
    """Of the room that was left. A refit may win back some of what was used."""
    return max((gate(graph).limit_ratio - used) / (room - used), used / 10)


def _built(context: Context, prepared: PreparedSearch, outcome: Outcome) -> WorkingModel:
    model = prepared.model
    analysis = model.analysis.of(outcome.graph)
    lossy = replace(
        model,
        analysis=analysis,
        contributions=(*model.contributions, *_contributions(prepared.search, outcome.plan, analysis)),
        teacher=model.teacher or model.analysis,
        compression=Compression(prepared.search.proposed, outcome),
        quantized=None,
    )
    return _requantized(context, prepared, lossy)


def _contributions(search: Search, plan: Plan, result: ModelAnalysis) -> Iterator[Contribution]:
    """Widths come first, and ranks save the rest."""
    widths = [(curve, option) for curve, option in plan.choices if isinstance(curve, WidthCandidates)]
    ranks = [curve for curve, _ in plan.choices if not isinstance(curve, WidthCandidates | Whole)]
    before = search.calibrated
    narrowed = result if not ranks else before
    if widths and ranks:
        narrowed = before.of(search.build(replace(plan, choices=tuple(widths)), refit=False))
    drifts = search.drifts(plan)
    if widths:
        names = {name for curve, _ in widths for name in curve.names}
        yield Contribution(
            "width", ["a layer was narrowed"] * len(names), budgets.time_saved(before, narrowed), drifts[0]
        )
    if ranks:
        count = sum(len(curve.names) for curve in ranks)
        yield Contribution("rank", ["a layer was factorized"] * count, budgets.time_saved(narrowed, result), drifts[1])


def _requantized(context: Context, prepared: PreparedSearch, lossy: WorkingModel) -> WorkingModel:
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
