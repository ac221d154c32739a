"""What a user asks of `optimize`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from hssvd_onnx.arrays import Shape
from hssvd_onnx.calibration.images import Preprocessing
from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.passes.scene import Selection


@dataclass(frozen=True)
class Inputs:
    """How samples are read and outputs judged: the options that every command with data shares."""

    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    states: Mapping[str, str] = field(default_factory=dict)
    """For a streaming model, the input that each state output is fed back to."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    max_drift: float | None = None

    def __post_init__(self) -> None:
        if self.max_drift is not None and not 0 < self.max_drift < float("inf"):
            raise UsageError(f"--max-drift must be above 0, not {self.max_drift}")


@dataclass(frozen=True)
class Options(Inputs):
    flops: float | None = None
    size: float | None = None
    latency: float | None = None
    target: str = "cpu"
    dtype: str | None = None
    method: str = "auto"
    skip: Sequence[str] = ()
    only: Sequence[str] = ()
    weights: str = "keep"
    outputs: Sequence[str] = ()
    head: str = "keep"
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(share is not None for share in (self.flops, self.size, self.latency)) > 1:
            raise UsageError("give only one of --flops, --size and --latency")
        if self.budget and not 0 < self.budget[1] <= 1:
            raise UsageError(f"--{self.budget[0]} is the share to keep, above 0 and at most 1, not {self.budget[1]}")
        one_of("--weights", self.weights, ("fp16", "keep"))
        if self.seed < 0:
            raise UsageError("--seed can't be negative")

    @property
    def budget(self) -> tuple[str, float] | None:
        shares = {"flops": self.flops, "size": self.size, "latency": self.latency}
        return next(((name, share) for name, share in shares.items() if share is not None), None)

    @property
    def selection(self) -> Selection:
        return Selection(*([globs] if isinstance(globs, str) else globs for globs in (self.skip, self.only)))
