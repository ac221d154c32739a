"""The options of an export."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.options import CutOptions, FilePath
from hssvd_onnx.rknn.board import custom_string, metadata_path
from hssvd_onnx.rknn.environment import check_host
from hssvd_onnx.system.files import check_outputs
from hssvd_onnx.system.progress import Progress, silent
from hssvd_onnx.targets import DTYPES

CHIPS = (
    "rk3588",
    "rk3576",
    "rk3568",
    "rk3566",
    "rk3562",
    "rk2118",
    "rv1126b",
    "rv1106",
    "rv1106b",
    "rv1103",
    "rv1103b",
)


ALGORITHMS = ("normal", "mmse", "kl_divergence")


@dataclass(frozen=True, kw_only=True)
class ExportOptions(CutOptions):
    target: str = "rk3588"
    dtype: str | None = None
    algorithm: str | None = None
    meta: Mapping[str, str] = field(default_factory=dict)
    rknn_python: str | Path | None = None
    toolkit_version: str | None = None
    device: str | None = None
    simulate: tuple[Calibration, FilePath] | None = None
    """Samples to run through the build's simulator, and the `.npz` file for their outputs."""
    progress: Progress = silent

    def __post_init__(self) -> None:
        super().__post_init__()
        check_host()
        one_of("--target", self.target, CHIPS)
        one_of("--algorithm", self.algorithm or "normal", ALGORITHMS)
        one_of("--dtype", self.dtype or "fp", DTYPES)
        custom_string({}, self.meta)

    def check_files(self, output: Path, inputs: Sequence[object]) -> None:
        if output.suffix.lower() != ".rknn":
            raise UsageError(f"an export writes a .rknn file, not {output.name}")
        written = [output, metadata_path(output)]
        if self.simulate:
            inputs, simulated = [*inputs, self.simulate[0]], Path(self.simulate[1])
            if simulated.suffix.lower() != ".npz":
                raise UsageError(f"--simulate writes a .npz file, not {simulated.name}")
            written.append(simulated)
        check_outputs(written, [Path(x) for x in inputs if isinstance(x, str | os.PathLike)])
