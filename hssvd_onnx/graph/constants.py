"""Evaluating the nodes that exporters put between a stored weight and its layer."""

from typing import cast

import numpy as np
from onnx import helper, numpy_helper

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.graph.node import Node

UFUNCS = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply}
_FOLDED = {
    "Identity",
    "Transpose",
    "Cast",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "Concat",
    "Split",
    "MatMul",
    "Div",
    *UFUNCS,
}
_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}


def literal(node: Node) -> Array | None:
    """The value of a `Constant` node."""
    if node.op == "Constant":
        for name, value in node.attributes.items():
            if name == "value":
                return numpy_helper.to_array(value)
            if name in _LITERALS:
                return np.array(value, _LITERALS[name])
    return None


def is_foldable(node: Node) -> bool:
    return node.op in _FOLDED or literal(node) is not None


def evaluate(node: Node, inputs: Feed, opset: int) -> list[Array]:
    if node.op == "Identity":
        return [inputs[node.inputs[0]]]
    if node.op == "Transpose":
        return [inputs[node.inputs[0]].transpose(node.attributes.get("perm"))]
    if node.op in UFUNCS:
        return [np.asarray(UFUNCS[node.op](inputs[node.inputs[0]], inputs[node.inputs[1]]))]
    if node.op == "MatMul":
        return [np.asarray(inputs[node.inputs[0]] @ inputs[node.inputs[1]])]
    if node.op == "Cast":
        return [inputs[node.inputs[0]].astype(helper.tensor_dtype_to_np_dtype(node.attributes["to"]))]
    from onnx.reference import ReferenceEvaluator  # slow to import, and seldom needed

    untyped = [[helper.make_empty_tensor_value_info(name) for name in names] for names in (inputs, node.outputs)]
    graph = helper.make_graph([node.proto], "constant", untyped[0], untyped[1])
    return cast(list[Array], ReferenceEvaluator(graph, opsets={"": opset}).run(None, inputs))
