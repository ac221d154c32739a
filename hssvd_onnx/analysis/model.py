"""A graph as passes see it, with its layers found and the shape of every tensor known."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from hssvd_onnx.analysis.discontinuities import deciding_shapes
from hssvd_onnx.analysis.focus import focus_slices
from hssvd_onnx.analysis.layers import Layer, Refusal, find_layers
from hssvd_onnx.analysis.op_shapes import conversion, op_shapes
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.analysis.tables_and_cells import find_tables_and_cells
from hssvd_onnx.arrays import Feed
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.trace import Trace, trace
from hssvd_onnx.targets.base import INT8_NOISE, Capabilities, Op, Target, capabilities


@dataclass(frozen=True)
class Selection:
    """The layers that the user lets us change."""

    skip: Sequence[str] = ()
    only: Sequence[str] = ()
    unchecked: frozenset[str] = frozenset()
    """The nodes that also serve a branch which the samples don't reach."""

    def allows(self, graph: Graph, name: str) -> bool:
        return not self.why_not(graph, name)

    def why_not(self, graph: Graph, name: str) -> str:
        """What a rewrite has made of a layer is chosen or left alone with it."""
        names = graph.lineage(name)
        wanted = not self.only or any(_matches(names, pattern) for pattern in self.only)
        if not wanted or any(_matches(names, pattern) for pattern in self.skip):
            return "--skip or --only excludes it"
        if self.unchecked.intersection(names):
            return "it also serves a branch that too few samples reach: add such samples, or use --fix"
        return ""


def _matches(names: Sequence[str], pattern: str) -> bool:
    """A layer's own name always matches, brackets and all."""
    return any(name == pattern or fnmatchcase(name, pattern) for name in names)


@dataclass(frozen=True)
class ModelAnalysis:
    graph: Graph
    trace: Trace
    ops: Mapping[Node, Op]
    layers: Sequence[Layer]
    """Those that may be changed, in graph order."""
    frozen: Sequence[Layer]
    refusals: Sequence[Refusal]
    selection: Selection
    target: Target
    in_int8: frozenset[str] | None
    """The nodes that will compute in int8, once that has been chosen. So will all that is made from them."""

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.target)

    def layer(self, name: str) -> Layer:
        return next(layer for layer in self.layers if layer.name == name)

    def op(self, site: Site) -> Op:
        return self.ops[site.nodes[0]]

    @property
    def conversions(self) -> list[Op]:
        """One for each tensor that an NPU computes in one precision and reads in the other."""
        if self.in_int8 is None or self.capabilities.is_this_machine:
            return []
        return [
            conversion(self.trace.shapes[name])
            for node, op in self.ops.items()
            for name in node.outputs
            if any(self.ops.get(reader, op).precision != op.precision for reader in self.graph.readers(name))
        ]

    def rounding(self, site: Site) -> float:
        """The relative noise power that one more stored activation would add to a site."""
        precision = self.op(site).precision
        return self.target.rounding if precision is None else INT8_NOISE if precision == "i8" else 0

    def with_int8(self, names: Iterable[str]) -> "ModelAnalysis":
        """The same model, with these nodes priced in int8 and all others in floating point."""
        in_int8 = frozenset(names)
        return replace(self, ops=_with_precisions(self.graph, self.ops, in_int8), in_int8=in_int8)

    def allows(self, name: str) -> bool:
        """Whether `--skip` and `--only` let this layer or node be changed."""
        return self.selection.allows(self.graph, name)

    def check_globs(self) -> None:
        names = [x.name for group in (self.layers, self.frozen, self.refusals, self.ops) for x in group]
        for pattern in (*self.selection.skip, *self.selection.only):
            if not _matches(names, pattern):
                raise UsageError(f"no layer's name matches {pattern!r}: `hssvd-onnx inspect` lists them")

    @property
    def others(self) -> list[Site]:
        """The tables and cells."""
        sites = list(find_tables_and_cells(self.graph, list(self.ops)))
        pinned = deciding_shapes(self.graph, self.trace, [site.nodes[0] for site in (*self.layers, *sites)])
        return [site for site in sites if site.nodes[0] not in pinned]

    def with_copied_graph(self) -> "ModelAnalysis":
        """One whose graph may be edited."""
        return replace(self, graph=self.graph.copy())

    def of(self, graph: Graph) -> "ModelAnalysis":
        """The same view of an edited graph."""
        return analyze(graph, self.trace.feed, self.target, self.selection, self.in_int8)


def analyze(
    graph: Graph, feed: Feed, target: Target, selection: Selection = Selection(), in_int8: frozenset[str] | None = None
) -> ModelAnalysis:
    graph.prune()
    shapes, (found, refusals) = trace(graph, feed), find_layers(graph)
    ops = _with_precisions(graph, op_shapes(graph, shapes, found), in_int8)
    if not capabilities(target).is_this_machine:  # an NPU's compiler makes one layer of these and their Concat
        ops = {**ops, **{node: replace(ops[node], fused=True) for node in focus_slices(graph, shapes) if node in ops}}
    layers = [layer for layer in found if layer.nodes[0] in ops]
    refusals += [Refusal(x.name, x.op, "it doesn't depend on the inputs") for x in found if x.nodes[0] not in ops]
    pinned = deciding_shapes(graph, shapes, [layer.nodes[0] for layer in layers])
    refusals += [Refusal(x.name, x.op, "later shapes depend on its values") for x in layers if x.nodes[0] in pinned]
    layers = [layer for layer in layers if layer.nodes[0] not in pinned]
    allowed = [layer for layer in layers if selection.allows(graph, layer.name)]
    frozen = [layer for layer in layers if not selection.allows(graph, layer.name)]
    return ModelAnalysis(graph, shapes, ops, allowed, frozen, refusals, selection, target, in_int8)


def _with_precisions(graph: Graph, ops: Mapping[Node, Op], in_int8: frozenset[str] | None) -> Mapping[Node, Op]:
    if in_int8 is None:
        return ops
    return {
        node: replace(op, precision="fp" if in_int8.isdisjoint(graph.lineage(node.name)) else "i8")
        for node, op in ops.items()
    }
