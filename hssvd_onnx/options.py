"""The options of the commands, each declared once. `docs/api.md` says what they mean.

A command's arguments are a dataclass that adds its own to the groups here. Making one checks what needs no model.
"""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from numpy.typing import ArrayLike
from onnx import ModelProto

from hssvd_onnx.analysis.model import Selection
from hssvd_onnx.arrays import Array, Shape
from hssvd_onnx.data.images import Preprocessing
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.graph.io import ModelSource
from hssvd_onnx.system.progress import Progress, silent
from hssvd_onnx.targets import Target, check_dtype

FilePath = str | os.PathLike[str]
Labels = FilePath | Array | Sequence[float]
Metric = Callable[[ModelProto], float]
Rewrite = Callable[[ModelProto], ModelProto]
"""A plain function, or a pass: those can be called in the same way."""
BUDGETS = "flops", "size", "latency"
AXES = "rank", "width", "activations", "tokens", "resolution", "depth"


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    """How samples are read and outputs judged. Every command with data takes these."""

    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    states: Mapping[str, str] = field(default_factory=dict)
    """For a streaming model, the input that each state output is fed back to."""
    fix: Mapping[str, ArrayLike] = field(default_factory=dict)
    """The inputs that become constants."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    max_drift: float | None = None
    trust_data: bool = False
    """Take the samples as independent and rightly normalised, even if they seem not to be."""
    threads: int | None = None

    def __post_init__(self) -> None:
        self.preprocessing.resolved()
        if self.max_drift is not None and not 0 < self.max_drift < math.inf:
            raise UsageError(f"--max-drift must be above 0, not {self.max_drift}")
        if self.threads is not None and self.threads < 1:
            raise UsageError(f"--threads must be at least 1, not {self.threads}")

    def check_without_data(self, exporting: bool) -> None:
        """Refuse the options that need samples. An export without any is still judged, on made-up inputs."""
        self.preprocessing.check_used((), exporting)
        judging = {"--max-drift": self.max_drift, "--output-kind": self.output_kinds, "--state": self.states}
        for option, value in ({"--trust-data": self.trust_data} | ({} if exporting else judging)).items():
            if value:
                raise UsageError(f"{option} needs sample inputs: give --calib")


@dataclass(frozen=True, kw_only=True)
class CutOptions(DataOptions):
    """Where the graph is cut before anything else is done to it."""

    outputs: Sequence[str] = ()
    head: str = "keep"


@dataclass(frozen=True, kw_only=True)
class ChangeOptions(DataOptions):
    """The options of every command that changes weights."""

    skip: Sequence[str] = ()
    only: Sequence[str] = ()
    seed: int = 0
    labels: Labels | None = None
    checkpoint: FilePath | None = None
    """How the path of a training checkpoint begins."""
    progress: Progress = silent

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed < 0:
            raise UsageError("--seed can't be negative")

    @property
    def selection(self) -> Selection:
        skip, only = ([globs] if isinstance(globs, str) else globs for globs in (self.skip, self.only))
        return Selection(skip, only)


@dataclass(frozen=True, kw_only=True)
class CompressionOptions(ChangeOptions, CutOptions):
    """What `optimize` and `sweep` share, which is all but the budget."""

    target: str | Target = "cpu"
    dtype: str | None = None
    method: str = "auto"
    without: Sequence[str] = ()
    ranks: Sequence[int] | None = None
    mse: float | None = None
    alpha: float | None = None
    shortcut: bool = False
    rewrites: Sequence[Rewrite] = ()
    finetune: str | float | None = None
    weights: str = "keep"
    evaluate: Metric | None = None
    max_drop: float | None = None
    cache: FilePath | None = None
    provider: str = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_dtype(self.dtype, self.target)
        one_of("--weights", self.weights, ("fp16", "keep"))
        for axis in [self.without] if isinstance(self.without, str) else self.without:
            one_of("--without", axis, AXES)
        if self.finetune is not None:
            seconds(self.finetune)
        elif self.labels is not None:
            raise UsageError("--labels needs --finetune")
        if self.max_drop is not None and not (self.evaluate and 0 < self.max_drop < math.inf):
            raise UsageError("--max-drop needs --eval, and must be above 0")


@dataclass(frozen=True)
class OptimizeArguments(CompressionOptions):
    model: ModelSource
    calibration: Calibration = None
    flops: float | None = field(default=None, kw_only=True)
    size: float | None = field(default=None, kw_only=True)
    latency: float | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self._budgets) > 1:
            raise UsageError("give only one of --flops, --size and --latency")
        for name, share in self._budgets.items():
            check_share(name, share)

    @property
    def _budgets(self) -> dict[str, float]:
        shares = zip(BUDGETS, (self.flops, self.size, self.latency), strict=True)
        return {name: share for name, share in shares if share is not None}

    @property
    def budget_name(self) -> str | None:
        return next(iter(self._budgets), None)

    @property
    def share(self) -> float | None:
        return next(iter(self._budgets.values()), None)


def check_share(budget: str, share: float) -> None:
    if not 0 < share <= 1:
        raise UsageError(f"--{budget} is the share to keep, above 0 and at most 1, not {share}")


def seconds(time: str | float) -> float:
    """A duration such as `10m`, or a number of seconds."""
    match = re.fullmatch(r"(\d+\.?\d*) ?([smh])", time.strip().lower()) if isinstance(time, str) else None
    result = float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]] if match else time
    if isinstance(result, str) or not 0 < result < math.inf:
        raise UsageError(f"a time is a number above 0 with s, m or h after it, such as 10m, not {time!r}")
    return result
