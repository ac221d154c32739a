"""Recognising `softmax(Q Kᵀ) V` by what its nodes do to the channels, not by how an exporter arranged them.

Channel numbers are pushed through the reshapes, transposes and splits between each layer and its product, which shows
where every head ends up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.constants import evaluate
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import (
    ARITHMETIC,
    SELECTING,
    VIEWS,
)
from hssvd_onnx.graph.resizing import hide_resize, resized
from hssvd_onnx.graph.trace import Trace

SHAPING = {"Reshape", "Expand"}
_VIEWS = (VIEWS - {"Flatten"}) | {"Cast"}
_LAYOUT = {*_VIEWS, *SELECTING, "Transpose", "Expand"}
_MASKING = {*_VIEWS, *ARITHMETIC, "Where", "Max"}
_MASKED = -1e4
"""A score this low has no share of the softmax, however the others are shifted."""


@dataclass(frozen=True)
class Path:
    """The nodes between a layer and an attention product, in the order in which they run."""

    layer: Layer
    nodes: tuple[Node, ...]
    channels: dict[str, Array]
    """For each tensor on the way, a number for every element, which modulo the head size is its place in its head."""

    @property
    def end(self) -> Array:
        return list(self.channels.values())[-1]

    @property
    def selects(self) -> bool:
        """Whether it takes a part of its layer's channels, as from a fused projection."""
        fewer = len(np.unique(self.end)) < len(np.unique(next(iter(self.channels.values()))))
        return fewer or any(node.op in ("Split", "Slice") for node in self.nodes)

    def is_private(self, graph: Graph) -> bool:
        """Whether nothing else reads the values on the way."""
        readers = ([node for node in graph.readers(name) if node.op != "Shape"] for name in self.channels)
        return all(len(nodes) == 1 for nodes in readers) and not self.channels.keys() & set(graph.outputs)

    def resize(self, graph: Graph, trace: Trace, sizes: dict[str, dict[int, int]]) -> None:
        """Give each tensor on the way new sizes along some axes."""
        for name, new in sizes.items():
            hide_resize(graph, name, trace.shapes[name], tuple(new))
        for node in self.nodes:
            if node.op in SHAPING:
                graph.add(
                    resized(graph, node, trace.shapes[node.output], trace.shapes[node.inputs[1]], sizes[node.output])
                )

    def head_axes(self, size: int) -> dict[str, int] | None:
        """For each tensor, the one axis that runs through a head of this size."""
        axes = {name: varying(channels % size) for name, channels in self.channels.items()}
        whole = all(len(found) == 1 and self.channels[name].shape[found[0]] % size == 0 for name, found in axes.items())
        return {name: found[0] for name, found in axes.items()} if whole else None


@dataclass(frozen=True)
class Attention:
    """Each side is a path, or the reason why it isn't one."""

    softmax: Node
    scores: Node
    context: Node
    query: Path | str
    key: Path | str
    value: Path | str
    output: Path | str


def varying(array: Array) -> list[int]:
    return [axis for axis in range(array.ndim) if (array != array.take([0], axis)).any()]


def find_attention(graph: Graph, trace: Trace, layers: Sequence[Layer]) -> Iterator[Attention]:
    linear = [
        layer for layer in layers if not layer.is_conv and not (layer.transposed or layer.addend or layer.is_separate)
    ]
    writing, reading = {layer.output: layer for layer in linear}, {layer.nodes[0]: layer for layer in linear}
    for softmax in graph.nodes:
        if softmax.op != "Softmax" or softmax.output not in trace.live:
            continue
        last = softmax.attributes.get("axis", -1 if graph.opset >= 13 else 1) in (
            -1,
            len(trace.shapes[softmax.output]) - 1,
        )
        scores, context = _product_before(graph, trace, softmax), _product_after(graph, trace, softmax)
        if last and scores and context:
            sides = (_path_from(graph, trace, name, writing) for name in (*scores.inputs, context.inputs[1]))
            query, key, value = sides
            yield Attention(softmax, scores, context, query, key, value, _path_to(graph, trace, context, reading))


def _product_before(graph: Graph, trace: Trace, softmax: Node) -> Node | None:
    size, names = np.prod(trace.shapes[softmax.output]), [softmax.inputs[0]]
    for name in names:
        node = graph.producers.get(name)
        if node and node.op == "MatMul" and trace.live.issuperset(node.inputs):
            return node
        if node and node.op in _MASKING:
            names += [x for x in node.reads if x in trace.live and np.prod(trace.shapes[x]) == size and x not in names]
    return None


