"""The search over all axes: restructure first, and let ranks and widths take the rest of the budget or the limit."""

import logging
from functools import partial

import numpy as np

from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.gate import AccuracyGate
from hssvd_onnx.compression.preparation import (
    PreparedSearch,
    built,
    prepare_again,
    requantized,
)
from hssvd_onnx.compression.restructuring import expected_drift
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.errors import BudgetError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes.restructuring.base import Change

_log = logging.getLogger(__name__)
LEAST_ROOM = 0.1
"""A smaller share of the limits isn't worth a search."""
_FIRST_GOAL, _RESTRUCTURINGS, _MOST_RESTRUCTURED, _NEAR = 0.6, 3, 0.95, 0.75
"""The first plan over all axes is predicted at this share of the room. There are so many builds of its changes, which
may use so much of the room, and which end once their drift is this near to the prediction."""


def to_budget(context: Context, prepared: PreparedSearch, budget: str, share: float) -> WorkingModel:
    """Where ranks and widths can't do their part after all, the other axes are asked for more."""
    search, restructuring = prepared.search, prepared.restructuring
    if not restructuring.has_changes:
        return built(context, prepared, search.to_budget(budget, share))
    aim = search.share_of_now(budget, share)
    curve, failures = search.curve(share=aim), dict[tuple[Change, ...], BudgetError]()
    for less in (1, 0.92, 0.8, 0.6, 1e-3):
        if (changes := restructuring.for_share(aim * less, curve)) in failures:
            continue
        changed = (
            prepare_again(context, prepared, restructuring.apply(prepared.model, changes)) if changes else prepared
        )
        try:
            return built(context, changed, changed.search.to_budget(budget, share))
        except BudgetError as error:
            _log.info("with %d changes, %s", len(changes), error)
            failures[changes] = error
    raise list(failures.values())[-1]


def within_limits(context: Context, prepared: PreparedSearch, room: float) -> WorkingModel | None:
    changed, used = _restructured(context, prepared, room)
    has_room = room - used > LEAST_ROOM
    if changed and has_room and (lossy := _cut(context, prepare_again(context, prepared, changed), room, used)):
        return lossy
    if changed and _holds(alone := requantized(context, prepared, changed)):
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
        if _holds(lossy := built(context, prepared, outcome)):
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
