"""What follows a layer: a residual sum, then an activation, however the exporter spelled it."""

from dataclasses import dataclass

from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node

_SINGLE = {
    "Relu": "relu",
    "Clip": "clip",
    "LeakyRelu": "leaky",
    "PRelu": "leaky",
    "Gelu": "gelu",
    "com.microsoft.Gelu": "gelu",
    "HardSwish": "hardswish",
    "Mish": "mish",
    "Sigmoid": "sigmoid",
    "Tanh": "tanh",
}
_GATES = {"Sigmoid": "silu", "HardSigmoid": "hardswish", "Clip": "hardswish", "Erf": "gelu", "Tanh": "gelu"}
_ARITHMETIC = {"Add", "Mul", "Div", "Pow", "Softplus"}


@dataclass(frozen=True)
class Epilogue:
    residual: str = ""
    """The tensor that is added to the layer's output."""
    activation: str = ""
    nodes: tuple[Node, ...] = ()


def find_epilogue(graph: Graph, tensor: str) -> Epilogue:
    residual, nodes = "", []
    add = graph.only_reader(tensor)
    if add and add.op == "Add" and len(add.reads) == 2 and not any(map(graph.is_constant, add.reads)):
        residual, tensor, nodes = add.inputs[add.inputs[0] == tensor], add.output, [add]
    activation, steps = _activation(graph, tensor)
    return Epilogue(residual, activation, (*nodes, *steps))


def _activation(graph: Graph, tensor: str) -> tuple[str, list[Node]]:
    if (node := graph.only_reader(tensor)) and node.op in _SINGLE:
        return _SINGLE[node.op], [node]
    # x · gate(x): gather the nodes that depend on nothing but x and constants.
    known, nodes = [tensor], []
    for name in known:
        for node in graph.readers(name):
            closed = all(read in known or graph.is_constant(read) for read in node.reads)
            if closed and node not in nodes and (node.op in _ARITHMETIC or node.op in _GATES):
                nodes.append(node)
                known.append(node.output)
    gates = [node.op for node in nodes if node.op in _GATES]
    escaping = [name for name in known if name in graph.outputs or not set(graph.readers(name)) <= set(nodes)]
    if len(gates) == 1 and len(escaping) == 1 and len(graph.readers(tensor)) > 1:
        return "mish" if any(node.op == "Softplus" for node in nodes) else _GATES[gates[0]], nodes
    return "", []
