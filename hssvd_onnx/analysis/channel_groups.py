"""Hidden channels: those that run from some layers to others through nodes that treat each channel alone."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import (
    ELEMENTWISE,
    POOLING,
)
from hssvd_onnx.graph.resizing import hide_resize
from hssvd_onnx.graph.trace import Trace

_PER_CHANNEL = {"BatchNormalization", "InstanceNormalization"}


@dataclass(frozen=True)
class ChannelGroup:
    writers: tuple[Layer, ...]
    readers: tuple[Layer, ...]
    """They all read the same tensor."""
    between: tuple[Node, ...]
    trace: Trace

    @property
    def width(self) -> int:
        return self.writers[0].outputs

    def keep(self, graph: Graph, kept: Array) -> None:
        """Drop all other channels from the nodes between the layers."""
        shapes = self.trace.shapes
        axis = channel_axis(self.writers[0], self.trace)
        for name in (*(layer.output for layer in self.writers), *(node.output for node in self.between)):
            hide_resize(graph, name, shapes[name], (len(shapes[name]) + axis,))
        for node in self.between:
            keep_constants(graph, node, kept, axis)


def keep_constants(graph: Graph, node: Node, kept: Array, axis: int) -> None:
    """Narrow the constants of a node that treats each channel alone. It may have been narrowed before."""
    node, along = graph.producers[node.output], 0 if node.op in ("Conv", *_PER_CHANNEL) else axis
    inputs = list(node.inputs)
    for index, name in enumerate(inputs):
        if name and (value := graph.constant(name)) is not None and spans(value.shape, along):
            inputs[index] = graph.store(name, np.take(value, kept, along))
    graph.add(node.edited(inputs, group=len(kept) if node.op == "Conv" else None))


def find_channel_groups(
    graph: Graph, trace: Trace, layers: Sequence[Layer], frozen: Sequence[Layer] = ()
) -> Iterator[ChannelGroup]:
    """`frozen` depthwise layers may not be changed, so nothing passes through them."""
    plain = [layer for layer in layers if layer.groups == 1 and not layer.is_separate]
    writing = {layer.output: layer for layer in plain if not layer.addend}
    reading = {layer.nodes[0]: layer for layer in plain if not layer.transposed}
    barred = {layer.nodes[0] for layer in frozen}
    for start in dict.fromkeys(layer.input for layer in reading.values()):
        if (group := _grow(graph, trace, start, writing, reading)) and barred.isdisjoint(group.between):
            yield group


def _grow(
    graph: Graph, trace: Trace, start: str, writing: dict[str, Layer], reading: dict[Node, Layer]
) -> ChannelGroup | None:
    readers = tuple(reading[node] for node in graph.readers(start) if node in reading)
    axis, width = channel_axis(readers[0], trace), readers[0].inputs
    tensors, writers, between = [start], [], []
    for name in tensors:
        node = graph.producers.get(name)
        if name != start and any(reader in reading for reader in graph.readers(name)):
            return None  # it could not be closed, and a residual stream would be followed all the way back
        if name in writing:
            writers.append(writing[name])
        elif node and is_channelwise(graph, trace, node, axis, width):
            between.append(node)
            tensors += [read for read in node.reads if read in trace.live and read not in tensors]
        else:
            return None
    inside = {*between, *(layer.nodes[0] for layer in readers)}
    closed = all(
        name not in graph.outputs and all(node in inside or node.op == "Shape" for node in graph.readers(name))
        for name in tensors
    )
    aligned = all(channel_axis(layer, trace) == axis for layer in (*writers, *readers))
    if closed and aligned and all(layer.outputs == width for layer in writers) and not any(x.addend for x in readers):
        return ChannelGroup(tuple(writers), readers, tuple(between), trace)
    return None


def channel_axis(layer: Layer, trace: Trace) -> int:
    """The axis of a layer's channels, counted from the end as broadcasting does."""
    return 1 - len(trace.shapes[layer.output]) if layer.is_conv else -1


def spans(shape: Sequence[int], axis: int) -> bool:
    return len(shape) >= max(-axis, 1) and shape[axis] > 1


def is_channelwise(graph: Graph, trace: Trace, node: Node, axis: int, width: int) -> bool:
    if len(list(filter(graph.readers, node.outputs))) > 1 or not all(name in trace.shapes for name in node.reads):
        return False
    second = len(trace.shapes[node.output]) + axis == 1
    fixed = [name for name in node.reads if name not in trace.live]
    if node.op in ELEMENTWISE:
        return all(graph.is_constant(name) or not spans(trace.shapes[name], axis) for name in fixed)
    if node.op == "Conv" and not node.attributes.get("group") == width == trace.shapes[node.inputs[0]][1]:
        return False
    constant = len(fixed) == len(node.reads) - 1 and all(map(graph.is_constant, fixed))
    return second and constant and node.op in ("Conv", *_PER_CHANNEL, *POOLING)
