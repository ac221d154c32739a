"""A whole graph as the shapes that targets price."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hssvd_onnx.analysis.epilogue import Epilogue, find_epilogue
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.tables_and_cells import FUSED_ATTENTION
from hssvd_onnx.arrays import Shape
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.loops import count_loop
from hssvd_onnx.graph.node import Node, nested
from hssvd_onnx.graph.operators import (
    MOVING,
    PRODUCTS,
    RECURRENT,
)
from hssvd_onnx.graph.trace import Trace
from hssvd_onnx.targets.base import Kind, Op, Target, capabilities

_PAST_KEYS = {"Attention": 4, "com.microsoft.MultiHeadAttention": 6, "com.microsoft.GroupQueryAttention": 3}
"""The operators that take queries, keys and values, each with the place of its cached keys among its inputs."""


def op_shapes(graph: Graph, trace: Trace, layers: Sequence[Layer]) -> dict[Node, Op]:
    """The shape of every node that runs for each input, in graph order."""
    epilogues = {layer: _epilogue_as_run(graph, layer) for layer in layers}
    activations = {layer.nodes[0]: epilogue.activation for layer, epilogue in epilogues.items()}
    fused = {node for layer, epilogue in epilogues.items() for node in (*layer.nodes[1:], *epilogue.nodes)}
    shared = {layer.nodes[0] for layer in layers if layer.shared}
    sums = {
        node: x.nodes[0]
        for x, epilogue in epilogues.items()
        for node in epilogue.nodes
        if epilogue.residual in node.reads
    }
    summing = set(sums.values())
    ops: dict[Node, Op] = {}
    tables: set[str] = set()
    for node in graph.nodes:
        output = next((name for name in node.outputs if name in trace.shapes), "")
        if output in trace.live and 0 not in trace.shapes[output]:
            op = _looped(graph, node, trace) if node.op == "Loop" else _product(node, trace, activations.get(node, ""))
            op = op or _other(node, trace, output, node in fused)
            ops[node] = replace(
                op, residual=node in summing, tied=node in shared or (op.kind == "lookup" and node.inputs[0] in tables)
            )
            tables.update(node.inputs[:1] if op.kind == "lookup" else ())
    return ops


def _epilogue_as_run(graph: Graph, layer: Layer) -> Epilogue:
    """Runtimes fold a BatchNormalization into the layer before it, so it costs nothing and hides nothing."""
    norm = graph.only_reader(layer.output)
    if norm is None or norm.op != "BatchNormalization":
        return layer.epilogue
    epilogue = find_epilogue(graph, norm.output)
    return replace(epilogue, nodes=(norm, *epilogue.nodes))


def _product(node: Node, trace: Trace, activation: str) -> Op | None:
    if node.op == "Scan":
        return _scanned(node, trace)
    if node.op in _PAST_KEYS:
        return _attention(node, trace)
    if node.op == "Einsum":
        return _einsum(node, trace)
    if node.op == FUSED_ATTENTION:
        (batch, tokens, _), (inputs, outputs) = (trace.shapes[name] for name in node.inputs[:2])
        rows, values = batch * tokens, trace.shapes[node.output][-1]
        return Op("linear", inputs, outputs, rows, rows, attention_macs=rows * tokens * (outputs + values) // 2)
    if node.op == "com.microsoft.DynamicQuantizeLSTM":
        (*leading, _), (sides, inputs, gates) = (trace.shapes[name] for name in node.inputs[:2])
        rows = math.prod(leading)
        return Op(
            "recurrent",
            inputs + gates // 4,
            gates,
            rows,
            rows,
            op_type="LSTM",
            repeats=sides,
            copies=sides,
            precision="i8",
        )
    if node.op == "MatMulInteger" and node.inputs[1] not in trace.live and len(trace.shapes[node.inputs[1]]) == 2:
        rows = math.prod(trace.shapes[node.output][:-1])
        return Op("linear", trace.shapes[node.inputs[1]][0], trace.shapes[node.output][-1], rows, rows, precision="i8")
    if node.op not in (*PRODUCTS, *RECURRENT, "RNN", "Gather"):
        return None
    x, weight = (trace.shapes[name] for name in node.inputs[:2])
    if node.op in (*RECURRENT, "RNN"):
        steps = x[0] * x[1]
        inputs = x[2] + trace.shapes[node.inputs[2]][2]
        return Op("recurrent", inputs, weight[1], steps, steps, op_type=node.op, repeats=weight[0], copies=weight[0])
    y = trace.shapes[node.output]
    if node.op == "Gather":
        is_table = node.inputs[0] not in trace.live and len(x) == 2 and not node.attributes.get("axis")
        return Op("lookup", x[0], x[1], math.prod(weight), math.prod(weight)) if is_table else None
    if node.op.startswith("Conv"):
        read, written = math.prod(x) // x[1], math.prod(y) // y[1]
        positions = written if node.op == "Conv" else read
        return Op("conv", x[1], y[1], positions, read, weight[2:], node.attributes.get("group", 1), "", activation)
    inputs = x[0] if node.attributes.get("transA") else x[-1]
    outputs = y[-1] if len(weight) > 1 else 1
    rows = math.prod(y) // outputs
    if node.inputs[1] not in trace.live:
        return Op("linear", inputs, outputs, rows, rows, activation=activation)
    heads = math.prod(y[:-2])
    return Op("product", inputs * heads, outputs * heads, rows // heads, rows // heads, groups=heads)


def _attention(node: Node, trace: Trace) -> Op:
    """Both products, as one from every key to the channels of the queries and of the values."""
    output, keys, past = (trace.shapes.get(x) for x in (node.output, node.input(1), node.input(_PAST_KEYS[node.op])))
    assert output
    rows = output[0] * output[-2]
    seen = (keys[2 if len(keys) == 4 else 1] if keys else output[-2]) + (past[-2] if past else 0)
    queries = trace.shapes[node.inputs[0]] if keys else output  # without keys, all three are packed into one input
    return Op("product", seen, (math.prod(queries) + math.prod(output)) // rows, rows, rows)


def _einsum(node: Node, trace: Trace) -> Op | None:
    """A product of two tensors, along the letters that both have and the result lacks."""
    if len(node.inputs) != 2:
        return None
    operands, _, kept = node.attributes["equation"].replace(" ", "").partition("->")
    left, right = operands.split(",")
    (before, _, after), shape = left.partition("..."), trace.shapes[node.inputs[0]]
    sizes = dict(zip(before, shape, strict=False)) | dict(zip(after[::-1], shape[::-1], strict=False))
    summed = math.prod(size for letter, size in sizes.items() if letter in right and letter not in kept)
    *leading, outputs = trace.shapes[node.output] or (1,)
    return Op("product", summed, outputs, math.prod(leading), math.prod(leading))


def _scanned(node: Node, trace: Trace) -> Op:
    """A Scan, as the products of its body with outer weights."""
    weights = [inner.input[1] for inner in node.attributes["body"].node if inner.op_type == "MatMul"]
    macs = sum(math.prod(trace.shapes[name]) for name in weights if name in trace.shapes and name not in trace.live)
    rows = math.prod(trace.shapes[node.inputs[-node.attributes["num_scan_inputs"]]][:-1])
    return Op("recurrent", macs, 1, rows, rows, op_type="Scan")


def _looped(graph: Graph, node: Node, trace: Trace) -> Op | None:
    steps, macs = count_loop(graph, node, trace.feed)
    return Op("recurrent", macs, 1, steps, steps, op_type="Loop") if macs else None


def _other(node: Node, trace: Trace, output: str, fused: bool) -> Op:
    read = max((trace.shapes.get(name, ()) for name in node.reads if name in trace.live), key=math.prod)
    (inputs, input_positions), (outputs, positions) = _split(read), _split(trace.shapes[output])
    kind: Kind = "layout" if node.op in MOVING else "elementwise"
    kernel = tuple(node.attributes.get("kernel_shape", ()))
    return Op(kind, inputs, outputs, positions, input_positions, kernel, op_type=node.op, fused=fused)


def _split(shape: Shape) -> tuple[int, int]:
    """Its channels and its positions."""
    channels = shape[1] if len(shape) == 4 else (shape or (1,))[-1]
    return channels, math.prod(shape) // max(channels, 1)


def conversion(shape: Shape) -> Op:
    """Of a tensor between int8 and floating point, in either direction."""
    channels, positions = _split(shape)
    return Op("elementwise", channels, channels, positions, positions, op_type="QuantizeLinear", precision="i8")


def count_parameters(graph: Graph, target: Target) -> int:
    """The values that the deployed file stores, in subgraphs too. An NPU's compiler rebuilds what factors stand for."""
    folded = graph.rebuilding if capabilities(target).stores_folded_weights else []
    rebuilt = sum(_size(graph, x.output) - sum(_size(graph, name) for name in x.reads) for x in folded)
    bodies = [body for node in graph.nodes for body in nested(node.proto)]
    inner = [t for body in bodies for t in (*body.initializer, *(a.t for node in body.node for a in node.attribute))]
    return rebuilt + sum(v.size for v in graph.tensors.values()) + sum(math.prod(t.dims) for t in inner if t.data_type)


def _size(graph: Graph, name: str) -> int:
    return np.asarray(graph.constant(name)).size
