"""What `optimize` did, as data. `docs/report.md` describes its JSON form."""

import json
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from hssvd_onnx.drift.results import OutputDrift
from hssvd_onnx.training.report import TrainingReport

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

VERSION = 1


@dataclass(frozen=True)
class Totals:
    macs: int
    parameters: int
    bytes: int
    time_us: float
    cycles: int | None
    """Predicted compiler cycles, on an NPU target."""


@dataclass(frozen=True)
class LayerReport:
    name: str
    op: str
    form: str
    ranks: list[int]
    narrowed: dict[str, int]
    """Its channels, under "inputs" or "outputs", where they were narrowed."""
    nodes: list[str]
    reason: str
    macs_before: int | None = None
    macs_after: int | None = None
    drift_share: float = 0
    """Of the predicted drift."""
    precision: str = "fp"
    float_reason: str = ""
    """Why it stayed in floating point, where int8 was asked for."""


@dataclass(frozen=True)
class AxisReport:
    axis: str
    changes: dict[str, int]
    """What was done, in words, and how many times."""
    time_share: float
    """Of the estimated time that was saved."""
    drift_share: float
    """Of the predicted drift."""


@dataclass(frozen=True)
class TradeOff:
    """Predicted drift at other budgets, scaled to pass through the result's, as a multiple of its limit."""

    budget: str
    shares: list[float]
    drifts: list[float]
    share: float
    """The result's own."""


@dataclass(frozen=True)
class FinetuneReport:
    training: TrainingReport
    samples: int
    held_out: int
    before: list[OutputDrift]
    outputs: list[OutputDrift]


@dataclass(frozen=True)
class Report:
    target: str
    dtype: str
    method: str
    before: Totals
    after: Totals
    time_is: str
    """Whether `time_us` is measured or estimated."""
    float16_bytes_saved: int
    samples: int
    held_out: int
    outputs: list[OutputDrift]
    exact: dict[str, list[str]]
    layers: list[LayerReport]
    attention: dict[str, str]
    notes: list[str]
    training: TrainingReport | None
    score_before: float | None
    """By the user's own metric."""
    score_after: float | None
    trade_off: TradeOff | None
    axes: list[AxisReport] = field(default_factory=list)
    not_restructured: dict[str, str] = field(default_factory=dict)
    """Why the axes other than rank and width passed over some layers."""


@dataclass(frozen=True)
class Point:
    share: float
    report: Report | None
    file: str | None
    reason: str
    """Why there is no model at this budget."""


@dataclass(frozen=True)
class Sweep:
    budget: str
    points: list[Point]
    best: float | None
    """The least share whose model is within the limits."""
    notes: list[str] = field(default_factory=list)


def to_json(result: "DataclassInstance", **parts: "DataclassInstance") -> str:
    """Any of our result dataclasses, with the version of the format."""
    return (
        json.dumps(
            {"version": VERSION, **asdict(result), **{key: asdict(part) for key, part in parts.items()}}, indent=2
        )
        + "\n"
    )
