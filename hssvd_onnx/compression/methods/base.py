"""A method is a choice of passes, of statistics, and of what the allocator aims at. It checks its own parameters."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from hssvd_onnx import passes
from hssvd_onnx.errors import UsageError
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes import ExactPass, LossyPass, RestructuringPass
from hssvd_onnx.targets import Capabilities


class Method(ABC):
    """The defaults suit a published method: its own forms alone, however fast the target runs them."""

    name: str
    parameters: Sequence[str] = ()
    """The options that it takes, among those that only some methods do."""
    needs_data = False
    learns: Literal["nothing", "inputs", "gradients"] = "gradients"
    """What it takes from data. With gradients come the probes and the refit."""
    default_saving = "flops"
    """What it makes least when there is no budget."""
    seeks_speed = False
    """Whether no layer may get slower, and a loss must buy some speed."""
    refits_whole_layers = False
    expects_training = False
    """Whether its paper trains the result."""

    def __init__(self, options: CompressionOptions, budget: str | None) -> None:
        self.options, self.budget = options, budget

    @abstractmethod
    def lossy_passes(self) -> Sequence[LossyPass]:
        """Those whose candidates compete."""

    def restructuring_passes(self) -> Sequence[RestructuringPass]:
        """Those whose changes compete with all the candidates together."""
        return []

    @property
    def is_lossy(self) -> bool:
        return bool(self.lossy_passes() or self.restructuring_passes())

    def exact_passes(self, target: Capabilities) -> Sequence[ExactPass]:
        """Those that run first, whether or not anything lossy follows."""
        return [passes.fold_batch_normalization]

    def preparing_passes(self) -> Sequence[ExactPass]:
        """Those that are of use only to the lossy ones, and so are left out of an exact result."""
        return []

    def finishing_passes(self) -> Sequence[ExactPass]:
        """Those that the lossy ones may have made worthwhile. They run only with data."""
        return []

    @property
    def fixes_ranks(self) -> bool:
        """Whether the ranks are the user's or the paper's, so that nothing is searched for."""
        return False

    @property
    def saves(self) -> str:
        return self.budget or self.default_saving

    @property
    def limits_drift(self) -> bool:
        """The default limits give way to a budget, to fixed ranks and to the user's own metric."""
        return bool(self.options.max_drift or not (self.budget or self.fixes_ranks or self.options.max_drop))

    def check_without_data(self) -> None:
        if self.needs_data:
            asked = f"--{self.budget}" if self.budget else f"--method {self.name}"
            raise UsageError(f"{asked} loses accuracy, so it needs sample inputs: give --calib")
        if self.options.max_drift or not (self.budget or self.fixes_ranks):
            raise UsageError(f"without --calib, --method {self.name} needs --flops, --size or --latency, and no more")

    def _ranks(self, *counts: int) -> Sequence[int]:
        """`--ranks`, which must be one of these numbers of values if it is given."""
        ranks = self.options.ranks
        if ranks is not None and (len(ranks) not in counts or min(ranks) < 1):
            raise UsageError(f"--ranks takes {' or '.join(map(str, counts))} whole numbers above 0")
        return ranks or ()

    @property
    def _has_goal(self) -> bool:
        """Whether the user has said what to search for."""
        return bool(self.budget or self.options.max_drift or self.options.max_drop)
