"""Following single values through the nodes that only move them, by running those nodes on numbered values."""

import numpy as np

from hssvd_onnx.arrays import Array, Feed, Shape
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import MOVING, RESHAPING, SELECTING
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import Trace

MOST_VALUES = 2**20
"""In a tensor that is followed. float32 counts exactly to sixteen times that."""
_MOVERS = RESHAPING | SELECTING | {"Identity", "Cast", "Transpose", "Concat", "Pad", "GatherElements"}


def moved_inputs(trace: Trace, node: Node) -> tuple[str, ...]:
    """The float32 tensors whose values a node rearranges, padding them with zeros at most. Other nodes have none."""
    data = node.inputs if node.op == "Concat" else node.inputs[:1]
    if node.op not in _MOVERS or trace.live.intersection(node.inputs[len(data) :]):
        return ()
    if node.op == "Pad" and (node.attributes.get("value") or node.input(2)):
        return ()
    tensors = [*data, *(name for name in node.outputs if name in trace.shapes)]
    fit = all(trace.dtypes.get(x) == np.float32 and 0 < np.prod(trace.shapes[x]) <= MOST_VALUES for x in tensors)
    return data if fit else ()


def numbered(shape: Shape, first: int = 1) -> Array:
    """Zero is left to stand for padding."""
    return np.arange(first, first + np.prod(shape, dtype=int), dtype=np.float32).reshape(shape)


def move(graph: Graph, trace: Trace, node: Node, numbers: Feed) -> Feed:
    """What a node makes of these values of its moved inputs."""
    return Session.of_node(graph, node, numbers)(trace.feed | numbers)


def origins(graph: Graph, name: str) -> set[str]:
    """A tensor, and those that its values have been moved from."""
    names = [name]
    for name in names:
        if (node := graph.producers.get(name)) and node.op in MOVING:
            names += [x for x in (node.inputs if node.op == "Concat" else node.inputs[:1]) if x not in names]
    return set(names)
