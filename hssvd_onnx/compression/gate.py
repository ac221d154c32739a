"""Whether a model is good enough: by its drift, or by the user's own metric."""

import math
from dataclasses import dataclass

import onnx

from hssvd_onnx.compression.reference import Reference
from hssvd_onnx.drift.results import OutputDrift, check_limits, excess
from hssvd_onnx.errors import BudgetError, UsageError, one_line
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.options import OptimizeOptions


@dataclass(frozen=True)
class Verdict:
    drifts: list[OutputDrift]
    score: float | None
    limit_ratio: float
    """The greatest share of a limit that the model uses. Above 1 it fails."""


class AccuracyGate:
    def __init__(self, reference: Reference, options: OptimizeOptions) -> None:
        self._evaluator, self._options = reference.evaluator, options
        self.score = self._score(reference.graph)
        """The original's, by the user's metric."""

    def __call__(self, graph: Graph) -> Verdict:
        score = self._score(graph)
        drifts = self._evaluator.measure(self._evaluator.open(graph)) if self._evaluator else []
        return Verdict(drifts, score, max(excess(drifts) * self._options.limits_drift, self._dropped(score)))

    def require(self, verdict: Verdict) -> None:
        if self._dropped(verdict.score) > 1:
            scores = f"{self.score:.4g} to {verdict.score:.4g}"
            raise BudgetError(f"the metric falls from {scores}, by more than --max-drop {self._options.max_drop:g}")
        if verdict.limit_ratio > 1:
            check_limits(verdict.drifts)

    def _dropped(self, score: float | None) -> float:
        most = self._options.max_drop
        return (self.score - score) / most if most and self.score is not None and score is not None else 0

    def _score(self, graph: Graph) -> float | None:
        if not self._options.evaluate:
            return None
        model: onnx.ModelProto = graph.to_model()
        try:
            score = float(self._options.evaluate(model))
        except Exception as error:  # the user's code may raise anything
            raise UsageError(f"--eval failed with {type(error).__name__}: {one_line(error)}") from error
        if not math.isfinite(score):
            raise UsageError(f"--eval must return a finite number, not {score}")
        return score
