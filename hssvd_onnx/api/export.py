"""`export`: build an RKNN model, run it on the simulator against onnxruntime, and keep it only if it holds up."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from hssvd_onnx.compression.reference import load_reference
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.graph.io import ModelSource
from hssvd_onnx.options import FilePath
from hssvd_onnx.rknn.exporter import Exporter
from hssvd_onnx.rknn.options import ExportOptions
from hssvd_onnx.rknn.report import ExportReport
from hssvd_onnx.system.keywords import takes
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
        return exporter.deliver(lambda dtype: exporter.build(reference.graph, dtype))
