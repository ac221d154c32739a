"""`f(x)[:, i] = f(x[:, i])` where `f` treats each token alone: a classifier's last block needs only one of them."""

from functools import partial

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import ELEMENTWISE
from hssvd_onnx.graph.trace import Trace
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass


class HoistTokenSelection(ExactPass):
    """Where only one token reaches the output, select it early, so that the last layers run on that token alone."""

    name = "hoist_token_selection"

    def find(self, model: ModelAnalysis) -> Edits:
        graph, trace = model.graph, model.trace
        for node in graph.nodes:
            if not (found := _selection(graph, trace, node)):
                continue
            if region := _region(graph, trace, node, found[0]):
                layers = [inner.name for inner in reversed(region) if inner.op == "MatMul"]
                yield Match(layers, partial(_hoist, graph, trace, node, region, *found))
            else:
                yield Skip(node.name, "no product before it treats each token alone and serves nothing else")


def _selection(graph: Graph, trace: Trace, node: Node) -> tuple[int, int] | None:
    """The axis, counted from the end, and the index of a node that takes one token."""
    if node.op not in ("Gather", "Slice") or node.inputs[0] not in trace.live or len(node.inputs) < 2:
        return None
    operands, rank = [graph.constant(name) for name in node.inputs[1:]], len(trace.shapes[node.inputs[0]])
    values = [int(operand.item()) for operand in operands if operand is not None and operand.size == 1]
    if len(values) < len(operands) or rank < 3:
        return None
    if node.op == "Slice" and (len(values) < 3 or values[3:] not in ([], [1]) or not _takes_one(*values[:2])):
        return None
    axis = (node.attributes.get("axis", 0) if node.op == "Gather" else values[2]) % rank - rank
    return (axis, values[0]) if axis < -1 and trace.shapes[node.inputs[0]][axis] > 1 else None


def _takes_one(start: int, end: int) -> bool:
    return end >= 2**31 - 1 if start == -1 else end == start + 1


def _region(graph: Graph, trace: Trace, selection: Node, axis: int) -> list[Node]:
    inside = {selection}
    region = []
    for node in reversed(graph.upstream(selection.inputs[:1])):
        private = all(name not in graph.outputs and inside.issuperset(graph.readers(name)) for name in node.outputs)
        if (
            private
            and node.output in trace.live
            and _spans(trace, node.output, axis)
            and _is_tokenwise(graph, trace, node)
        ):
            inside.add(node)
            region.append(node)
    return region if any(node.op == "MatMul" for node in region) else []


def _spans(trace: Trace, name: str, axis: int) -> bool:
    shape = trace.shapes.get(name, ())
    return len(shape) >= -axis and shape[axis] > 1


def _is_tokenwise(graph: Graph, trace: Trace, node: Node) -> bool:
    last = (-1, len(trace.shapes[node.output]) - 1)
    if node.op == "MatMul":
        return graph.is_constant(node.inputs[1]) and len(trace.shapes[node.inputs[1]]) == 2
    if node.op in ("LayerNormalization", "RMSNormalization"):
        return node.attributes.get("axis", -1) in last
    if node.op == "ReduceMean":
        axes = np.ravel(graph.constant(node.inputs[1]) if node.input(1) else node.attributes.get("axes", []))  # type: ignore[arg-type]
        return len(axes) == 1 and axes[0] in last and bool(node.attributes.get("keepdims", 1))
    return node.op in ELEMENTWISE


def _hoist(graph: Graph, trace: Trace, selection: Node, region: list[Node], axis: int, index: int) -> None:
    written = {name for node in region for name in node.outputs}
    graph.forget_shapes(written)
    taken: dict[str, str] = {}
    for node in region:
        operands = node.inputs[:1] if node.op == "MatMul" else node.inputs
        for name in operands:
            if name not in written and name not in taken and _spans(trace, name, axis):
                along = len(trace.shapes[name]) + axis
                taken[name] = graph.emit("Gather", [name, np.array([index])], f"{selection.name}/early", axis=along)
        graph.add(node.edited([*(taken.get(name, name) for name in operands), *node.inputs[len(operands) :]]))
    if selection.op == "Gather":
        graph.add(selection.with_input(1, graph.store("first", np.zeros(trace.shapes[selection.inputs[1]], np.int64))))
    else:
        graph.emit("Identity", selection.inputs[:1], selection.name, selection.output)
