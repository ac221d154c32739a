"""What the graph proves about an output: the operators that its values come from, and the axis of its channels."""

import math
from collections.abc import Mapping, Sequence

from hssvd_onnx.arrays import Shape
from hssvd_onnx.graph.branches import BRANCHES, passed_on
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import (
    LINEAR,
    MOVING,
    NORMALISING,
    POOLING,
    RECURRENT,
    RESHAPING,
    SHAPE_ONLY,
)

_PASSING = (
    (MOVING - {"Concat", "SpaceToDepth"})
    | POOLING
    | {"GatherElements", "GatherND", "Resize", "Upsample", "Clip", "Neg", "BatchNormalization", "Div"}
    | {"ReduceMean", "ReduceMax", "ReduceSum"}
)
"""Operators that move, pool or scale their first input."""
_JOINING = {"Concat", "Add", "Sub", "Mul", "Sum", "Mean", "Where"}
_UNRELATED = SHAPE_ONLY | {"Constant", "ConstantOfShape", "Range", "Equal", "Not"}


def sources(graph: Graph, name: str) -> list[Node]:
    """The nodes that made a tensor's values, which have only been moved, pooled, scaled and joined since."""
    found: dict[Node, None] = {}
    names, seen = [name], {name}
    while names:
        node = graph.producers.get(name := names.pop())
        if node is None or node.op in _UNRELATED:
            continue
        if reads := _passed(graph, node, name):
            names += [read for read in reads if read not in seen]
            seen.update(reads)
        else:
            found[node] = None
    return list(found)


def _passed(graph: Graph, node: Node, output: str) -> Sequence[str]:
    """The tensors whose values a node passes on to one of its outputs."""
    if node.op == "If":
        return [names[node.outputs.index(output)] for branch in BRANCHES if (names := passed_on(node, branch))]
    if node.op in _JOINING:
        return node.inputs[node.op == "Where" :]
    return node.inputs[:1] if node.op in _PASSING and not normalises(graph, node) else ()


def normalises(graph: Graph, node: Node) -> bool:
    """Whether a node divides a tensor by a measure of its own length."""
    if node.op != "Div":
        return node.op in NORMALISING
    makers = graph.upstream(node.inputs[1:], node.inputs[:1])
    return any(node.inputs[0] in maker.reads and maker.op in ("Pow", "Mul", "ReduceL2", "Abs") for maker in makers)


def softmax_axis(graph: Graph, node: Node) -> int:
    return int(node.attributes.get("axis", -1 if graph.opset >= 13 else 1))


def channel_axis_of(graph: Graph, shapes: Mapping[str, Shape], name: str) -> int | None:
    """Where the channels of the last layer have ended up, if that can be followed and they are still there."""
    path = []
    while (node := graph.producers.get(name)) and node.op not in (*LINEAR, *NORMALISING, "Softmax", "Concat"):
        operands = _passed(graph, node, name) if node.op == "If" else node.inputs
        reads = [read for read in operands if read in shapes and not graph.is_constant(read)]
        if not reads:
            return None
        path.append((node, shapes[name]))
        name = max(reads, key=lambda read: math.prod(shapes[read])) if node.op in _JOINING else reads[0]
        if node.op in RECURRENT:
            return None
    if node is None or not (shape := shapes[name]):
        return None
    axis: int | None = softmax_axis(graph, node) if node.op == "Softmax" else 1 if node.op.startswith("Conv") else -1
    if node.op == "Concat":  # a part whose one channel has been reshaped away says nothing
        axes = (channel_axis_of(graph, shapes, read) for read in node.inputs if not graph.is_constant(read))
        axis = next((a for a in axes if a is not None and (a or shape[a] > 1)), None)
    for node, after in reversed(path):
        if axis is None:
            break
        axis, shape = _followed(node, axis % len(shape), shape, after), after
    return None if axis is None else axis % len(shape)


def _followed(node: Node, axis: int, before: Shape, after: Shape) -> int | None:
    if node.op == "Transpose":
        return list(node.attributes.get("perm") or range(len(before))[::-1]).index(axis)
    if node.op in RESHAPING:  # where anchors and their values share the channels, it is the values that count
        inner = [a for a in range(len(after)) if math.prod(after[a + 1 :]) == math.prod(before[axis + 1 :])]
        return next((a for a in inner if (after[a] > 1) == (before[axis] > 1)), None)
    if len(before) == len(after):
        return axis
    same = [a for a, size in enumerate(after) if size == before[axis]]
    return min(same, key=lambda a: abs(a - axis), default=None)
