"""Random operators as fixed noise, for our own runs only: two models can be compared only if they draw the same."""

import zlib

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from hssvd_onnx.graph.node import Node

RANDOM = {"RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}
_PERIOD = 8191


def fixed_noise(node: Node) -> list[NodeProto]:
    """Nodes that fill the output from a table, which is seeded by the output's name."""
    get, rng = node.attributes.get, np.random.default_rng(zlib.crc32(node.output.encode()))
    nodes: list[NodeProto] = []

    def op(kind: str, *inputs: str, **attributes: object) -> str:
        nodes.append(helper.make_node(kind, inputs, [f"{node.output}/fixed noise/{len(nodes)}"], **attributes))  # type: ignore[arg-type]
        return str(nodes[-1].output[0])

    def constant(value: object) -> str:
        return op("Constant", value=numpy_helper.from_array(np.asarray(value)))

    if "Normal" in node.op:
        table = rng.normal(get("mean", 0), get("scale", 1), _PERIOD)
    else:
        table = rng.uniform(get("low", 0), get("high", 1), _PERIOD)
    shape = op("Shape", node.inputs[0]) if node.inputs else constant(np.array(get("shape"), np.int64))
    size = op("ReduceProd", shape)
    periods = op("Add", op("Div", size, constant([_PERIOD])), constant([1]))
    values = op("Tile", constant(table.astype(np.float32)), periods)
    noise = op("Reshape", op("Slice", values, constant([0]), size), shape)
    return [*nodes, helper.make_node("Cast", [noise], [node.output], to=get("dtype", TensorProto.FLOAT))]
