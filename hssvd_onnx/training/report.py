"""What a run of training did."""

from dataclasses import dataclass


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
