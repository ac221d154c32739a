"""Drift: how far a model's outputs move from the original's, on samples that no fit has seen."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from hssvd_onnx.errors import BudgetError


@dataclass(frozen=True)
class OutputDrift:
    name: str
    kind: str
    drift: float
    upper: float
    """The one-sided 95% confidence bound."""
    limit: float
    agreement_name: str
    agreement: float | None
    changed: int = 0
    """How many of the held-out `answers` changed. Where an output makes no decisions, an answer is a sample."""
    answers: int = 0
    limited_by: str = ""
    """The other kind that this output might be, if that is what sets its bound."""


def worst(drifts: Iterable[OutputDrift]) -> OutputDrift:
    """The output whose bound is the greatest multiple of its limit."""
    return max(drifts, key=lambda drift: drift.upper / drift.limit)


def excess(drifts: Iterable[OutputDrift]) -> float:
    """The worst output's bound, as a multiple of its limit."""
    return max((drift.upper / drift.limit for drift in drifts), default=0.0)


def over_limit(drifts: Sequence[OutputDrift]) -> str:
    """A sentence for a result that the user's own budget has taken past a limit."""
    over = worst(drifts)
    return (
        f"this model is over the drift limit: {over.name!r} may drift {over.upper / over.limit:.3g} times as far as "
        f"is safe, and {over.changed:,} of its {over.answers:,} held-out answers changed"
    )


def check_limits(drifts: Sequence[OutputDrift]) -> None:
    if excess(drifts) > 1:
        over = worst(drifts)
        raise BudgetError(f"the drift of {over.name!r} can be kept to {over.upper:.3g}, but not to {over.limit:.3g}")
