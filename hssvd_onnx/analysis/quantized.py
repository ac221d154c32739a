"""Recognising a model that has been quantized already."""

from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node

_STATIC = {"DequantizeLinear", "QLinearConv", "QLinearMatMul"}
DYNAMIC = {
    *("DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"),
    *("com.microsoft.DynamicQuantizeLSTM", "com.microsoft.DynamicQuantizeMatMul", "com.microsoft.MatMulNBits"),
}
"""These work on integers whose scale is only found at run time, or is kept apart from them."""


def quantized_nodes(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op in _STATIC | DYNAMIC]
