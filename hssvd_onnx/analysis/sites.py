"""Embedding tables and recurrent cells, each as an identity layer on the tensor that a rewrite would approximate.

That lets them share the statistics, the probes and the refit of ordinary layers.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from hssvd_onnx.analysis.epilogue import Epilogue
from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node

FUSED_ATTENTION = "com.microsoft.Attention"


@dataclass(frozen=True, eq=False)
class Table(Layer):
    """A Gather of rows. Its patches are the rows that it looks up."""

    values: Array = field(default_factory=lambda: np.empty(0))

    @property
    def input(self) -> str:
        return self.nodes[0].inputs[1]

    def patches(self, x: Array, at: Array) -> Array:
        return np.asarray(self.values[x.ravel()[at]], np.float32)


@dataclass(frozen=True, eq=False)
class Cell(Layer):
    """An LSTM, a GRU or onnxruntime's fused Attention, seen at its input sequence."""

    @property
    def output(self) -> str:
        return self.input

    def input_weights(self, graph: Graph) -> Array:
        """Those of all gates and directions, or of Q, K and V: `[outputs, inputs]`."""
        weights = np.asarray(graph.constant(self.nodes[0].inputs[1]), np.float32)
        return weights.T if self.op == FUSED_ATTENTION else weights.reshape(-1, self.inputs)


def find_sites(graph: Graph, nodes: list[Node]) -> Iterator[Layer]:
    for node in nodes:
        if node.op not in ("Gather", "LSTM", "GRU", FUSED_ATTENTION) or (
            node.op == "Gather" and node.attributes.get("axis")
        ):
            continue
        weight = graph.constant(node.inputs[node.op != "Gather"])
        if weight is None or weight.dtype.name not in ("float32", "float16") or weight.ndim < 2:
            continue
        is_table = node.op == "Gather"
        if is_table and not (weight.ndim == 2 and len(weight) > weight.shape[1] > 1):
            continue
        fused = node.op == FUSED_ATTENTION
        others = node.inputs[2:3] if fused else (*node.inputs[2:4], *node.inputs[7:])
        if is_table or all(graph.is_constant(name) for name in others if name):
            identity = np.eye(weight.shape[0 if fused else -1], dtype=np.float32)
            fields = (node.name, (node,), identity, None, ConvGeometry(), 1, weight.dtype, False, Epilogue())
            yield Table(*fields, values=weight) if is_table else Cell(*fields)
