"""Make trained ONNX models smaller and faster for edge NPUs, without retraining."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hssvd_onnx.errors import BudgetError, DataError, HssvdError, ModelError, ToolkitError, UsageError

if TYPE_CHECKING:
    from hssvd_onnx.calibration.images import Preprocessing
    from hssvd_onnx.exporting import export
    from hssvd_onnx.finetuning import finetune
    from hssvd_onnx.inspection import inspect
    from hssvd_onnx.page import to_html
    from hssvd_onnx.pipeline import optimize
    from hssvd_onnx.report import Report, to_json
    from hssvd_onnx.sweeping import sweep
    from hssvd_onnx.verification import verify

# onnxruntime reads this when it is imported, here and in the processes that we start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = [
    "BudgetError",
    "DataError",
    "HssvdError",
    "ModelError",
    "Preprocessing",
    "Report",
    "ToolkitError",
    "UsageError",
    "export",
    "finetune",
    "inspect",
    "optimize",
    "sweep",
    "to_html",
    "to_json",
    "verify",
]
_HOMES = {
    "Preprocessing": "calibration.images",
    "Report": "report",
    "export": "exporting",
    "finetune": "finetuning",
    "inspect": "inspection",
    "optimize": "pipeline",
    "sweep": "sweeping",
    "to_html": "page",
    "to_json": "report",
    "verify": "verification",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` doesn't wait for onnxruntime and scipy."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
