"""The one table of what ONNX's operators do. Other modules build the sets that they need from these."""

from onnx import FunctionProto

PRODUCTS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
"""These multiply their first input by a weight, which is their second."""
LINEAR = PRODUCTS | {"Einsum"}
RECURRENT = frozenset({"LSTM", "GRU"})
WEIGHT_INPUTS = {**dict.fromkeys(PRODUCTS, (1,)), **dict.fromkeys(RECURRENT, (1, 2)), "Gather": (0,)}
"""Which inputs of an operator may be a weight or an embedding table."""

RESHAPING = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze"})
VIEWS = RESHAPING | {"Identity", "Dropout"}
"""These leave every value where it is in memory, so they cost nothing."""
SELECTING = frozenset({"Split", "Slice", "Gather"})
MOVING = VIEWS | SELECTING | {"Cast", "Transpose", "Concat", "Pad", "Expand", "Tile", "SpaceToDepth", "DepthToSpace"}
"""These copy values and compute nothing."""

ARITHMETIC = frozenset({"Add", "Sub", "Mul", "Div"})
ELEMENTWISE = ARITHMETIC | {
    *("Relu", "LeakyRelu", "PRelu", "Elu", "Selu", "Celu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh", "Erf"),
    *("Gelu", "Mish", "Softplus", "Softsign", "Clip", "Abs", "Neg", "Exp", "Sqrt", "Reciprocal", "Identity", "Cast"),
    *("Pow", "Max", "Min", "com.microsoft.Gelu", "com.microsoft.FastGelu"),
}
POOLING = frozenset({"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool"})
NORMALISING = frozenset(
    {"LayerNormalization", "RMSNormalization", "LpNormalization", "com.microsoft.SkipLayerNormalization"}
)
SQUASHING = frozenset({"Sigmoid", "HardSigmoid", "Softmax"})
"""Their outputs lie between 0 and 1."""
DECIDING = frozenset({"ArgMax", "ArgMin", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Round", "Sign"})
"""Their outputs jump when an input crosses a threshold."""
SHAPE_ONLY = frozenset({"Shape", "Size"})
"""These read their input's shape, and none of its values."""


def holds_layers(function: FunctionProto) -> bool:
    return any(node.op_type in PRODUCTS | RECURRENT for node in function.node)
