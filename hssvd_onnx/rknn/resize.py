"""A nearest `Resize` in a form that boards compute as the model means it.

A board picks pixels as `asymmetric` and `floor` would, whatever the node says, and the simulator doesn't show that.
"""

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import Trace


def pin_nearest_resizes(graph: Graph, trace: Trace) -> None:
    """Where a Resize picks other pixels than those, it becomes a Gather of its own picks along each axis."""
    for node in graph.nodes:
        if node.op != "Resize" or node.attributes.get("mode", "nearest") != "nearest" or node.output not in trace.live:
            continue
        before, after = trace.shapes[node.inputs[0]], trace.shapes[node.output]
        picks = [_picks(graph, trace, node, axis) for axis in range(len(before))]
        if all(
            np.array_equal(at, np.arange(new) * old // new) for at, old, new in zip(picks, before, after, strict=True)
        ):
            continue
        result = node.inputs[0]
        for axis, at in enumerate(picks):
            if not np.array_equal(at, np.arange(before[axis])):
                result = graph.emit("Gather", [result, at], f"{node.name}/pixels", axis=axis)
        graph.emit("Identity", [result], f"{node.name}/resized", node.output)


def _picks(graph: Graph, trace: Trace, node: Node, axis: int) -> Array:
    """The input position that each output position copies, found by resizing the positions' own numbers."""
    shape = trace.shapes[node.inputs[0]]
    numbers = np.arange(shape[axis]).reshape([-1 if a == axis else 1 for a in range(len(shape))])
    feed = {name: trace.values[name] for name in node.reads[1:] if name not in graph.tensors}
    feed[node.inputs[0]] = np.broadcast_to(numbers, shape).astype(np.float32)
    resized = Session.of_node(graph, node, feed)(feed)[node.output]
    return np.asarray(np.moveaxis(resized, axis, -1)[(0,) * (len(shape) - 1)], np.int64)
