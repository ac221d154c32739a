"""The groups of nodes that onnxruntime can run as one int8 kernel.

Convolutions and what lies between them are static: their tensors have fixed grids. Products and LSTMs are dynamic: they
find their input's range at each run, and write floats.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hssvd_onnx.analysis.discontinuities import before_rounding
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.analysis.tables_and_cells import Cell, Table
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.base import Skip

_COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"}
_COPYING = {"MaxPool", "Resize", "Split"}
STATIC_OPSET, DYNAMIC_OPSET = 13, 11


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    kind: Literal["static", "copying", "dynamic"]
    """A copying kernel is a static one that only moves values, so its outputs keep its input's grid."""
    nodes: tuple[Node, ...]
    inputs: tuple[str, ...] = ()
    """The tensors that it reads on a fixed grid."""
    outputs: tuple[str, ...] = ()
    site: Site | None = None

    @property
    def most(self) -> int:
        """Its weights' largest integer.

        x86 without VNNI adds pairs of products in 16 bits, which overflow beyond 63. Depthwise kernels don't do that.
        """
        return 127 if self.site and self.site.groups == self.site.inputs == self.site.outputs > 1 else 63


def find_kernels(model: ModelAnalysis, has_data: bool) -> Iterator[Kernel | Skip]:
    """In graph order. Each layer and cell that can't be in int8 has a reason."""
    graph, sensitive = model.graph, before_rounding(model.graph)
    sites = {x.nodes[0]: x for x in (*model.layers, *model.frozen, *model.others) if not isinstance(x, Table)}
    taken: set[Node] = set()
    for node in model.ops:
        found: Kernel | Skip | None = None
        if site := sites.get(node):
            reason = "its values reach a Ceil, Floor or Round" if node.output in sensitive else _why_not(model, site)
            if site.is_conv and not has_data:
                reason = reason or "a convolution's ranges need sample inputs"
            found = Skip(site.name, reason) if reason else _with_weights(graph, site)
        elif has_data and node not in taken and node.output not in sensitive:
            found = _without_weights(model, node)
        if found:
            taken.update(found.nodes if isinstance(found, Kernel) else ())
            yield found


def _why_not(model: ModelAnalysis, site: Site) -> str:
    if not model.allows(site.name):
        return "--skip or --only excludes it"
    if site.dtype != np.float32:
        return f"it computes in {site.dtype.name}"
    if isinstance(site, Cell):
        is_plain = site.op == "LSTM" and not site.nodes[0].attributes.get("layout")
        return "" if is_plain else f"onnxruntime has no int8 kernel for this {site.op}"
    assert isinstance(site, Layer)
    if site.op == "ConvTranspose" or site.transposed or site.addend:
        return f"onnxruntime has no int8 kernel for this {site.op}"
    return "its weight is shared" if site.shared else ""


def _with_weights(graph: Graph, site: Site) -> Kernel:
    if not site.is_conv:
        return Kernel(site.name, "dynamic", site.nodes, site=site)
    nodes = _with_activation(graph, site.nodes)
    return Kernel(site.name, "static", nodes, (site.input,), (nodes[-1].output,), site)


def _without_weights(model: ModelAnalysis, node: Node) -> Kernel | None:
    trace = model.trace
    inputs = node.inputs[:1] if node.op in _COPYING else node.inputs
    outputs = tuple(name for name in node.outputs if name in trace.shapes)
    are_maps = all(x in trace.live and trace.dtypes.get(x) == np.float32 and len(trace.shapes[x]) > 2 for x in inputs)
    if not (are_maps and all(trace.dtypes[name] == np.float32 for name in outputs)):
        return None
    if node.op in _COPYING and node.attributes.get("mode", "nearest") == "nearest":
        return Kernel(node.name, "copying", (node,), inputs, outputs)
    if node.op not in _COMPUTING:
        return None
    nodes = _with_activation(model.graph, (node,)) if node.op == "Add" else (node,)
    return Kernel(node.name, "static", nodes, tuple(dict.fromkeys(inputs)), (nodes[-1].output,))


def _with_activation(graph: Graph, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """A ReLU or a Clip costs nothing, since the output's grid ends where it does."""
    reader = graph.only_reader(nodes[-1].output)
    is_free = reader and reader.op in ("Relu", "Clip") and all(map(graph.is_constant, reader.reads[1:]))
    return (*nodes, reader) if reader and is_free else nodes


def chosen_kernels(model: ModelAnalysis, has_data: bool = True) -> list[Kernel]:
    """Those that are priced in int8."""
    kernels = (x for x in find_kernels(model, has_data) if isinstance(x, Kernel))
    return [kernel for kernel in kernels if model.ops[kernel.nodes[0]].precision == "i8"]
