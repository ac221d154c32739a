"""Which stored tensors are a model's weights, as opposed to its masks, grids, scales and statistics."""

from collections.abc import Callable, Iterator

import numpy as np

from hssvd_onnx.analysis.discontinuities import deciding_shapes
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import (
    PRODUCTS,
    RECURRENT,
)
from hssvd_onnx.graph.trace import Trace

_WEIGHTED = PRODUCTS | RECURRENT | {"LayerNormalization", "Scan"}
_QUANTIZED_INPUTS = {
    **dict.fromkeys(PRODUCTS, (1, 2)),
    "MatMulInteger": (1,),
    "com.microsoft.DynamicQuantizeLSTM": (1, 2, 3),
}
_TRAINED_TYPES = "int8", "uint8", "int32", "float32"
_LARGEST_TABLE = 2**22
"""Samples reach few rows of a larger one, and updating it would take most of each step."""


def trainable(graph: Graph, trace: Trace, allows: Callable[[str], bool]) -> list[str]:
    """The stored tensors behind the weights and biases of the layers whose names are allowed."""
    uses: dict[str, bool] = {}
    pinned = deciding_shapes(
        graph, trace, [node for node in graph.nodes if node.op in (*_WEIGHTED, *_QUANTIZED_INPUTS)]
    )
    for node in (node for node in graph.nodes if trace.live.intersection(node.reads)):
        products = [x for name in node.reads if (x := graph.producers.get(name)) and x.op in (*_WEIGHTED, "Gather")]
        is_bias = node.op == "Add" and any(x.output in trace.live for x in products)
        is_table = node.op == "Gather" and np.prod(trace.shapes.get(node.inputs[0], ())) <= _LARGEST_TABLE
        if node.op in _WEIGHTED or is_bias or is_table:
            allowed = node not in pinned and allows(products[0].name if is_bias else node.name)
            for name in (source for read in node.reads if graph.is_constant(read) for source in _sources(graph, read)):
                uses[name] = uses.get(name, True) and allowed
    floats = [
        name for name, allowed in uses.items() if allowed and name not in graph.outputs and _is_learnt(graph, name)
    ]
    layers = (node for node in graph.nodes if node.op in _QUANTIZED_INPUTS and node not in pinned and allows(node.name))
    return list(dict.fromkeys([*floats, *(name for node in layers for name in _quantized(graph, node))]))


def _quantized(graph: Graph, node: Node) -> Iterator[str]:
    """A quantized layer's stored weights and biases, and never their scales."""
    for name in map(node.input, _QUANTIZED_INPUTS[node.op]):
        is_quantized = node.op not in PRODUCTS
        while (maker := graph.producers.get(name)) and maker.op in ("DequantizeLinear", "QuantizeLinear"):
            name, is_quantized = maker.inputs[0], True
        if is_quantized and name in graph.tensors and graph.tensors[name].dtype.name in _TRAINED_TYPES:
            yield name
    reader: Node | None = node if node.op == "MatMulInteger" else None
    for op in ("Cast", "Mul", "Add"):  # its bias follows its scale
        reader = after if reader and (after := graph.only_reader(reader.output)) and after.op == op else None
    yield from (name for name in (reader.inputs if reader else ()) if name in graph.tensors)


def _sources(graph: Graph, name: str) -> Iterator[str]:
    if node := graph.producers.get(name):
        for read in node.reads[:1] if node.op == "Mul" else node.reads:  # the other is float16's scale
            yield from _sources(graph, read)
    else:
        yield name


def _is_learnt(graph: Graph, name: str) -> bool:
    """Whole numbers are there by design, as in a kernel that gathers pixels, unless they are a bias of zeros."""
    value = graph.tensors[name]
    if value.dtype.name not in ("float32", "float16") or not value.ndim or not np.isfinite(value).all():
        return False
    return bool((value != value.round()).any() or (value.ndim == 1 and not value.any()))
