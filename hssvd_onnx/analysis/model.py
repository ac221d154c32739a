"""A graph as passes see it, with its layers found and the shape of every tensor known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from hssvd_onnx.analysis.discontinuities import deciding_shapes
from hssvd_onnx.analysis.layers import Layer, Refusal, find_layers
from hssvd_onnx.analysis.op_shapes import op_shapes
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.analysis.tables_and_cells import find_tables_and_cells
from hssvd_onnx.arrays import Feed
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.trace import Trace, trace
from hssvd_onnx.targets.base import Capabilities, Op, Target, capabilities


@dataclass(frozen=True)
class Selection:
    """The layers that the user lets us change."""

    skip: Sequence[str] = ()
    only: Sequence[str] = ()

    def allows(self, graph: Graph, name: str) -> bool:
        """What a rewrite has made of a layer is chosen or left alone with it."""
        names = graph.lineage(name)
        wanted = not self.only or any(_matches(names, pattern) for pattern in self.only)
        return wanted and not any(_matches(names, pattern) for pattern in self.skip)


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

    @property
    def capabilities(self) -> Capabilities:
        return capabilities(self.target)

    def op(self, site: Site) -> Op:
        return self.ops[site.nodes[0]]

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

    def of(self, graph: Graph) -> "ModelAnalysis":
        """The same view of an edited graph."""
        return analyze(graph, self.trace.feed, self.target, self.selection)


def analyze(graph: Graph, feed: Feed, target: Target, selection: Selection = Selection()) -> ModelAnalysis:
    graph.prune()
    shapes, (found, refusals) = trace(graph, feed), find_layers(graph)
    ops = op_shapes(graph, shapes, found)
    layers = [layer for layer in found if layer.nodes[0] in ops]
    refusals += [Refusal(x.name, x.op, "it doesn't depend on the inputs") for x in found if x.nodes[0] not in ops]
    pinned = deciding_shapes(graph, shapes, [layer.nodes[0] for layer in layers])
    refusals += [Refusal(x.name, x.op, "later shapes depend on its values") for x in layers if x.nodes[0] in pinned]
    layers = [layer for layer in layers if layer.nodes[0] not in pinned]
    allowed = [layer for layer in layers if selection.allows(graph, layer.name)]
    frozen = [layer for layer in layers if not selection.allows(graph, layer.name)]
    return ModelAnalysis(graph, shapes, ops, allowed, frozen, refusals, selection, target)
