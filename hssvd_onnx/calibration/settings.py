"""What a user has fixed about the published forms, where a budget would otherwise choose."""

from collections.abc import Sequence
from dataclasses import dataclass

from hssvd_onnx.arrays import Array


@dataclass(frozen=True)
class Settings:
    budget: str = "flops"
    """What is to be saved."""
    fixed: bool = False
    """Whether each form offers one option, which is taken wherever it saves parameters."""
    screens: bool = False
    """Whether folds and tensor-trains are offered only to weights that show their structure."""
    rank: int | None = None
    levels: Sequence[Sequence[int] | Array] | None = None
    """For each side, the second ranks to offer, best first."""
    mse: float | None = None
    alpha: float = 0.25

    @property
    def choices(self) -> int | None:
        """How many of `levels` compete: only a budget on size can tell them apart."""
        return None if self.budget == "size" and not self.fixed else 1
