"""What a run of training did."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hssvd_onnx.graph.graph import Graph


@dataclass(frozen=True)
class TrainingReport:
    improved: bool
    """If not, the weights are those that were given."""
    loss_before: float
    loss_after: float
    steps: int
    seconds: float
    resumed: bool
    device: str
    barriers: list[str]
    """Operators that no gradient could pass."""


class Trained(NamedTuple):
    graph: Graph
    report: TrainingReport
    checkpoints: list[Path]
    """For the caller to delete, once nothing will need to resume."""
