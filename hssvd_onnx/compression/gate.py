"""Whether a model is good enough: by its drift, or by the user's own metric."""

import math
from dataclasses import dataclass

from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.results import OutputDrift, check_limits, excess
from hssvd_onnx.errors import BudgetError, UsageError, one_line
from hssvd_onnx.graph.branches import sunk
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.options import CompressionOptions, Metric


@dataclass(frozen=True)
class Verdict:
    drifts: list[OutputDrift]
    score: float | None
    limit_ratio: float
    """The greatest share of a limit that the model uses. Above 1 it fails."""


@dataclass(frozen=True)
class AccuracyGate:
    evaluator: DriftEvaluator | None
    limits_drift: bool
    options: CompressionOptions
    score: float | None
    """The original's, by the user's metric."""

    def __call__(self, graph: Graph) -> Verdict:
        score = user_score(self.options.evaluate, graph)
        drifts = self.evaluator.measure(self.evaluator.open(graph)) if self.evaluator else []
        return Verdict(drifts, score, max(excess(drifts) if self.limits_drift else 0, self._dropped(score)))

    def require(self, verdict: Verdict) -> None:
        if self._dropped(verdict.score) > 1:
            scores = f"{self.score:.4g} to {verdict.score:.4g}"
            raise BudgetError(f"the metric falls from {scores}, by more than --max-drop {self.options.max_drop:g}")
        if verdict.limit_ratio > 1:
            check_limits(verdict.drifts)

    def would_pass(self, verdict: Verdict) -> bool:
        """Whether a model is within the limits that would hold if there were no budget."""
        return verdict.limit_ratio <= 1 and (bool(self.options.max_drop) or excess(verdict.drifts) <= 1)

    def _dropped(self, score: float | None) -> float:
        most = self.options.max_drop
        return (self.score - score) / most if most and self.score is not None and score is not None else 0


def user_score(metric: Metric | None, graph: Graph) -> float | None:
    if not metric:
        return None
    model = sunk(graph).to_model()
    try:
        score = float(metric(model))
    except Exception as error:  # the user's code may raise anything
        raise UsageError(f"--eval failed with {type(error).__name__}: {one_line(error)}") from error
    if not math.isfinite(score):
        raise UsageError(f"--eval must return a finite number, not {score}")
    return score
