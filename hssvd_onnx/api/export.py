"""`export`: build an RKNN model, run it on the simulator against onnxruntime, and keep it only if it holds up."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hssvd_onnx.compression.context import make_context
from hssvd_onnx.compression.methods.quantize import Unchanged
from hssvd_onnx.compression.reference import Reference, load_reference
from hssvd_onnx.compression.working import WorkingModel, apply_exact
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.graph.io import ModelSource
from hssvd_onnx.options import CompressionOptions, FilePath
from hssvd_onnx.passes import fold_batch_normalization
from hssvd_onnx.rknn.build import Build
from hssvd_onnx.rknn.exporter import Exporter
from hssvd_onnx.rknn.options import ExportOptions
from hssvd_onnx.rknn.report import ExportReport
from hssvd_onnx.system.keywords import takes
from hssvd_onnx.system.progress import Progress
from hssvd_onnx.system.threads import limit_threads

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportArguments(ExportOptions):
    model: ModelSource
    output: FilePath
    calibration: Calibration = None


@takes(ExportArguments)
def export(arguments: ExportArguments) -> ExportReport:
    """Build an RKNN model, check it on the simulator, and write it to `output` with a `metadata.yaml` beside it."""
    return run(arguments, _log.info)


def run(arguments: ExportArguments, announce: Callable[[str], None]) -> ExportReport:
    """`announce` is told before the toolkit is installed."""
    output = Path(arguments.output)
    arguments.check_files(output, [arguments.model, arguments.calibration])
    with limit_threads(arguments.threads):
        reference = load_reference(arguments.model, arguments.calibration, arguments, exporting=True)
        exporter = Exporter(reference, output, arguments, announce)
        return exporter.deliver(partial(_attempt, reference, exporter, arguments.progress))


def _attempt(
    reference: Reference, exporter: Exporter, progress: Progress, dtype: str
) -> tuple[WorkingModel, Build | None]:
    """No layer changes its shape. The compiler would fold BatchNormalization, so the quantizer must see it folded."""
    method = Unchanged(CompressionOptions(target="rk3588", dtype=dtype, progress=progress), None)
    context = make_context(reference, method, for_npu=exporter.quantizes(dtype))
    model = apply_exact(
        context, WorkingModel(context.original), [fold_batch_normalization] if context.quantizes else []
    )
    return exporter.quantize_and_build(context, model)
