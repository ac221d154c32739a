"""What a user asks of `optimize`."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

from onnx import ModelProto

from hssvd_onnx.analysis.model import Selection
from hssvd_onnx.arrays import Shape
from hssvd_onnx.data.images import Preprocessing
from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.targets import Target, check_dtype

_TAKEN_BY = {"ranks": ("hssvd", "kcpstack", "htt"), "mse": ("hssvd",), "alpha": ("htt",), "shortcut": ("kcpstack",)}
_WITH_RANKS = "kcpstack", "tucker", "tucker-pca"
"""The methods whose papers give ranks where there is no budget."""


@dataclass(frozen=True)
class DataOptions:
    """How samples are read and outputs judged: the options that every command with data shares."""

    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    output_kinds: Mapping[str, str] = field(default_factory=dict)
    states: Mapping[str, str] = field(default_factory=dict)
    """For a streaming model, the input that each state output is fed back to."""
    preprocessing: Preprocessing = field(default_factory=Preprocessing)
    max_drift: float | None = None
    trust_data: bool = False
    """Take the samples as independent and rightly normalised, even if they seem not to be."""

    def __post_init__(self) -> None:
        self.preprocessing.resolved()
        if self.max_drift is not None and not 0 < self.max_drift < float("inf"):
            raise UsageError(f"--max-drift must be above 0, not {self.max_drift}")

    def check_without_data(self, exporting: bool) -> None:
        """Refuse the options that need samples. An export without any is still judged, on made-up inputs."""
        self.preprocessing.check_used((), exporting)
        judging = {"--max-drift": self.max_drift, "--output-kind": self.output_kinds, "--state": self.states}
        for option, value in ({"--trust-data": self.trust_data} | ({} if exporting else judging)).items():
            if value:
                raise UsageError(f"{option} needs sample inputs: give --calib")


@dataclass(frozen=True)
class ChangeOptions(DataOptions):
    """The options of every command that changes weights."""

    skip: Sequence[str] = ()
    only: Sequence[str] = ()
    seed: int = 0
    labels: Any = None
    """For training: an array, or the path of one."""
    checkpoint: str | os.PathLike[str] | None = None
    """For training: how the name of the checkpoint's file begins."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.seed < 0:
            raise UsageError("--seed can't be negative")

    @property
    def selection(self) -> Selection:
        return Selection(*([globs] if isinstance(globs, str) else globs for globs in (self.skip, self.only)))


@dataclass(frozen=True)
class TrainingOptions(ChangeOptions):
    time: str | float = "10m"

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.seconds < float("inf"):
            raise UsageError(f"a time is a number above 0 with s, m or h after it, such as 10m, not {self.time!r}")

    @property
    def seconds(self) -> float:
        if not isinstance(self.time, str):
            return self.time
        match = re.fullmatch(r"(\d+\.?\d*) ?([smh])", self.time.strip().lower())
        return float(match[1]) * {"s": 1, "m": 60, "h": 3600}[match[2]] if match else 0


@dataclass(frozen=True)
class OptimizeOptions(ChangeOptions):
    flops: float | None = None
    size: float | None = None
    latency: float | None = None
    target: str | Target = "cpu"
    dtype: str | None = None
    method: str = "auto"
    weights: str = "keep"
    outputs: Sequence[str] = ()
    head: str = "keep"
    finetune: str | float | None = None
    ranks: Sequence[int] | None = None
    mse: float | None = None
    alpha: float | None = None
    shortcut: bool = False
    evaluate: Callable[[ModelProto], float] | None = None
    max_drop: float | None = None
    rewrites: Sequence[Callable[[ModelProto], ModelProto]] = ()
    cache: str | os.PathLike[str] | None = None
    provider: str = "cpu"

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(share is not None for share in (self.flops, self.size, self.latency)) > 1:
            raise UsageError("give only one of --flops, --size and --latency")
        if self.budget and not 0 < self.budget[1] <= 1:
            raise UsageError(f"--{self.budget[0]} is the share to keep, above 0 and at most 1, not {self.budget[1]}")
        check_dtype(self.dtype, self.target)
        one_of("--weights", self.weights, ("fp16", "keep"))
        if not self.training and self.labels is not None:
            raise UsageError("--labels needs --finetune")
        if self.max_drop is not None and not (self.evaluate and 0 < self.max_drop < float("inf")):
            raise UsageError("--max-drop needs --eval, and must be above 0")
        self._check_method()

    def _check_method(self) -> None:
        given = {"ranks": self.ranks, "mse": self.mse, "alpha": self.alpha, "shortcut": self.shortcut or None}
        for name, methods in _TAKEN_BY.items():
            if given[name] is not None and self.method not in methods:
                raise UsageError(f"--{name} needs --method {' or '.join(methods)}")
        counts = (2,) if self.method == "htt" else (2, 3)
        if self.ranks is not None and (len(self.ranks) not in counts or min(self.ranks) < 1):
            raise UsageError(f"--ranks takes {' or '.join(map(str, counts))} whole numbers above 0")
        if self.mse is not None and (self.ranks or not 0 < self.mse < float("inf")):
            raise UsageError("--mse must be above 0, and can't go with --ranks")
        if self.budget and (self.mse or len(self.ranks or ()) == 3):
            raise UsageError(f"--{self.budget[0]} chooses the first rank: give --ranks RA,RB, or no budget")
        if self.alpha is not None and not 0 <= self.alpha < 1:
            raise UsageError(f"--alpha is the share that stays dense, from 0 to below 1, not {self.alpha}")

    @property
    def fixes_ranks(self) -> bool:
        """Whether the ranks are the user's or the paper's, so that nothing is searched for."""
        if self.budget:
            return False
        given = self.mse or len(self.ranks or ()) == (2 if self.method == "htt" else 3)
        return bool(given or (self.method in _WITH_RANKS and not (self.max_drift or self.max_drop)))

    @property
    def limits_drift(self) -> bool:
        return bool(self.max_drift or not (self.budget or self.fixes_ranks or self.max_drop))

    @property
    def budget(self) -> tuple[str, float] | None:
        shares = {"flops": self.flops, "size": self.size, "latency": self.latency}
        return next(((name, share) for name, share in shares.items() if share is not None), None)

    @property
    def training(self) -> TrainingOptions | None:
        shared = {entry.name: getattr(self, entry.name) for entry in fields(ChangeOptions)}
        return None if self.finetune is None else TrainingOptions(**shared, time=self.finetune)
