"""What `optimize` did, as data. `docs/report.md` describes its JSON form."""

import json
from dataclasses import asdict, dataclass
from typing import Any

from hssvd_onnx.calibration.drift import OutputDrift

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


def to_json(result: Any, **parts: Any) -> str:
    """Any of our result dataclasses, with the version of the format."""
    return (
        json.dumps(
            {"version": VERSION, **asdict(result), **{key: asdict(part) for key, part in parts.items()}}, indent=2
        )
        + "\n"
    )
