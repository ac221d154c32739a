"""`optimize -o NAME.rknn`: one verdict, from the user's original to the build that the simulator runs."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

from hssvd_onnx.api.optimize import OptimizeResult, describe
from hssvd_onnx.compression import stages
from hssvd_onnx.compression.context import Context, make_context, read
from hssvd_onnx.compression.distillation import train
from hssvd_onnx.compression.methods import choose_method
from hssvd_onnx.compression.preparation import prepare_search
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.drift.results import excess, over_limit
from hssvd_onnx.errors import BudgetError, UsageError
from hssvd_onnx.graph.fixing import describe_fixed
from hssvd_onnx.graph.io import model_files, save_model
from hssvd_onnx.options import (
    OptimizeArguments,
)
from hssvd_onnx.reporting.schema import Report
from hssvd_onnx.rknn.build import Build
from hssvd_onnx.rknn.exporter import ROOM, Exporter
from hssvd_onnx.rknn.options import ExportOptions
from hssvd_onnx.rknn.report import ExportReport
from hssvd_onnx.system.files import check_outputs, is_replaceable
from hssvd_onnx.system.threads import limit_threads


@dataclass(frozen=True)
class Deployment:
    report: Report
    export: ExportReport
    onnx_path: Path


def deploy(
    arguments: OptimizeArguments, source: Path, output: Path, how: ExportOptions, announce: Callable[[str], None]
) -> Deployment:
    """Write `output`, its metadata, and the same model in floating point beside it. `source` is the model's file."""
    inputs = model_files(source)
    method = choose_method(replace(arguments, checkpoint=_onnx_path(output, inputs)), arguments.budget_name)
    how.check_files(output, [source, arguments.calibration])
    results: list[OptimizeResult] = []

    def attempt(dtype: str) -> tuple[WorkingModel, Build | None]:
        context = make_context(reference, method, dtype, for_npu=exporter.quantizes(dtype))
        exact = stages.rewrite_exactly(context, WorkingModel(context.original))
        model, build = exact, None
        if dtype == "i8":  # rounding may be in trouble by itself, and it takes its part of the limit
            model, build = exporter.quantize_and_build(context, exact)
            if not build or excess(build.drifts) > 1:
                return model, build
        stored, build = _compress_and_build(context, arguments.share, exporter, model, build)
        if model.quantized and (used := excess(build.enforced)) > 1:  # a smaller model may suffer more from int8
            model, safer = exporter.quantize_and_build(context, exact, ROOM * model.quantized.limit_ratio / used)
            if model.quantized and safer and excess(safer.drifts) <= 1:
                stored, build = _compress_and_build(context, arguments.share, exporter, model, safer)
        if dtype == "i8" and arguments.latency and excess(build.enforced) > 1:  # float16 would save no time at all
            raise BudgetError(f"--latency {arguments.latency:g} leaves a model that int8 damages: allow more time")
        results.append(describe(context, stored))
        return stored.model, build

    with limit_threads(arguments.threads):
        reference = read(source, arguments.calibration, method, exporting=True)
        exporter = Exporter(reference, output, how, announce)
        exported = exporter.deliver(attempt)
    model, report = results[-1]
    onnx_path = _onnx_path(output, inputs)  # again, since the work may have taken long
    save_model(model, onnx_path, sign=True)
    repeated = describe_fixed(reference.graph)  # the report has these already
    exported = replace(exported, notes=[note for note in exported.notes if note not in repeated])
    if reference.data:
        notes = [note for note in report.notes if not (report.outputs and note == over_limit(report.outputs))]
        report = replace(report, outputs=exported.outputs, held_out=exported.held_out, notes=notes)
    return Deployment(report, exported, onnx_path)


def _compress_and_build(
    context: Context, share: float | None, exporter: Exporter, whole: WorkingModel, whole_build: Build | None
) -> tuple[stages.StoredModel, Build]:
    """`whole` has all of its layers still. Where the simulator shows too much drift, less is taken from them."""
    left = 1 - excess(whole_build.drifts) if whole_build else 1.0
    if whole.quantized:  # the search allows for as much of that as onnxruntime showed
        left = min(left / max(1 - whole.quantized.limit_ratio, 1e-3), 1)
    search = prepare_search(context, whole) if stages.needs_compression(context, whole, share) else None
    for room in (left, left / 3, 0) if context.searches else (1,):
        model = stages.compress(context, whole, search, share, room) if search and room else whole
        stored = stages.store(context, train(context, model))
        context.gate.require(stored.verdict)
        if whole_build and not (model.teacher or stored.model.training):
            return stored, whole_build
        built = stored.model.mixed_precision or stored.graph
        build = exporter.build(built, context.dtype, conversion_only=not context.method.limits_drift)
        if excess(build.enforced) <= 1 or not model.teacher:
            break
    return stored, build


def _onnx_path(output: Path, inputs: list[Path]) -> Path:
    """The command doesn't name this file, so it takes a name that is free, or holds what we wrote before."""
    for path in (output.with_suffix(".onnx"), output.with_suffix(".optimized.onnx")):
        if is_replaceable(path) and not (path.exists() and any(map(path.samefile, inputs))):
            check_outputs([path], inputs)
            return path
    raise UsageError(f"the float model would replace {path}, which hssvd-onnx didn't write: move it, or change -o")
