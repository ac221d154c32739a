"""Parts of a graph where the least change in a value can be a large one further on."""

from collections.abc import Iterable, Sequence

from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import (
    SHAPE_ONLY,
)
from hssvd_onnx.graph.trace import Trace

_SIZING = {
    **dict.fromkeys(("Range", "NonZero", "NonMaxSuppression", "Unique", "ConstantOfShape"), 0),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "TopK", "Compress"), 1),
}
"""For each operator, the first of the inputs whose values decide its output's shape."""


def before_rounding(graph: Graph) -> set[str]:
    """The tensors whose values reach a `Ceil`, `Floor` or `Round`."""
    steps = [node.output for node in graph.nodes if node.op in ("Ceil", "Floor", "Round")]
    return {name for node in _by_value(graph, steps) for name in node.reads}


def deciding_shapes(graph: Graph, trace: Trace, later: Sequence[Node]) -> set[Node]:
    """The nodes whose values decide the shapes that any of `later` reads, as a speech model's durations do."""
    sizing = (node for node in graph.upstream(node.output for node in later) if node.op in _SIZING)
    return set(_by_value(graph, [x for node in sizing for x in node.inputs[_SIZING[node.op] :] if x in trace.live]))


def choosing_rows(graph: Graph, trace: Trace, later: Sequence[Node]) -> list[str]:
    """The indices that a TopK picks from the data before any of `later`, as where tokens are merged or routed."""
    nodes = graph.upstream(node.output for node in later)
    return [x for node in nodes if node.op == "TopK" for x in node.outputs[1:] if x in trace.live and x in trace.shapes]


def _by_value(graph: Graph, names: Iterable[str]) -> list[Node]:
    return graph.upstream(names, {node.output for node in graph.producers.values() if node.op in SHAPE_ONLY})
