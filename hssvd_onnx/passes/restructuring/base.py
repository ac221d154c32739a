"""What the restructuring passes share. Statistics can't predict their drift, so each measures its own options."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Count
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.calibration.trials import Trials
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.lossy import OptimizingPass
from hssvd_onnx.targets.base import Op

LEAST_SAVING = 5e-4
"""A change that saves less than this share of the model isn't worth a trial."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Change:
    axis: str
    description: str
    """In words, for the summary. Changes that have the same one are counted."""
    layers: Sequence[str]
    saving: float
    """As a share of the model's cost."""
    drift: float
    apply: Callable[[ModelAnalysis], None]
    """Edits the graph of an analysis. Other changes may have come first."""
    mirror: Callable[[Graph], None] | None = None
    """An exact edit for a teacher, after which it also computes what the change's new tensors should hold."""
    moves_positions: bool = False
    """A model takes one such change at most, and takes it first."""


@dataclass(frozen=True, kw_only=True)
class ProbedModel(CalibratedModel):
    trials: Trials
    cost: Callable[[Op], Count]
    """What the budget counts."""
    is_gated: bool
    """Whether the result must stay within a drift limit."""

    def saving(self, before: Iterable[Op], after: Iterable[Op]) -> float:
        """The share of the cost that goes if some nodes replace others. It is 0 if they would take longer."""
        signed = [*((1, op) for op in before), *((-1, op) for op in after)]
        if sum(sign * self.target.time(op) * op.repeats for sign, op in signed) <= 0:
            return 0
        whole = sum(map(self.cost, self.ops.values()))
        return float(sum(sign * self.cost(op) for sign, op in signed) / max(whole, 1e-9))

    def edited(self, apply: Callable[[ModelAnalysis], None]) -> Graph:
        return edited(self, [apply])


def edited(model: ModelAnalysis, edits: Iterable[Callable[[ModelAnalysis], None]]) -> Graph:
    """A copy of the graph, after these edits."""
    twin = model.with_copied_graph()
    for apply in edits:
        apply(twin)
    twin.graph.prune()
    return twin.graph


Alternatives = Iterator[Match[Sequence[Change]] | Skip]


class RestructuringPass(OptimizingPass[ProbedModel, Sequence[Change]]):
    """A match measures and returns some changes, of which the search takes one at most."""

    axis: str
    """Its name for `--without`."""
