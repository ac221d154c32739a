"""`W₂ · f(W₁ x) = (W₂ / s) · f(s W₁ x)` for a scale `s` on each channel, where `f` is ReLU or pooling.

All channels of a tensor share one grid, so a few large ones leave the rest only a few steps. The scales move that
spread into the weights, which have a grid for each output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import POOLING
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.system.threads import parallel

_HOMOGENEOUS = POOLING | {"Relu", "LeakyRelu", "Identity"}
_MOST_SPREAD = 64
"""A channel that is quieter still may only have been so on these samples."""
_UNEVEN, _WORTH_A_NODE = 2, 6
"""The largest channel over the median one, from which scales are applied, and from which they may add a Mul."""


@dataclass(frozen=True)
class _Boundary:
    tensors: list[str]
    """From the one that the layers read back to the one that is scaled first."""
    readers: list[Layer]
    others: list[Node]
    """Other nodes that read it, such as a residual sum. They need the scales undone."""
    scale_source: Callable[[Array], None]


class EqualizeChannels(ExactPass):
    """Scale the channels that a layer reads to like ranges, and undo that in its weight."""

    name = "equalize_channels"

    def __init__(self, samples: Sequence[Feed]) -> None:
        self._samples = samples

    def find(self, model: ModelAnalysis) -> Edits:
        state = RewriteState(model.graph, {layer.name: layer for layer in model.layers})
        layers = [x for x in model.layers if not (x.shared or x.transposed or x.addend) and x.dtype == np.float32]
        reading: dict[str, list[Layer]] = {}
        for layer in layers:
            reading.setdefault(layer.input, []).append(layer)
        writing = {layer.output: layer for layer in layers}
        found = {name: _boundary(model, state, name, readers, writing) for name, readers in reading.items()}
        boundaries = [x for x in found.values() if x]
        for name in (name for name, boundary in found.items() if not boundary):
            yield Skip(reading[name][0].name, "its input comes from a node that a scale can't pass")
        for boundary, peaks in zip(boundaries, self._peaks(model.graph, boundaries), strict=True):
            names, usual = [layer.name for layer in boundary.readers], np.median(peaks[peaks > 0]) if peaks.any() else 1
            if np.isfinite(peaks).all() and peaks.max() > usual * (_WORTH_A_NODE if boundary.others else _UNEVEN):
                # A dense layer's rows mix the channels, so it takes half of the spread. A depthwise one takes it all.
                power = 1 if all(x.groups == x.inputs for x in boundary.readers) else 0.5
                scales = (usual / np.maximum(peaks, min(peaks.max() / _MOST_SPREAD, usual))) ** power
                yield Match(names, partial(_equalize, state, boundary, scales.astype(np.float32)))
            else:
                yield Skip(names[0], "the channels that it reads are alike already")

    def _peaks(self, graph: Graph, boundaries: Sequence[_Boundary]) -> list[Array]:
        """The largest size that each channel reaches."""
        if not boundaries:
            return []
        session = Session(graph, [boundary.tensors[0] for boundary in boundaries])

        def peaks(feed: Feed) -> list[Array]:
            values = session(feed)
            moved = (np.moveaxis(values[x.tensors[0]], 1 if x.readers[0].is_conv else -1, 0) for x in boundaries)
            return [np.abs(x).max(tuple(range(1, x.ndim)), initial=0) for x in moved]

        return [np.max(each, 0) for each in zip(*parallel(peaks, self._samples), strict=True)]


def _boundary(
    model: ModelAnalysis, state: RewriteState, name: str, readers: list[Layer], writing: dict[str, Layer]
) -> _Boundary | None:
    graph, is_conv, tensors = model.graph, readers[0].is_conv, [name]
    own = {layer.nodes[0] for layer in readers}
    others = [node for node in graph.readers(name) if node not in own and node.op != "Shape"]
    if name in graph.outputs or any(layer.is_conv != is_conv for layer in readers):
        return None
    while (node := graph.producers.get(tensors[-1])) and node.op in _HOMOGENEOUS and graph.only_reader(node.inputs[0]):
        if node.op in POOLING and not is_conv:
            return None
        tensors.append(node.inputs[0])
    if (writer := writing.get(tensors[-1])) and writer.is_conv == is_conv and not others:
        return _Boundary(tensors, readers, others, partial(_scale_outputs, state, writer.name))
    if node and not is_conv and all(x.op == "Add" for x in others):
        places = _gain_and_shift(graph, node, readers[0].inputs)
        if places and all(model.allows(owner.name) for owner, _ in places):
            return _Boundary(tensors, readers, others, partial(_scale_constants, graph, places))
    return None


def _gain_and_shift(graph: Graph, node: Node, width: int) -> list[tuple[Node, int]]:
    """Where a layer normalization has its constants, as one node or as the Mul and the Add that end it."""
    places: list[tuple[Node, int]] = []
    if node.op == "LayerNormalization":
        places = [(node, index) for index in (1, 2) if node.input(index)]
    elif node.op == "Add" and (gain := graph.producers.get(node.inputs[0])) and gain.op == "Mul":
        places = [(gain, 1), (node, 1)] if graph.only_reader(gain.output) else []
    return places if all(np.shape(graph.constant(x.inputs[i])) == (width,) for x, i in places) else []  # type: ignore[arg-type]


def _scale_constants(graph: Graph, places: Sequence[tuple[Node, int]], scales: Array) -> None:
    for owner, index in places:
        node = graph.producers[owner.output]
        value = np.asarray(graph.constant(node.inputs[index])) * scales
        graph.add(node.with_input(index, graph.store(node.inputs[index], value)))


def _scale_outputs(state: RewriteState, name: str, scales: Array) -> None:
    layer = state.layers[name]
    state.update(name, layer.weight * scales[:, None], None if layer.bias is None else layer.bias * scales)


def _equalize(state: RewriteState, boundary: _Boundary, scales: Array) -> None:
    graph, name = state.graph, boundary.tensors[0]
    boundary.scale_source(scales)
    graph.forget_shapes(boundary.tensors)
    for layer in (state.layers[reader.name] for reader in boundary.readers):
        weight = layer.weight.reshape(layer.groups, -1, layer.inputs // layer.groups) / scales.reshape(
            layer.groups, 1, -1
        )
        state.update(layer.name, weight.reshape(layer.weight.shape), layer.bias)
    if boundary.others:
        restored = graph.emit("Mul", [name, 1 / scales], f"{name}/restored")
        graph.rewire([graph.producers[other.output] for other in boundary.others], name, restored)
