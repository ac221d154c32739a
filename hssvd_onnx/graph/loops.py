"""Counting the products inside a `Loop`, whose shapes and number of steps only a run can show."""

import math
from copy import deepcopy

from onnx import ValueInfoProto, helper

from hssvd_onnx.arrays import Feed
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.runtime import Session


def count_loop(graph: Graph, loop: Node, feed: Feed) -> tuple[int, int]:
    """The number of steps, and the MACs in one of them on average."""
    graph, body = graph.copy(), deepcopy(loop.attributes["body"])
    products = [Node(x) for x in body.node if x.op_type in ("Conv", "Gemm", "MatMul")]
    shapes = {name: graph.fresh("shapes") for x in products for name in (x.inputs[1], x.output)}
    if not shapes:
        return 0, 0
    for name in shapes:
        body.node.append(helper.make_node("Shape", [name], [graph.fresh("shape")]))
        body.output.append(ValueInfoProto(name=body.node[-1].output[0]))
    graph.add(loop.edited(None, [*loop.outputs, *shapes.values()], body=body))
    seen = Session(graph, list(shapes.values()), optimize=False)(feed)
    macs, steps = 0, len(next(iter(seen.values())))
    for node in products:
        for weight, output in zip(*(seen[shapes[x]].tolist() for x in (node.inputs[1], node.output)), strict=True):
            is_flipped = node.op == "Conv" or node.attributes.get("transB")
            macs += math.prod(output) * (math.prod(weight[1:]) if is_flipped else weight[-min(len(weight), 2)])
    return steps, macs // max(steps, 1)
