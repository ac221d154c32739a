"""`optimize -o NAME.rknn`: one verdict, from the user's original to the build that the simulator runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from hssvd_onnx.api import optimize
from hssvd_onnx.api.export import Exporter, ExportOptions, ExportReport
from hssvd_onnx.compression.job import Job, reference_for
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.drift.results import excess, over_limit
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.io import load_graph, model_files, save_model
from hssvd_onnx.options import OptimizeOptions
from hssvd_onnx.reporting.schema import Report
from hssvd_onnx.rknn.build import Build
from hssvd_onnx.system.files import check_outputs, is_replaceable
from hssvd_onnx.system.progress import Progress


@dataclass(frozen=True)
class Deployment:
    report: Report
    export: ExportReport
    onnx_path: Path


def deploy(
    source: Path,
    output: Path,
    calibration: Calibration,
    options: OptimizeOptions,
    how: ExportOptions,
    progress: Progress,
    announce: Callable[[str], None],
) -> Deployment:
    """Write `output`, its metadata, and the same model in floating point beside it."""
    inputs = model_files(source)
    options = replace(options, checkpoint=_onnx_path(output, inputs))
    how.check_files(output, [source])
    reference = reference_for(source, calibration, options, progress, exporting=True)
    exporter, results = Exporter(reference, output, how, progress, announce), []

    def attempt(dtype: str) -> Build:
        job = Job(reference, replace(options, dtype=dtype), progress)
        # Rounding may be in trouble by itself, and it takes its part of the limit.
        exact = exporter.build(job.analysis.graph, dtype) if dtype == "i8" else None
        room = 1 - excess(exact.drifts) if exact else 1
        if exact and room < 0:
            return exact
        for share in (room, room / 3, 0) if job.searches else (1,):
            results.append(result := optimize.run(job, job.options, room=share))
            is_lossy = result.report.training or any(layer.form != "whole" for layer in result.report.layers)
            if exact and not is_lossy:
                return exact
            build = exporter.build(load_graph(result.model), dtype, conversion_only=not options.limits_drift)
            if excess(build.enforced) <= 1 or not is_lossy:
                break
        return build

    exported = exporter.deliver(attempt)
    model, report = results[-1]
    onnx_path = _onnx_path(output, inputs)  # again, since the work may have taken long
    save_model(model, onnx_path, sign=True)
    if reference.data:
        notes = [note for note in report.notes if not (report.outputs and note == over_limit(report.outputs))]
        report = replace(report, outputs=exported.outputs, held_out=exported.held_out, notes=notes)
    return Deployment(report, exported, onnx_path)


def _onnx_path(output: Path, inputs: list[Path]) -> Path:
    """The command doesn't name this file, so it takes a name that is free, or holds what we wrote before."""
    for path in (output.with_suffix(".onnx"), output.with_suffix(".optimized.onnx")):
        if is_replaceable(path) and not (path.exists() and any(map(path.samefile, inputs))):
            check_outputs([path], inputs)
            return path
    raise UsageError(f"the float model would replace {path}, which hssvd-onnx didn't write: move it, or change -o")
