"""The sites that aren't plain products: embedding tables, and recurrent cells."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import RECURRENT

FUSED_ATTENTION = "com.microsoft.Attention"


@dataclass(frozen=True, eq=False, kw_only=True)
class Table(Site):
    """A Gather of rows. Its patches are the rows that it looks up."""

    values: Array

    @property
    def inputs(self) -> int:
        return int(self.values.shape[1])

    @property
    def outputs(self) -> int:
        return self.inputs

    @property
    def input(self) -> str:
        return self.nodes[0].inputs[1]

    def patches(self, x: Array, at: Array) -> Array:
        return np.asarray(self.values[x.ravel()[at]], np.float32)


@dataclass(frozen=True, eq=False, kw_only=True)
class Cell(Site):
    """An LSTM, a GRU or onnxruntime's fused Attention. Its errors are measured at its input sequence."""

    width: int

    @property
    def inputs(self) -> int:
        return self.width

    @property
    def outputs(self) -> int:
        return self.width

    @property
    def output(self) -> str:
        return self.input

    def input_weights(self, graph: Graph) -> Array:
        """Those of all gates and directions, or of Q, K and V: `[outputs, inputs]`."""
        weights = np.asarray(graph.constant(self.nodes[0].inputs[1]), np.float32)
        return weights.T if self.op == FUSED_ATTENTION else weights.reshape(-1, self.inputs)


def find_tables_and_cells(graph: Graph, nodes: list[Node]) -> Iterator[Site]:
    for node in nodes:
        if node.op == "Gather" and not node.attributes.get("axis"):
            values = _weight(graph, node.inputs[0])
            if values is not None and values.ndim == 2 and len(values) > values.shape[1] > 1:
                yield Table(name=node.name, nodes=(node,), dtype=values.dtype, values=values)
        elif node.op in (*RECURRENT, FUSED_ATTENTION) and (weight := _weight(graph, node.inputs[1])) is not None:
            is_fused = node.op == FUSED_ATTENTION
            others = node.inputs[2:3] if is_fused else (*node.inputs[2:4], *node.inputs[7:])
            if all(graph.is_constant(name) for name in others if name):
                yield Cell(name=node.name, nodes=(node,), dtype=weight.dtype, width=weight.shape[0 if is_fused else -1])


def _weight(graph: Graph, name: str) -> Array | None:
    value = graph.constant(name)
    return value if value is not None and value.dtype.name in ("float32", "float16") and value.ndim > 1 else None
