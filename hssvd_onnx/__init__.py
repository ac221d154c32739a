"""Make trained ONNX models smaller and faster for edge NPUs, without retraining."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from hssvd_onnx.errors import BudgetError, DataError, HssvdError, ModelError, ToolkitError, UsageError

if TYPE_CHECKING:
    from hssvd_onnx.api.export import export
    from hssvd_onnx.api.finetune import finetune
    from hssvd_onnx.api.inspect import inspect
    from hssvd_onnx.api.optimize import optimize
    from hssvd_onnx.api.sweep import sweep
    from hssvd_onnx.api.verify import verify
    from hssvd_onnx.data.images import Preprocessing
    from hssvd_onnx.reporting.html import to_html
    from hssvd_onnx.reporting.schema import Report, to_json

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
    "Preprocessing": "data.images",
    "Report": "reporting.schema",
    "export": "api.export",
    "finetune": "api.finetune",
    "inspect": "api.inspect",
    "optimize": "api.optimize",
    "sweep": "api.sweep",
    "to_html": "reporting.html",
    "to_json": "reporting.schema",
    "verify": "api.verify",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `--help` doesn't wait for onnxruntime and scipy."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
