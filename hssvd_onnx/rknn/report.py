"""What an export built, as data. `docs/report.md` describes its JSON form."""

from dataclasses import dataclass

from hssvd_onnx.drift.results import OutputDrift
from hssvd_onnx.rknn.toolkit import CompiledLayer


@dataclass(frozen=True)
class ExportReport:
    target: str
    dtype: str
    toolkit_version: str
    bytes: int
    compiler_cycles: int
    npu_cycles: int
    predicted_cycles: int | None
    predicted_npu_cycles: int | None
    estimated_us: float | None
    estimated_us_on_three_cores: float | None
    drift: float
    outputs: list[OutputDrift]
    held_out: int
    cpu_layers: list[str]
    layers: list[CompiledLayer]
    device_times: str | None
    notes: list[str]
    float_reasons: dict[str, str]
    """Why each layer that our quantizer left in float16 is so."""
