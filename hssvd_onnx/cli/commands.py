"""The verbs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import hssvd_onnx
from hssvd_onnx.cli import arguments as arg
from hssvd_onnx.cli.terminal import progress_bar, say
from hssvd_onnx.errors import BudgetError, UsageError
from hssvd_onnx.system.files import atomic, check_outputs

if TYPE_CHECKING:
    from hssvd_onnx.api.export import ExportOptions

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
    evaluate: arg.Eval = None,
    max_drop: arg.MaxDrop = None,
    target: arg.Target = None,
    dtype: arg.Dtype = None,
    method: arg.Method = "auto",
    ranks: arg.Ranks = None,
    mse: arg.Mse = None,
    alpha: arg.Alpha = None,
    shortcut: arg.Shortcut = False,
    finetune: arg.Finetune = None,
    labels: arg.Labels = None,
    skip: arg.Skip = None,
    only: arg.Only = None,
    weights: arg.Weights = "fp16",
    passes: arg.Passes = None,
    seed: int = 0,
    report: arg.Pages = None,
    provider: arg.Provider = "cpu",
    cache: arg.Cache = True,
    input_shape: arg.InputShapes = None,
    output_kind: arg.OutputKinds = None,
    state: arg.States = None,
    preset: arg.Preset = None,
    mean: arg.Mean = None,
    std: arg.Std = None,
    bgr: arg.Bgr = False,
    resize: arg.Resize = None,
    tokenizer: arg.Tokenizer = None,
    trust_data: arg.TrustData = False,
    outputs: arg.Outputs = None,
    head: arg.Head = "keep",
    algorithm: arg.Algorithm = None,
    meta: arg.Meta = None,
    rknn_python: arg.RknnPython = None,
    toolkit_version: arg.ToolkitVersion = None,
) -> None:
    """Make a model smaller and faster."""
    given = dict(locals())
    from hssvd_onnx.cli import summary
    from hssvd_onnx.graph.io import save_model

    if output.suffix.lower() == ".rknn":
        _deploy(given | {"target": target or "rk3588"})
        return
    if unused := [name for name in ("algorithm", "meta", "rknn_python", "toolkit_version") if given[name]]:
        raise UsageError(f"--{unused[0].replace('_', '-')} applies to a .rknn output, and this one is {output.name}")
    _check_files(given, [output], ".json", ".html")
    options = arg.optimize_options(given)
    with progress_bar() as progress:
        optimized, result = hssvd_onnx.optimize(model, calib, progress=progress, checkpoint=output, **options)
    save_model(optimized, output)
    _write_reports(given, result)
    summary.optimized(result, output)


@app.command()
def sweep(
    model: arg.Model,
    calib: arg.Calib = None,
    budget: Annotated[str, typer.Option(help="What the shares are of.", metavar="flops|size|latency")] = "flops",
    shares: Annotated[str | None, typer.Option(help="By default 0.9 down to 0.2.", metavar="F,F,...")] = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="A folder for the models.")] = None,
    json: arg.Json = False,
    max_drift: arg.MaxDrift = None,
    evaluate: arg.Eval = None,
    max_drop: arg.MaxDrop = None,
    target: arg.Target = None,
    dtype: arg.Dtype = None,
    method: arg.Method = "auto",
    ranks: arg.Ranks = None,
    alpha: arg.Alpha = None,
    shortcut: arg.Shortcut = False,
    finetune: arg.Finetune = None,
    labels: arg.Labels = None,
    skip: arg.Skip = None,
    only: arg.Only = None,
    weights: arg.Weights = "fp16",
    passes: arg.Passes = None,
    seed: int = 0,
    report: arg.Pages = None,
    provider: arg.Provider = "cpu",
    cache: arg.Cache = True,
    input_shape: arg.InputShapes = None,
    output_kind: arg.OutputKinds = None,
    state: arg.States = None,
    preset: arg.Preset = None,
    mean: arg.Mean = None,
    std: arg.Std = None,
    bgr: arg.Bgr = False,
    resize: arg.Resize = None,
    tokenizer: arg.Tokenizer = None,
    trust_data: arg.TrustData = False,
    outputs: arg.Outputs = None,
    head: arg.Head = "keep",
) -> None:
    """Show drift against MACs, size and time for a range of budgets."""
    given = dict(locals())
    from hssvd_onnx.cli import summary

    _check_files(given, [], ".json", ".html")
    options = arg.optimize_options(given) | ({"shares": arg.numbers("--shares", shares, float)} if shares else {})
    with progress_bar() as progress:
        result = hssvd_onnx.sweep(model, calib, budget=budget, folder=output, progress=progress, **options)
    _write_reports(given, result)
    print(hssvd_onnx.to_json(result), end="") if json else summary.swept(result)


@app.command()
def finetune(
    model: Annotated[Path, typer.Argument(help="The optimized ONNX model.", show_default=False)],
    teacher: Annotated[Path, typer.Option(help="The original model.", show_default=False)],
    output: Annotated[Path, typer.Option("-o", "--output", help="The .onnx file to write.", show_default=False)],
    calib: arg.Calib = None,
    labels: arg.Labels = None,
    time: Annotated[str, typer.Option(help="The longest that it may take.", metavar="90s|10m|2h")] = "10m",
    max_drift: arg.MaxDrift = None,
    skip: arg.Skip = None,
    only: arg.Only = None,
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
    trust_data: arg.TrustData = False,
) -> None:
    """Train an optimized model to give its original's outputs. Its size and speed stay as they are."""
    given = dict(locals())
    from hssvd_onnx.cli import summary
    from hssvd_onnx.graph.io import save_model

    if output.suffix.lower() == ".rknn":
        raise UsageError("finetune writes an ONNX model: give that to `hssvd-onnx export` afterwards")
    _check_files(given, [output], ".json")
    options = arg.data_options(given) | {"skip": skip or (), "only": only or (), "seed": seed, "labels": labels}
    with progress_bar() as progress:
        trained, result = hssvd_onnx.finetune(
            model, teacher, calib, time=time, checkpoint=output, progress=progress, **options
        )
    save_model(trained, output)
    _write_reports(given, result)
    summary.finetuned(result, output)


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

    result = hssvd_onnx.inspect(model, target=arg.target(target), dtype=dtype, input_shapes=arg.shapes(input_shape))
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
    trust_data: arg.TrustData = False,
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
    trust_data: arg.TrustData = False,
    outputs: arg.Outputs = None,
    head: arg.Head = "keep",
    algorithm: arg.Algorithm = None,
    meta: arg.Meta = None,
    rknn_python: arg.RknnPython = None,
    toolkit_version: arg.ToolkitVersion = None,
    device: arg.Device = None,
) -> None:
    """Build an RKNN model, and check it on the simulator."""
    given = dict(locals())
    from hssvd_onnx.api.export import run
    from hssvd_onnx.cli import summary

    options = _export_options(given)
    _check_files(given, [output], ".json")
    with progress_bar() as progress:
        result = run(model, output, calib, options, progress, say)
    _write_reports(given, result)
    summary.exported(result, output)


