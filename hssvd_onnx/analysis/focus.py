"""YOLO's Focus layer: four strided slices of a map, joined as channels."""

from collections.abc import Iterator

from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.trace import Trace


def focus_slices(graph: Graph, trace: Trace) -> Iterator[Node]:
    """The Slice nodes of all such layers."""
    for concat in (node for node in graph.producers.values() if node.op == "Concat" and len(node.inputs) == 4):
        slices, sources = [], set()
        for name in concat.inputs:
            while (node := graph.producers.get(name)) and node.op == "Slice":
                slices.append(node)
                name = node.inputs[0]
            sources.add(name)
        shape = trace.shapes.get(sources.pop(), ())
        if sources or len(shape) != 4:
            continue
        if trace.shapes.get(concat.output) == (shape[0], 4 * shape[1], shape[2] // 2, shape[3] // 2):
            yield from slices
