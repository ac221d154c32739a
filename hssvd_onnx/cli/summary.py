"""Results as tables on stdout."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from hssvd_onnx.api.inspect import Inspection
from hssvd_onnx.api.verify import Verification
from hssvd_onnx.cli.terminal import printable
from hssvd_onnx.drift.results import OutputDrift, excess, over_limit
from hssvd_onnx.reporting import tables
from hssvd_onnx.reporting.schema import FinetuneReport, Report, Sweep
from hssvd_onnx.reporting.tables import si
from hssvd_onnx.rknn.report import ExportReport

_MOST_OUTPUTS = 6


def optimized(report: Report, path: Path, judged: bool = True) -> None:
    """Unless `judged`, the drift and the precisions are left to the export's summary."""
    _table(*tables.totals(report))
    _drifts(report.outputs if judged else [], report.held_out)
    if any(axis.changes for axis in report.axes):
        _table(*tables.axes(report))
    if report.training:
        _line(tables.trained(report.training))
    forms = Counter(layer.form for layer in report.layers)
    _line("Layers: " + (", ".join(f"{count} {form}" for form, count in forms.most_common()) or "none with weights"))
    for line in tables.precisions(report) if judged else ():
        _line(line)
    if report.exact:
        _line(
            "Exact: " + ", ".join(f"{name.replace('_', ' ')} ({len(layers)})" for name, layers in report.exact.items())
        )
    if report.float16_bytes_saved:
        advice = "" if report.dtype == "i8" else " onnxruntime's quantizer needs --weights keep."
        _line(f"float16 saved {si(report.float16_bytes_saved, 'B')}.{advice}")
    _line(f"Wrote {path}")
    _notes(report.notes)


def inspected(result: Inspection) -> None:
    rows = (
        (
            x.name,
            x.op,
            f"{x.inputs}→{x.outputs} {'×'.join(map(str, x.kernel))}".strip(),
            si(x.macs),
            si(x.parameters or 0),
            si((x.estimated_us or 0) / 1e6, "s"),
            x.reason,
        )
        if x.macs is not None
        else (x.name, x.op, "", "", "", "", x.reason)
        for x in result.layers
    )
    _table(("layer", "op", "shape", "MACs", "weights", "est. time", "left alone because"), *rows)
    for description, count in Counter(result.attention.values()).items():
        _line(f"{count} attention blocks: {description}")
    totals, shapes = (
        result.totals,
        ", ".join(f"{name}={','.join(map(str, shape))}" for name, shape in result.input_shapes.items()),
    )
    _line(
        f"{si(totals.macs)} MACs, {si(totals.parameters)} parameters, "
        f"an estimated {si(totals.time_us / 1e6, 's')} on {result.target}, at {shapes}"
    )


def verified(result: Verification) -> None:
    _drifts(result.outputs, result.held_out)
    if result.relative_change is not None:
        _line(f"On made-up inputs the outputs differ by {result.relative_change:.3%} of their size.")
    _line("Passed" if result.passed else "Failed")


def exported(report: ExportReport, path: Path) -> None:
    if report.estimated_us and report.estimated_us_on_three_cores:
        one, three = (si(x / 1e6, "s") for x in (report.estimated_us, report.estimated_us_on_three_cores))
        _line(f"An estimated {one} on one NPU core, and {three} on three")
    _line(f"{report.target}, {report.dtype}: {si(report.bytes, 'B')}, {si(report.compiler_cycles)} compiler cycles")
    _drifts(report.outputs, report.held_out, "simulated ")
    dtypes = Counter(layer.dtype.lower() for layer in report.layers if layer.npu_cycles)
    _line("NPU layers: " + (", ".join(f"{count} in {dtype}" for dtype, count in dtypes.most_common()) or "none"))
    for line in tables.float_reasons(report.float_reasons.values()):
        _line(line)
    on_cpu = Counter(layer.partition(":")[0] for layer in report.cpu_layers)
    _line("On the CPU: " + (", ".join(f"{count} {op}" for op, count in on_cpu.most_common()) or "nothing"))
    for line in (report.device_times or "").splitlines():
        _line(line)
    _line(f"Wrote {path}. The board needs librknnrt.so {report.toolkit_version} or later.")
    _notes(report.notes)


def finetuned(report: FinetuneReport, path: Path) -> None:
    _drifts(report.before, report.held_out, "before: ")
    _drifts(report.outputs, report.held_out, "after: ")
    _line(tables.trained(report.training))
    _line(f"Wrote {path}")
    if excess(report.outputs) > 1:
        _notes([over_limit(report.outputs)])


def swept(sweep: Sweep) -> None:
    if table := tables.points(sweep):
        _table(*table)
    reasons = (point.reason for point in sweep.points if point.reason)
    _notes(dict.fromkeys([*reasons, *(note for x in sweep.points if x.report for note in x.report.notes)]))
    _notes(sweep.notes)
    _line(tables.verdict(sweep))
    for point in (point for point in sweep.points if point.file):
        _line(f"Wrote {point.file}")


def _drifts(drifts: Sequence[OutputDrift], samples: int, source: str = "") -> None:
    worst = sorted(drifts, key=lambda drift: -drift.upper / drift.limit)[:_MOST_OUTPUTS]
    if worst:
        _table(*tables.drifts([drift for drift in drifts if drift in worst], samples, source))
    if len(drifts) > len(worst):
        _line(f"and {len(drifts) - len(worst)} outputs that are further from their limits")


def _notes(notes: Iterable[str]) -> None:
    for note in notes:
        _line(f"Note: {note}.")


def _table(headers: Sequence[str], *rows: Sequence[str]) -> None:
    table, console = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False), Console()
    for header in headers:
        table.add_column(header, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    if not console.is_terminal:
        console.width = 1000  # a row stays on one line, for grep
    console.print(table, "")


def _line(text: str) -> None:
    print(printable(text))