def ignores_shifts(graph: Graph, trace: Trace, attention: Attention) -> bool:
    """Whether adding one number to all of a query's scores leaves the softmax as it was."""
    shifted = {attention.scores.output}
    for node in graph.upstream(attention.softmax.inputs, shifted):
        if not shifted.intersection(node.reads) or node.op == "Shape":
            continue
        others = [name for name in node.inputs[node.op == "Where" :] if name not in shifted]
        if node.op in ("Mul", "Div"):
            is_kept = node.inputs[-1] in others or node.op == "Mul"
            is_kept &= len(others) == 1 and trace.shapes[others[0]][-1:] in ((), (1,))
        elif node.op in ("Where", "Max"):
            is_kept = all(
                x in trace.values and x not in trace.live and trace.values[x].max() <= _MASKED for x in others
            )
        else:
            is_kept = node.op in (*_VIEWS, "Add", "Sub")
        if not is_kept:
            return False
        shifted.add(node.output)
    return True


def _product_after(graph: Graph, trace: Trace, softmax: Node) -> Node | None:
    names = [softmax.output]
    for name in names:
        for node in graph.readers(name):
            if node.op == "MatMul" and node.inputs[0] == name and node.inputs[1] in trace.live:
                return node
            if node.op in _MASKING and node.output not in names:
                names.append(node.output)
    return None


def carried(node: Node, trace: Trace) -> str:
    """The input whose values a node only moves or scales."""
    live = [name for name in node.reads if name in trace.live]
    if len(live) != 1 or not all(name in trace.values for name in node.reads if name not in live):
        return ""
    if node.op in _LAYOUT:
        return live[0] if live[0] == node.inputs[0] else ""
    scales = len(node.reads) == 2 and all(trace.values[name].size == 1 for name in node.reads if name not in live)
    return live[0] if scales and (node.op == "Mul" or (node.op == "Div" and live[0] == node.inputs[0])) else ""


def _follow(
    graph: Graph, trace: Trace, start: str, numbers: Array, steps: Sequence[tuple[Node, str]]
) -> dict[str, Array]:
    channels = {start: numbers}
    for node, output in steps:
        if node.op in ("Transpose", "Expand", *SELECTING):
            operands = {name: trace.values[name] for name in node.reads[1:]} | {node.inputs[0]: numbers}
            numbers = evaluate(node, operands, graph.opset)[node.outputs.index(output)]
        channels[output] = numbers = numbers.reshape(trace.shapes[output])
    return channels


def _path_from(graph: Graph, trace: Trace, name: str, writing: dict[str, Layer]) -> Path | str:
    steps: list[tuple[Node, str]] = []
    while name not in writing:
        node = graph.producers.get(name)
        if node is None or not carried(node, trace):
            return _obstacle(node)
        steps.insert(0, (node, name))
        name = carried(node, trace)
    layer = writing[name]
    numbers = np.broadcast_to(np.arange(layer.outputs, dtype=np.int32), trace.shapes[name])
    return Path(layer, tuple(node for node, _ in steps), _follow(graph, trace, name, numbers, steps))


def _path_to(graph: Graph, trace: Trace, context: Node, reading: dict[Node, Layer]) -> Path | str:
    steps, name = [], context.output
    while True:
        readers = [node for node in graph.readers(name) if node.op != "Shape"]
        if len(readers) == 1 and readers[0] in reading:
            break
        if len(readers) != 1 or readers[0].op in SELECTING or not carried(readers[0], trace):
            return "its heads don't go straight to a projection"
        name = readers[0].output
        steps.append((readers[0], name))
    *heads, tokens, size = trace.shapes[context.output]
    numbers = np.arange(int(np.prod(heads)) * size, dtype=np.int32).reshape(*heads, 1, size).repeat(tokens, -2)
    return Path(
        reading[readers[0]], tuple(node for node, _ in steps), _follow(graph, trace, context.output, numbers, steps)
    )


def _obstacle(node: Node | None) -> str:
    if node is None or node.op == "Concat":
        return "a cache fixes the size of its heads"
    if node.op == "Add" or "Rotary" in node.op:
        return "a position embedding acts within its heads"
    return f"its heads pass through {node.op}"
