"""`Split(x · [Wq Wk Wv]) → x·Wq, x·Wk, x·Wv`, so that each can take its own form and head size."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.attention import Path, find_attention, varying
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import SELECTING
from hssvd_onnx.graph.resizing import hide_resize, resized
from hssvd_onnx.graph.trace import Trace
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass


class UnfuseProjections(ExactPass):
    """Split a layer that computes queries, keys and values together into one layer for each."""

    name = "unfuse_projections"

    def find(self, model: ModelAnalysis) -> Edits:
        graph, trace = model.graph, model.trace
        fused: dict[Layer, dict[str, Path]] = {}
        for attention in find_attention(graph, trace, model.layers):
            for role, path in (("query", attention.query), ("key", attention.key), ("value", attention.value)):
                if isinstance(path, Path) and path.selects:
                    fused.setdefault(path.layer, {})[role] = _until_selected(path)
        separable = [layer for layer, paths in fused.items() if _is_separable(graph, list(paths.values()))]
        for layer, paths in fused.items():
            if layer in separable:
                yield Match([layer.name], partial(_separate_all, graph, trace, paths))
            else:
                yield Skip(layer.name, "its parts are interleaved, or something else reads them")


def _separate_all(graph: Graph, trace: Trace, paths: dict[str, Path]) -> None:
    for role, path in paths.items():
        _separate(graph, trace, path, role)


def _until_selected(path: Path) -> Path:
    end = next(index for index, node in enumerate(path.nodes, 1) if node.op in SELECTING)
    return Path(path.layer, path.nodes[:end], dict(list(path.channels.items())[: end + 1]))


def _is_separable(graph: Graph, paths: Sequence[Path]) -> bool:
    """Whether the paths take each channel once, each a slab of every tensor on the way, and are its only readers."""
    taken = np.sort(np.concatenate([np.unique(path.end) for path in paths]))
    nodes = {node for path in paths for node in path.nodes}
    for path in paths:
        for name, channels in list(path.channels.items())[:-1]:
            mine = np.isin(channels, path.end)
            private = name not in graph.outputs and all(x in nodes or x.op == "Shape" for x in graph.readers(name))
            if not private or len(varying(mine)) != 1 or mine.sum() != path.end.size:
                return False
        if path.nodes[-1].op == "Gather" and path.end.ndim == channels.ndim:  # a list of indices may reorder
            return False
    return np.array_equal(taken, np.arange(paths[0].layer.outputs))


def _separate(graph: Graph, trace: Trace, path: Path, role: str) -> None:
    """Replay the path on a layer that computes only its channels."""
    layer, rows = path.layer, np.unique(path.end)
    part = replace(layer, weight=layer.weight[rows], bias=None if layer.bias is None else layer.bias[rows])
    source = part.emit(graph, part.factor, layer.input, f"{layer.name}/{role}", last=False)
    *names, selected = path.channels
    for node, name in zip([None, *path.nodes], names, strict=False):
        mine = np.isin(path.channels[name], rows)
        (axis,) = varying(mine)
        if node:
            if node.op == "Reshape":
                node = resized(graph, node, mine.shape, trace.shapes[node.inputs[1]], {axis: int(mine.sum(axis).max())})
            inputs = [source if x in path.channels else x for x in node.inputs]
            source = graph.emit(node.op, inputs, f"{node.name}/{role}", **node.attributes)
        hide_resize(graph, name, mine.shape, (axis,), source)
    if path.nodes[-1].op == "Gather":
        graph.emit("Gather", [source, np.array(0)], role, selected, axis=axis)
    else:
        graph.add(Node.make("Identity", [source], [selected], graph.fresh(role)))
