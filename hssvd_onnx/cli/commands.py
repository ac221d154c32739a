"""The commands. Each checks its files, gathers its options into the API's arguments, and prints the result."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import hssvd_onnx
from hssvd_onnx.cli import arguments as arg
from hssvd_onnx.cli import plugins
from hssvd_onnx.cli.groups import with_groups
from hssvd_onnx.cli.parsing import numbers, shapes
from hssvd_onnx.cli.terminal import progress_bar, say
from hssvd_onnx.errors import BudgetError, UsageError
from hssvd_onnx.system.files import atomic, check_outputs

app = typer.Typer(help=hssvd_onnx.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.command()
@with_groups
def optimize(
    model: arg.Model,
    output: arg.Output,
    data: arg.DataFlags,
    budget: arg.BudgetFlags,
    target: arg.TargetFlags,
    cut: arg.CutFlags,
    method: arg.MethodFlags,
    change: arg.ChangeFlags,
    rknn: arg.RknnFlags,
    report: arg.Reports = None,
) -> None:
    """Make a model smaller and faster, and write it as an .onnx or a .rknn file."""
    from hssvd_onnx.api.deploy import deploy
    from hssvd_onnx.api.optimize import run
    from hssvd_onnx.cli import summary
    from hssvd_onnx.graph.io import save_model
    from hssvd_onnx.options import OptimizeArguments
    from hssvd_onnx.rknn.options import ExportOptions

    how = None
    if output.suffix.lower() == ".rknn":
        how = data.into(cut.into(rknn.into(ExportOptions(), target)))
    else:
        rknn.check_unused(output)
    samples, simulated = rknn.simulate or (None, None)
    read = [data.calib, data.tokenizer, change.labels, samples]
    _check_files([model], read, [output, *filter(None, [simulated])], report, has_page=True)
    arguments = OptimizeArguments(model, data.calib, flops=budget.flops, size=budget.size, latency=budget.latency)
    arguments = data.into(cut.into(change.into(method.into(target.into(arguments, "rk3588" if how else "cpu")))))
    if how:
        with progress_bar() as progress:
            built = deploy(replace(arguments, progress=progress), model, output, replace(how, progress=progress), say)
        page = hssvd_onnx.to_html(built.report, model.name)
        _write_reports(report, hssvd_onnx.to_json(built.report, export=built.export), page)
        summary.optimized(built.report, built.onnx_path, judged=False)
        summary.exported(built.export, output)
        return
    with progress_bar() as progress:
        result = run(replace(arguments, progress=progress, checkpoint=output))
    save_model(result.model, output)
    _write_reports(report, hssvd_onnx.to_json(result.report), hssvd_onnx.to_html(result.report, model.name))
    summary.optimized(result.report, output)


@app.command()
@with_groups
def sweep(
    model: arg.Model,
    data: arg.DataFlags,
    target: arg.TargetFlags,
    cut: arg.CutFlags,
    method: arg.MethodFlags,
    change: arg.ChangeFlags,
    budget: Annotated[str, typer.Option(help="What the shares are of.", metavar="flops|size|latency")] = "flops",
    shares: Annotated[str | None, typer.Option(help="By default 0.9 down to 0.2.", metavar="F,F,...")] = None,
    folder: Annotated[Path | None, typer.Option("-o", "--output", help="A folder for the models.")] = None,
    json: arg.Json = False,
    report: arg.Reports = None,
) -> None:
    """Show drift against MACs, size and time for a range of budgets."""
    from hssvd_onnx.api.sweep import SHARES, SweepArguments, run
    from hssvd_onnx.cli import summary

    _check_files([model], [data.calib, data.tokenizer, change.labels], [], report, has_page=True)
    wanted = numbers("--shares", shares, float) if shares else SHARES
    arguments = SweepArguments(model, data.calib, budget=budget, shares=wanted, folder=folder)
    arguments = data.into(cut.into(change.into(method.into(target.into(arguments)))))
    with progress_bar() as progress:
        result = run(replace(arguments, progress=progress))
    _write_reports(report, hssvd_onnx.to_json(result), hssvd_onnx.to_html(result, model.name))
    print(hssvd_onnx.to_json(result), end="") if json else summary.swept(result)


@app.command()
@with_groups
def finetune(
    model: Annotated[Path, typer.Argument(help="The optimized ONNX model.", show_default=False)],
    teacher: Annotated[Path, typer.Option(help="The original model.", show_default=False)],
    output: arg.Output,
    data: arg.DataFlags,
    change: arg.ChangeFlags,
    time: Annotated[str, typer.Option(help="The longest that it may take.", metavar="90s|10m|2h")] = "10m",
    report: arg.Reports = None,
) -> None:
    """Train an optimized model to give its original's outputs. Its size and speed stay as they are."""
    from hssvd_onnx.api.finetune import FinetuneArguments, run
    from hssvd_onnx.cli import summary
    from hssvd_onnx.graph.io import save_model

    if output.suffix.lower() == ".rknn":
        raise UsageError("finetune writes an ONNX model: give that to `hssvd-onnx export` afterwards")
    _check_files([model, teacher], [data.calib, data.tokenizer, change.labels], [output], report)
    arguments = data.into(change.into(FinetuneArguments(model, teacher, data.calib, time=time, checkpoint=output)))
    with progress_bar() as progress:
        result = run(replace(arguments, progress=progress))
    save_model(result.model, output)
    _write_reports(report, hssvd_onnx.to_json(result.report))
    summary.finetuned(result.report, output)