def _deploy(given: dict[str, Any]) -> None:
    from hssvd_onnx.api.deploy import deploy
    from hssvd_onnx.cli import summary
    from hssvd_onnx.options import OptimizeOptions

    model, output, how = given["model"], given["output"], _export_options(given)
    _check_files(given, [output], ".json", ".html")
    options = OptimizeOptions(**arg.optimize_options(given))
    with progress_bar() as progress:
        result = deploy(model, output, given["calib"], options, how, progress, say)
    _write_reports(given, result.report, export=result.export)
    summary.optimized(result.report, result.onnx_path, judged=False)
    summary.exported(result.export, output)


def _export_options(given: dict[str, Any]) -> "ExportOptions":
    import onnxruntime

    from hssvd_onnx.api.export import ExportOptions

    onnxruntime.set_default_logger_severity(3)  # constant folding starts sessions whose warnings we can't reach
    return ExportOptions(
        **arg.data_options(given),
        **{name: given[name] for name in ("dtype", "rknn_python", "toolkit_version", "algorithm", "head")},
        device=given.get("device"),
        target=given["target"] or "rk3588",
        outputs=given["outputs"] or (),
        meta=arg.pairs("--meta", given["meta"], "K=V"),
    )


def _check_files(given: dict[str, Any], written: list[Path], *formats: str) -> None:
    from hssvd_onnx.graph.io import model_files

    reports = given["report"] or []
    if wrong := [path for path in reports if path.suffix.lower() not in formats]:
        raise UsageError(f"--report writes {' or '.join(formats)} files, not {wrong[0].name}")
    models = [file for name in ("model", "teacher") if name in given for file in model_files(given[name])]
    check_outputs([*written, *reports], [*models, *map(given.get, ("calib", "tokenizer", "labels"))])


def _write_reports(given: dict[str, Any], result: Any, **parts: Any) -> None:
    for path in given["report"] or ():
        is_page = path.suffix.lower() == ".html"
        text = hssvd_onnx.to_html(result, given["model"].name) if is_page else hssvd_onnx.to_json(result, **parts)
        with atomic(path) as scratch:
            scratch.write_text(text, "utf-8", "backslashreplace")
