"""Turning what the pipeline did, and left undone, into the entries of a report."""

from collections import defaultdict
from collections.abc import Sequence

from hssvd_onnx.analysis.attention import find_attention
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.op_shapes import count_parameters
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.analysis.tables_and_cells import Cell, Table
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.allocator import Choice, Plan
from hssvd_onnx.compression.search import Outcome
from hssvd_onnx.drift.results import OutputDrift
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.candidates import Candidates, WidthCandidates
from hssvd_onnx.passes.factorization.low_rank import Whole, why_not
from hssvd_onnx.passes.pruning.heads import query_key, value_output
from hssvd_onnx.reporting.schema import LayerReport, Totals, TradeOff
from hssvd_onnx.targets.rk3588 import Rk3588


def totals(analysis: ModelAnalysis, size: int, measured_us: float | None) -> Totals:
    ops, target = analysis.ops.values(), analysis.target
    cycles = int(sum(target.cycles(op) * op.repeats for op in ops)) if isinstance(target, Rk3588) else None
    time = budgets.total(budgets.timer(target), ops) if measured_us is None else measured_us
    return Totals(
        int(budgets.total(budgets.macs, ops)), count_parameters(analysis.graph, target), size, round(time, 1), cycles
    )


def trade_off(
    original: ModelAnalysis, final: ModelAnalysis, outcome: Outcome, drifts: Sequence[OutputDrift]
) -> TradeOff | None:
    plan, allocator = outcome.plan, outcome.allocator
    if not (drifts and plan.drift > 0 and outcome.budget):
        return None
    whole, now = (budgets.spent(outcome.budget, analysis, outcome.target) for analysis in (original, final))
    scale = max(drift.drift / drift.limit for drift in drifts) / plan.drift
    points = {now / whole: plan.drift * scale}
    for other in allocator.frontier(plan):
        points.setdefault((now + plan.saved - other.saved) / whole, other.drift * scale)
    shares = sorted(points)
    return TradeOff(outcome.budget, list(map(float, shares)), [points[share] for share in shares], now / whole)


def all_sites(analysis: ModelAnalysis) -> list[Site]:
    """Every layer, table and cell, in graph order."""
    place = {node: index for index, node in enumerate(analysis.ops)}
    sites = [*analysis.layers, *analysis.frozen, *analysis.others]
    return sorted(sites, key=lambda site: place[site.nodes[0]])


def obstacle(analysis: ModelAnalysis, site: Site) -> str:
    """Why no budget would factorize a site."""
    return why_not(site) if analysis.allows(site.name) else "--skip or --only excludes it"


def describe_layers(
    analysis: ModelAnalysis, result: ModelAnalysis, plan: Plan | None, curves: Sequence[Candidates] | None
) -> list[LayerReport]:
    chosen: dict[str, Choice] = {}
    narrowed: dict[str, dict[str, int]] = {}
    shares: dict[str, float] = defaultdict(float)
    for curve, option in plan.choices if plan else ():
        for name in curve.names:
            shares[name] += float(curve.drift[option]) / len(curve.names) / ((plan and plan.drift) or 1)
        if isinstance(curve, WidthCandidates):
            for side, units in (("inputs", curve.readers), ("outputs", curve.writers)):
                for name, unit in units.items():
                    narrowed.setdefault(name, {})[side] = int(curve.ranks[option, 0]) * unit
        elif not isinstance(curve, Whole):
            chosen |= dict.fromkeys(curve.names, (curve, option))
    offered = {name for curve in curves or () if not isinstance(curve, Whole) for name in curve.names}
    reports: list[LayerReport] = []
    uncounted = dict(result.ops)
    for site in all_sites(analysis):
        form, ranks, widths = "narrowed", [], narrowed.get(site.name, {})
        if site.name in chosen:
            curve, option = chosen[site.name]
            form, ranks = curve.form, curve.ranks[option].tolist()
        macs = int(analysis.op(site).macs)
        if ranks or widths:
            nodes = _nodes(result.graph, site)
            after = int(sum(uncounted.pop(node).macs for node in nodes if node in uncounted))  # a shared factor once
            names = [node.name for node in nodes]
            reports.append(
                LayerReport(site.name, site.op, form, ranks, widths, names, "", macs, after, shares[site.name])
            )
        else:
            reason = _reason(analysis, site, curves is not None, site.name in offered)
            reports.append(LayerReport(site.name, site.op, "whole", [], {}, [], reason, macs, macs))
    return [*reports, *(LayerReport(x.name, x.op, "whole", [], {}, [], x.reason) for x in analysis.refusals)]


def _nodes(graph: Graph, site: Site) -> list[Node]:
    """The nodes that now compute what a site did."""
    outputs = filter(None, site.nodes[-1].outputs if isinstance(site, Cell) else [site.output])
    return graph.upstream(outputs, {site.input, *site.nodes[0].inputs})


def _reason(analysis: ModelAnalysis, site: Site, lossy: bool, offered: bool) -> str:
    if reason := obstacle(analysis, site):
        return reason
    if not lossy:
        return "no lossy rewrite was needed or allowed"
    if offered:
        return "its forms are slower, or save less for their drift than those of other layers"
    return "tables shrink only under --size" if isinstance(site, Table) else "this method has no smaller form for it"


def describe_attention(analysis: ModelAnalysis) -> dict[str, str]:
    """For each attention block, by the name of its Softmax, what can be done to its heads."""
    blocks = {}
    for attention in find_attention(analysis.graph, analysis.trace, [*analysis.layers, *analysis.frozen]):
        pairs = {"query-key": query_key(analysis.graph, attention), "value": value_output(analysis.graph, attention)}
        parts = (
            f"{side} size stays: {pair}" if isinstance(pair, str) else f"{side} size can shrink"
            for side, pair in pairs.items()
        )
        blocks[attention.softmax.name] = "; ".join(parts)
    return blocks
