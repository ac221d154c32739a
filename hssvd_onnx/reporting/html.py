"""A report as one HTML file, with no script and nothing to fetch. Names come from models, so all text is escaped."""

from collections import defaultdict
from collections.abc import Iterator
from html import escape

from hssvd_onnx.reporting import tables
from hssvd_onnx.reporting.chart import Spot, chart
from hssvd_onnx.reporting.schema import LayerReport, Report, Sweep

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif }
body { max-width: 62rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem }
div { overflow-x: auto } svg { max-width: 100% }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .25rem 1.2rem .25rem 0; text-align: left; border-bottom: 1px solid #76839040; white-space: nowrap }
td:first-child { white-space: normal; min-width: 6rem }
th { color: #768390; font-weight: 500 } summary { cursor: pointer } meter { width: 5rem }
"""


def to_html(result: Report | Sweep, title: str = "model") -> str:
    body = "\n".join(_sweep(result) if isinstance(result, Sweep) else _report(result))
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{escape(title)} · hssvd-onnx</title><style>{_STYLE}</style>
<body>{_tag("h1", title)}
{body}
</body></html>
"""


def _report(report: Report) -> Iterator[str]:
    yield _tag("p", f"Optimized for {report.target} by the method {report.method}.")
    yield _tag("h2", "Before and after") + _table(tables.totals(report))
    if report.outputs:
        yield _tag("h2", "Drift") + _table(tables.drifts(report.outputs, report.held_out))
    if report.axes:
        yield _tag("h2", "Axes") + _table(tables.axes(report))
    if report.training:
        yield _tag("p", tables.trained(report.training))
    yield from (_tag("p", f"Note: {note}.") for note in report.notes)
    if curve := report.trade_off:
        line = list(zip(curve.shares, curve.drifts, strict=True))
        yield _tag("h2", "Trade-off") + chart(curve.budget, line, [(curve.share, _excess(report))])
        yield _tag("p", "The dot is this model. The dashed line is a prediction, which hssvd-onnx sweep can measure.")
    yield from _layers(report)


def _sweep(sweep: Sweep) -> Iterator[str]:
    met = {point.share: point.report for point in sweep.points if point.report}
    spots: list[Spot] = [(share, _excess(report)) for share, report in met.items()]
    yield _tag("p", tables.verdict(sweep))
    if met:
        yield _tag("h2", "Trade-off") + chart(sweep.budget, spots, spots) + _table(tables.points(sweep))
    yield from (_tag("p", f"{point.reason}.") for point in sweep.points if point.reason)
    yield from (_tag("p", f"Note: {note}.") for note in sweep.notes)
    yield _tag("h2", "Each model") * bool(met)
    for share, report in met.items():
        yield f"<details>{_tag('summary', f'--{sweep.budget} {share:g}')}{''.join(_report(report))}</details>"


def _excess(report: Report) -> float:
    return max(drift.drift / drift.limit for drift in report.outputs)


def _layers(report: Report) -> Iterator[str]:
    if changed := [layer for layer in report.layers if layer.form != "whole"]:
        headers = "layer", "form", "ranks", "narrowed to", "MACs before", "after", "share of the predicted drift"
        most = max(layer.drift_share for layer in changed) or 1
        bars = [f'<meter max="{most:.4g}" value="{layer.drift_share:.4g}"></meter> ' for layer in changed]
        yield _tag("h2", f"Layers changed ({len(changed)})") + _table([headers, *map(_row, changed)], bars)
    reasons = defaultdict(list)
    for layer in (layer for layer in report.layers if layer.form == "whole"):
        reasons[layer.reason].append((layer.name, layer.op, tables.si(layer.macs_before) if layer.macs_before else ""))
    yield _tag("h2", f"Layers left whole ({sum(map(len, reasons.values()))})") * bool(reasons)
    for reason, rows in reasons.items():
        table = _table([("layer", "op", "MACs"), *rows])
        yield f"<details>{_tag('summary', f'{len(rows)} because {reason}')}{table}</details>"
    if report.not_restructured:
        table = _table([("layer", "because"), *report.not_restructured.items()])
        yield f"<details>{_tag('summary', 'Layers that the other axes passed over')}{table}</details>"
    if lines := tables.precisions(report):
        rows = [(layer.name, layer.precision, layer.float_reason) for layer in report.layers]
        table = _table([("layer", "precision", "in float because"), *rows])
        yield _tag("h2", "Precision") + f"<details>{_tag('summary', lines[0])}{table}</details>"
    yield _tag("h2", "Exact rewrites") * bool(report.exact)
    for name, layers in report.exact.items():
        yield f"<details>{_tag('summary', f'{name} ({len(layers)})')}{_tag('p', ', '.join(layers))}</details>"


def _row(layer: LayerReport) -> tuple[str, ...]:
    return (
        layer.name,
        layer.form,
        ", ".join(map(str, layer.ranks)),
        ", ".join(f"{width} {side}" for side, width in layer.narrowed.items()),
        tables.si(layer.macs_before or 0),
        tables.si(layer.macs_after or 0),
        f"{layer.drift_share:.1%}",
    )


def _table(table: tables.Table, bars: list[str] | None = None) -> str:
    """`bars` is markup for the start of each row's last cell."""
    headers, *rows = table
    lines = ["".join(_tag("th", header) for header in headers)]
    for (*cells, last), bar in zip(rows, bars or [""] * len(rows), strict=True):
        lines.append("".join(_tag("td", cell) for cell in cells) + f"<td>{bar}{escape(last)}</td>")
    return f"<div><table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table></div>"


def _tag(name: str, text: str) -> str:
    return f"<{name}>{escape(text)}</{name}>"