@app.command()
@with_groups
def inspect(
    model: arg.Model, target: arg.TargetFlags, input_shape: arg.InputShapes = None, json: arg.Json = False
) -> None:
    """List a model's layers, their cost, and why any can't be factorized."""
    from hssvd_onnx.cli import summary

    chosen = plugins.target(target.target or "cpu")
    result = hssvd_onnx.inspect(model, target=chosen, dtype=target.dtype, input_shapes=shapes(input_shape))
    print(hssvd_onnx.to_json(result), end="") if json else summary.inspected(result)


@app.command()
@with_groups
def verify(original: arg.Model, optimized: arg.Model, data: arg.DataFlags, json: arg.Json = False) -> None:
    """Measure how far an optimized model's outputs are from the original's."""
    from hssvd_onnx.api.verify import VerifyArguments, run
    from hssvd_onnx.cli import summary

    result = run(data.into(VerifyArguments(original, optimized, data.calib)))
    print(hssvd_onnx.to_json(result), end="") if json else summary.verified(result)
    if not result.passed:
        raise BudgetError(
            "the drift is over its limit"
            if data.calib
            else "the models differ by more than rounding: give --calib to judge by how much"
        )


@app.command()
@with_groups
def export(
    model: arg.Model,
    output: arg.Output,
    data: arg.DataFlags,
    target: arg.TargetFlags,
    cut: arg.CutFlags,
    rknn: arg.RknnFlags,
    device: Annotated[
        str | None,
        typer.Option(help="Also time each layer on this attached board.", metavar="ID", rich_help_panel="RKNN"),
    ] = None,
    report: arg.Reports = None,
) -> None:
    """Build an RKNN model, and check it on the simulator."""
    from hssvd_onnx.api.export import ExportArguments, run
    from hssvd_onnx.cli import summary

    arguments = data.into(cut.into(rknn.into(ExportArguments(model, output, data.calib, device=device), target)))
    samples, simulated = rknn.simulate or (None, None)
    _check_files([model], [data.calib, data.tokenizer, samples], [output, *filter(None, [simulated])], report)
    with progress_bar() as progress:
        result = run(replace(arguments, progress=progress), say)
    _write_reports(report, hssvd_onnx.to_json(result))
    summary.exported(result, output)


def _check_files(
    models: Sequence[Path],
    others: Sequence[Path | None],
    written: Sequence[Path],
    reports: Sequence[Path] | None,
    has_page: bool = False,
) -> None:
    """`models` and `others` are read, so nothing may be written over them."""
    from hssvd_onnx.graph.io import model_files

    formats = (".json", ".html") if has_page else (".json",)
    if wrong := [path for path in reports or () if path.suffix.lower() not in formats]:
        raise UsageError(f"--report writes {' or '.join(formats)} files, not {wrong[0].name}")
    check_outputs([*written, *(reports or ())], [*(file for model in models for file in model_files(model)), *others])


def _write_reports(paths: Sequence[Path] | None, json: str, page: str = "") -> None:
    for path in paths or ():
        with atomic(path) as scratch:
            scratch.write_text(page if path.suffix.lower() == ".html" else json, "utf-8", "backslashreplace")
