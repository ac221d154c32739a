"""A report's numbers as rows of text, for the terminal and the page alike."""

from collections import Counter
from collections.abc import Iterable, Sequence

from hssvd_onnx.drift.results import OutputDrift, worst
from hssvd_onnx.reporting.schema import Report, Sweep
from hssvd_onnx.training.report import TrainingReport

Table = list[Sequence[str]]
"""The headers, and then the rows."""


def si(value: float, unit: str = "") -> str:
    steps = ((1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "µ"))
    scale, prefix = next((step for step in steps if value >= 0.9995 * step[0]), (1, ""))
    return f"{value / scale:.3g} {prefix}{unit}".strip()


def kept(before: float, after: float) -> str:
    return f"{after / before:.0%}" if before else ""


def _time(report: Report) -> str:
    return "time, measured on one thread" if report.time_is == "measured" else f"time, estimated on {report.target}"


def totals(report: Report) -> Table:
    before, after = report.before, report.after
    rows = [
        ("file", before.bytes, after.bytes, "B"),
        (_time(report), before.time_us / 1e6, after.time_us / 1e6, "s"),
        *([("predicted cycles", before.cycles, after.cycles or 0, "")] if before.cycles else []),
        ("MACs", before.macs, after.macs, ""),
        ("parameters", before.parameters, after.parameters, ""),
    ]
    scores = [("your metric", f"{report.score_before:.4g}", f"{report.score_after:.4g}", "")] if _scored(report) else []
    return [
        ("", "before", "after", "kept"),
        *((name, si(old, unit), si(new, unit), kept(old, new)) for name, old, new, unit in rows),
        *scores,
    ]


def _scored(report: Report) -> bool:
    return report.score_after is not None


def axes(report: Report) -> Table:
    rows = (
        (
            x.axis,
            f"{x.time_share:.0%}",
            f"{x.drift_share:.0%}",
            "; ".join(text if count == 1 else f"{text} ({count} times)" for text, count in x.changes.items()),
        )
        for x in report.axes
    )
    return [("axis", "of the estimated saving", "of the drift", "what was done"), *rows]


def drifts(outputs: Sequence[OutputDrift], samples: int, source: str = "") -> Table:
    held_out = f"on {samples} held-out samples" if samples else ""
    return [
        ("output", "kind", f"{source}drift", "at most", "limit", held_out),
        *((x.name, x.kind, f"{x.drift:.3g}", f"{x.upper:.3g}", f"{x.limit:.3g}", _agreement(x)) for x in outputs),
    ]


def _agreement(drift: OutputDrift) -> str:
    if drift.agreement is None:
        return ""
    if drift.kind == "image":
        return f"{drift.agreement:.1f} {drift.agreement_name}"
    if drift.kind == "values":
        return f"{drift.agreement:.4f} {drift.agreement_name}"
    return f"{drift.agreement:.1%} {drift.agreement_name}"


def points(sweep: Sweep) -> Table:
    """Of the budgets that were met. Drift is that of the output nearest to its limit."""
    table: Table = []
    for share, report in ((point.share, point.report) for point in sweep.points if point.report):
        before, after, drift = report.before, report.after, worst(report.outputs)
        row = {
            f"--{sweep.budget}": f"{share:g}",
            "MACs": kept(before.macs, after.macs),
            "parameters": kept(before.parameters, after.parameters),
            "file": si(after.bytes, "B"),
            f"time, {report.time_is}": kept(before.time_us, after.time_us),
            "drift": f"{drift.drift:.3g}",
            "at most": f"{drift.upper:.3g}",
            "limit": f"{drift.limit:.3g}",
            "on held-out samples": _agreement(drift),
        }
        if _scored(report):
            row[f"your metric, from {report.score_before:.4g}"] = f"{report.score_after:.4g}"
        table += [list(row.values())] if table else [list(row), list(row.values())]
    return table


def verdict(sweep: Sweep) -> str:
    if sweep.best is None:
        return "None of these budgets is within the limits."
    return f"The smallest within the limits is --{sweep.budget} {sweep.best:g}."


def trained(report: TrainingReport) -> str:
    spent = f"{report.steps} steps{', resumed,' * report.resumed} in {report.seconds:.0f} s on {report.device}"
    stopped = f" No gradient passed {', '.join(report.barriers)}." if report.barriers else ""
    if not report.improved:
        return (
            f"Training found nothing better on held-out samples after {spent}, so the weights are unchanged.{stopped}"
        )
    return (
        f"Training took the held-out loss from {report.loss_before:.3g} to {report.loss_after:.3g}: {spent}.{stopped}"
    )


def precisions(report: Report) -> list[str]:
    """A line for the layers in int8, and one for each reason why others aren't. There are none for a float model."""
    if not (count := sum(layer.precision == "i8" for layer in report.layers)):
        return []
    return [f"In int8: {count} layers", *float_reasons(layer.float_reason for layer in report.layers)]


def float_reasons(reasons: Iterable[str]) -> list[str]:
    return [f"In float: {count}, because {reason}" for reason, count in Counter(filter(None, reasons)).most_common()]
