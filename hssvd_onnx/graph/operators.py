"""What kinds of operator there are, for all code that has to tell them apart."""

from onnx import FunctionProto

PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def holds_layers(function: FunctionProto) -> bool:
    return any(node.op_type in (*PRODUCTS, "LSTM", "GRU") for node in function.node)
