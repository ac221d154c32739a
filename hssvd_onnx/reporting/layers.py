"""What became of each layer and attention block, and why."""

from collections import defaultdict
from dataclasses import replace

from hssvd_onnx.analysis.attention import find_attention
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.analysis.tables_and_cells import Cell, Table
from hssvd_onnx.compression.allocator import Choice
from hssvd_onnx.compression.proposals import Proposed
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.candidates import WidthCandidates
from hssvd_onnx.passes.factorization.low_rank import why_not
from hssvd_onnx.passes.pruning.heads import query_key, value_output
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.reporting.schema import LayerReport


def all_sites(analysis: ModelAnalysis) -> list[Site]:
    """Every layer, table and cell, in graph order."""
    place = {node: index for index, node in enumerate(analysis.ops)}
    sites = [*analysis.layers, *analysis.frozen, *analysis.others]
    return sorted(sites, key=lambda site: place[site.nodes[0]])


def obstacle(analysis: ModelAnalysis, site: Site) -> str:
    """Why no budget would factorize a site."""
    return analysis.selection.why_not(analysis.graph, site.name) or why_not(site)


def describe_layers(model: WorkingModel) -> list[LayerReport]:
    result, proposed = model.analysis, model.compression.proposed if model.compression else None
    analysis = proposed.model if proposed else result
    plan = model.compression.outcome.plan if model.compression else None
    chosen: dict[str, Choice] = {}
    narrowed: dict[str, dict[str, int]] = {}
    shares: dict[str, float] = defaultdict(float)
    for curve, option in plan.choices if plan else ():
        for name in curve.names:
            shares[name] += float(curve.drift[option]) / len(curve.names) / ((plan and plan.drift) or 1)
        if isinstance(curve, WidthCandidates):
            for side, units in (("inputs", curve.readers), ("outputs", curve.writers)):
                for name, unit in units.items():
                    widths = narrowed.setdefault(name, {})
                    whole = getattr(curve.layers[curve.names.index(name)], side)
                    widths[side] = widths.get(side, whole) - int(curve.ranks[-1, 0] - curve.ranks[option, 0]) * unit
        elif not isinstance(curve, Whole):
            chosen |= dict.fromkeys(curve.names, (curve, option))
    offered = {
        name
        for curve in (proposed.candidates if proposed else ())
        if not isinstance(curve, Whole)
        for name in curve.names
    }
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
            reason = _reason(analysis, site, proposed, site.name in offered)
            reports.append(LayerReport(site.name, site.op, "whole", [], {}, [], reason, macs, macs))
    reports += [LayerReport(x.name, x.op, "whole", [], {}, [], x.reason) for x in analysis.refusals]
    reports = [_with_precision(model, analysis, report) for report in reports]
    return _from_before(model.unrestructured, analysis, reports) if model.unrestructured else reports


def _from_before(before: ModelAnalysis, after: ModelAnalysis, reports: list[LayerReport]) -> list[LayerReport]:
    """Count each layer's MACs from before the model was restructured, and list the layers that are gone since.

    A node with no name goes by its output's, which a rewrite may change. It is then known by its result.
    """
    now, sites, earlier = {report.name: report for report in reports}, all_sites(before), []
    names = {site.name for site in sites}
    renamed = {_result(site): site.name for site in all_sites(after) if site.name not in names}
    for site in sites:
        gone = LayerReport(site.name, site.op, "dropped", [], {}, [], "", macs_after=0)
        report = now.pop(site.name if site.name in now else renamed.get(_result(site), ""), gone)
        earlier.append(replace(report, name=site.name, macs_before=int(before.op(site).macs)))
    return [*earlier, *now.values()]


def _result(site: Site) -> str:
    """The tensor that it writes, after any sum and activation."""
    return site.epilogue.nodes[-1].output if isinstance(site, Layer) and site.epilogue.nodes else site.output


def _with_precision(model: WorkingModel, analysis: ModelAnalysis, layer: LayerReport) -> LayerReport:
    if not (model.quantized or model.float_reasons):
        return layer
    in_int8 = {kernel.name for kernel in model.quantized.kernels if kernel.site} if model.quantized else set()
    if not in_int8.isdisjoint([layer.name, *layer.nodes]):
        return replace(layer, precision="i8")
    reasons = (model.float_reasons.get(name) for name in analysis.graph.lineage(layer.name))
    return replace(layer, float_reason=next(filter(None, reasons), f"this {layer.op} has no int8 form"))


def _nodes(graph: Graph, site: Site) -> list[Node]:
    """The nodes that now compute what a site did."""
    outputs = filter(None, site.nodes[-1].outputs if isinstance(site, Cell) else [site.output])
    return graph.upstream(outputs, {site.input, *site.nodes[0].inputs})


def _reason(analysis: ModelAnalysis, site: Site, proposed: Proposed | None, offered: bool) -> str:
    if reason := obstacle(analysis, site):
        return reason
    if not proposed:
        return "no lossy rewrite was needed or allowed"
    if offered:
        return "its forms are slower, or save less for their drift than those of other layers"
    if isinstance(site, Table) and proposed.model.saves != "size":
        return "tables shrink only under --size"
    return proposed.skipped.get(site.name, "this method has no smaller form for it")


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
