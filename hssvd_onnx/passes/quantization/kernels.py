"""A kernel is a group of nodes that a target runs as one, in int8 or not at all."""

from dataclasses import dataclass
from typing import Literal

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    kind: Literal["static", "copying", "dynamic"]
    """A static kernel's tensors have fixed grids. A copying one only moves values, so its outputs keep its input's
    grid. A dynamic one finds its input's range at each run, and writes floats."""
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...] = ()
    """The tensors that it reads on a fixed grid."""
    outputs: tuple[str, ...] = ()
    site: Site | None = None
    most: int = 127
    """Its weights' largest integer."""


def why_not(model: ModelAnalysis, site: Site, sensitive: set[str]) -> str:
    """Why no target would have a site in int8. `sensitive` tensors are those that the model itself rounds later."""
    if reason := model.selection.why_not(model.graph, site.name):
        return reason
    if site.nodes[0].output in sensitive:
        return "its values reach a Ceil, Floor or Round"
    return "" if site.dtype == np.float32 else f"it computes in {site.dtype.name}"


def with_relu(graph: Graph, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """A ReLU or a Clip costs nothing, since the output's grid ends where it does."""
    reader = graph.only_reader(nodes[-1].output)
    is_free = reader and reader.op in ("Relu", "Clip") and all(map(graph.is_constant, reader.reads[1:]))
    return (*nodes, reader) if reader and is_free else nodes


def weightless_kernel(model: ModelAnalysis, node: Node, copies: bool) -> Kernel | None:
    """For a node whose operands and results are all float32."""
    trace = model.trace
    inputs = tuple(name for name in (node.inputs[:1] if copies else node.reads) if name in trace.live)
    outputs = tuple(name for name in node.outputs if name in trace.shapes)
    if not inputs or any(trace.dtypes.get(name) != np.float32 for name in (*inputs, *outputs)):
        return None
    if copies:
        return Kernel(node.name, "copying", (node,), inputs, outputs)
    nodes = with_relu(model.graph, (node,)) if node.op == "Add" else (node,)
    return Kernel(node.name, "static", nodes, inputs, (nodes[-1].output,))
