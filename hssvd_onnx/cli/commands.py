"""The verbs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import hssvd_onnx
from hssvd_onnx.cli import arguments as arg
from hssvd_onnx.cli.terminal import progress_bar, say
from hssvd_onnx.errors import BudgetError, UsageError
from hssvd_onnx.files import atomic, check_outputs

if TYPE_CHECKING:
    from hssvd_onnx.exporting import ExportOptions, ExportReport
    from hssvd_onnx.graph.io import ModelSource

app = typer.Typer(help=hssvd_onnx.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.command()
def optimize(
    model: arg.Model,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The .onnx or .rknn file to write.", show_default=False)
    ],
    calib: arg.Calib = None,
    flops: arg.Flops = None,
    size: arg.Size = None,
    latency: arg.Latency = None,
    max_drift: arg.MaxDrift = None,
    target: arg.Target = None,
    dtype: arg.Dtype = None,
    method: Annotated[str, typer.Option(help="auto, factorize, narrow, svd or balf.", metavar="NAME")] = "auto",
    skip: Annotated[list[str] | None, typer.Option(help="Leave these layers alone.", metavar="GLOB")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Change only these layers.", metavar="GLOB")] = None,
    weights: Annotated[str, typer.Option(help="How weights are stored.", metavar="fp16|keep")] = "fp16",
    seed: int = 0,
    report: arg.Reports = None,
    input_shape: arg.InputShapes = None,
    output_kind: arg.OutputKinds = None,
    state: arg.States = None,
    preset: arg.Preset = None,
    mean: arg.Mean = None,
    std: arg.Std = None,
    bgr: arg.Bgr = False,
    resize: arg.Resize = None,
    tokenizer: arg.Tokenizer = None,
    outputs: arg.Outputs = None,
    head: arg.Head = "keep",
    algorithm: arg.Algorithm = "normal",
    meta: arg.Meta = None,
    rknn_python: arg.RknnPython = None,
    toolkit_version: arg.ToolkitVersion = None,
) -> None:
    """Make a model smaller and faster."""
    given = dict(locals())
    from hssvd_onnx import pipeline
    from hssvd_onnx.cli import summary
    from hssvd_onnx.graph.io import save_model
    from hssvd_onnx.options import Options

    to_rknn = output.suffix.lower() == ".rknn"
    target = target or ("rk3588" if to_rknn else "cpu")
    # The cut is made once, by `optimize`.
    export_options = _export_options(given | {"target": target, "outputs": None, "head": "keep"}) if to_rknn else None
    chosen = {name: given[name] for name in ("flops", "size", "latency", "dtype", "method", "weights", "head", "seed")}
    options = Options(
        **arg.data_options(given), **chosen, target=target, skip=skip or (), only=only or (), outputs=outputs or ()
    )
    onnx_output = output.with_suffix(".onnx") if to_rknn else output
    _check_files(given, list(dict.fromkeys([output, onnx_output])))
    with progress_bar() as progress:
        optimized, result = pipeline.run(model, calib, options, progress)
    save_model(optimized, onnx_output)
    _write_reports(report, result)
    summary.optimized(result, onnx_output)
    if export_options:
        exported = _export(optimized, output, calib, export_options)
        _write_reports(report, result, export=exported)
        summary.exported(exported, output)


@app.command()
def inspect(
    model: arg.Model,
    target: arg.Target = None,
    dtype: arg.Dtype = None,
    input_shape: arg.InputShapes = None,
    json: arg.Json = False,
) -> None:
    """List a model's layers, their cost, and why any can't be factorized."""
    from hssvd_onnx.cli import summary

    result = hssvd_onnx.inspect(model, target=target or "cpu", dtype=dtype, input_shapes=arg.shapes(input_shape))
    print(hssvd_onnx.to_json(result), end="") if json else summary.inspected(result)


@app.command()
def verify(
    original: arg.Model,
    optimized: arg.Model,
    calib: arg.Calib = None,
    max_drift: arg.MaxDrift = None,
    json: arg.Json = False,
    input_shape: arg.InputShapes = None,
    output_kind: arg.OutputKinds = None,
    state: arg.States = None,
    preset: arg.Preset = None,
    mean: arg.Mean = None,
    std: arg.Std = None,
    bgr: arg.Bgr = False,
    resize: arg.Resize = None,
    tokenizer: arg.Tokenizer = None,
) -> None:
    """Measure how far an optimized model's outputs are from the original's."""
    given = dict(locals())
    from hssvd_onnx.cli import summary

    result = hssvd_onnx.verify(original, optimized, calib, **arg.data_options(given))
    print(hssvd_onnx.to_json(result), end="") if json else summary.verified(result)
    if not result.passed:
        raise BudgetError(
            "the drift is over its limit"
            if calib
            else "the models differ by more than rounding: give --calib to judge by how much"
        )


@app.command()
def export(
    model: arg.Model,
    output: Annotated[Path, typer.Option("-o", "--output", help="The .rknn file to write.", show_default=False)],
    calib: arg.Calib = None,
    target: arg.Target = None,
    dtype: arg.Dtype = None,
    max_drift: arg.MaxDrift = None,
    report: arg.Reports = None,
    input_shape: arg.InputShapes = None,
    output_kind: arg.OutputKinds = None,
    state: arg.States = None,
    preset: arg.Preset = None,
    mean: arg.Mean = None,
    std: arg.Std = None,
    bgr: arg.Bgr = False,
    resize: arg.Resize = None,
    tokenizer: arg.Tokenizer = None,
    outputs: arg.Outputs = None,
    head: arg.Head = "keep",
    algorithm: arg.Algorithm = "normal",
    meta: arg.Meta = None,
    rknn_python: arg.RknnPython = None,
    toolkit_version: arg.ToolkitVersion = None,
    device: arg.Device = None,
) -> None:
    """Build an RKNN model, and check it on the simulator."""
    given = dict(locals())
    from hssvd_onnx.cli import summary

    options = _export_options(given)
    _check_files(given, [output])
    result = _export(model, output, calib, options)
    _write_reports(report, result)
    summary.exported(result, output)


def _export(model: "ModelSource", output: Path, calib: Path | None, options: "ExportOptions") -> "ExportReport":
    import onnxruntime

    from hssvd_onnx import exporting

    onnxruntime.set_default_logger_severity(3)  # constant folding starts sessions whose warnings we can't reach
    with progress_bar() as progress:
        return exporting.run(model, output, calib, options, progress, say)


def _export_options(given: dict[str, Any]) -> "ExportOptions":
    from hssvd_onnx.exporting import ExportOptions

    return ExportOptions(
        **arg.data_options(given),
        **{name: given[name] for name in ("dtype", "rknn_python", "toolkit_version", "algorithm", "head")},
        device=given.get("device"),
        target=given["target"] or "rk3588",
        outputs=given["outputs"] or (),
        meta=arg.pairs("--meta", given["meta"], "K=V"),
    )


def _check_files(given: dict[str, Any], written: list[Path]) -> None:
    from hssvd_onnx.graph.io import model_files

    reports = given["report"] or []
    if wrong := [path for path in reports if path.suffix.lower() != ".json"]:
        raise UsageError(f"--report writes .json files, not {wrong[0].name}")
    check_outputs([*written, *reports], [*model_files(given["model"]), given["calib"], given["tokenizer"]])


def _write_reports(paths: list[Path] | None, result: Any, **parts: Any) -> None:
    for path in paths or ():
        with atomic(path) as scratch:
            scratch.write_text(hssvd_onnx.to_json(result, **parts), "utf-8")
