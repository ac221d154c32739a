"""Make trained ONNX models smaller and faster for edge NPUs, without retraining."""

import os
from importlib import import_module
from typing import TYPE_CHECKING

from hssvd_onnx.errors import BudgetError, DataError, HssvdError, ModelError, ToolkitError, UsageError

# onnxruntime reads this when it is imported, here and in the processes that we start.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

__all__ = [
    "AxisReport",
    "BudgetError",
    "CompiledLayer",
    "DataError",
    "ExportReport",
    "FinetuneReport",
    "FinetuneResult",
    "HssvdError",
    "Inspection",
    "LayerCost",
    "LayerReport",
    "ModelError",
    "OptimizeResult",
    "OutputDrift",
    "Point",
    "Preprocessing",
    "Report",
    "Sweep",
    "ToolkitError",
    "Totals",
    "TradeOff",
    "TrainingReport",
    "UsageError",
    "Verification",
    "export",
    "finetune",
    "inspect",
    "optimize",
    "sweep",
    "to_html",
    "to_json",
    "verify",
]

if TYPE_CHECKING:
    from hssvd_onnx.api.export import export
    from hssvd_onnx.api.finetune import FinetuneResult, finetune
    from hssvd_onnx.api.inspect import Inspection, LayerCost, inspect
    from hssvd_onnx.api.optimize import OptimizeResult, optimize
    from hssvd_onnx.api.sweep import sweep
    from hssvd_onnx.api.verify import Verification, verify
    from hssvd_onnx.data.images import Preprocessing
    from hssvd_onnx.drift.results import OutputDrift
    from hssvd_onnx.reporting.html import to_html
    from hssvd_onnx.reporting.schema import (
        AxisReport,
        FinetuneReport,
        LayerReport,
        Point,
        Report,
        Sweep,
        Totals,
        TradeOff,
        to_json,
    )
    from hssvd_onnx.rknn.report import ExportReport
    from hssvd_onnx.rknn.toolkit import CompiledLayer
    from hssvd_onnx.training.report import TrainingReport
else:
    _HOMES = {
        "api.export": ["export"],
        "api.finetune": ["FinetuneResult", "finetune"],
        "api.inspect": ["Inspection", "LayerCost", "inspect"],
        "api.optimize": ["OptimizeResult", "optimize"],
        "api.sweep": ["sweep"],
        "api.verify": ["Verification", "verify"],
        "data.images": ["Preprocessing"],
        "drift.results": ["OutputDrift"],
        "reporting.html": ["to_html"],
        "reporting.schema": [
            "FinetuneReport",
            "LayerReport",
            "Point",
            "Report",
            "Sweep",
            "Totals",
            "TradeOff",
            "AxisReport",
            "to_json",
        ],
        "rknn.report": ["ExportReport"],
        "rknn.toolkit": ["CompiledLayer"],
        "training.report": ["TrainingReport"],
    }

    def __getattr__(name: str) -> object:
        """Import on first use, so that `--help` doesn't wait for onnxruntime and scipy."""
        for home, names in _HOMES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
