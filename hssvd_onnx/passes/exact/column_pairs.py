"""Two neighbouring columns of a narrow tensor as the channels of one, between its writer and its strided readers.

An NPU computes 32 output channels at a time, so a layer with 16 wastes half of the array. Paired, it fills the array
at half as many positions, and a reader with a stride of 2 finds each pair where it needs it.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.channel_groups import ChannelGroup, find_channel_groups
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.operators import ELEMENTWISE
from hssvd_onnx.graph.trace import fixed_size
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.passes.exact.thin_convolutions import LEAST_GAIN, fastest_split, is_plain


class PairColumns(ExactPass):
    """Let a layer with few channels write two columns at once, where its readers have a stride of 2."""

    name = "pair_columns"

    def find(self, model: ModelAnalysis) -> Edits:
        taken: set[str] = set()
        for group in list(find_channel_groups(model.graph, model.trace, model.layers, model.frozen)):
            names = [layer.name for layer in (*group.writers, *group.readers)]
            paired = _paired(model, group) if taken.isdisjoint(names) else "it is already part of a pair"
            if isinstance(paired, str):
                yield Skip(names[0], paired)
            else:
                taken.update(names)
                yield Match(names, partial(_pair, model.graph, group, paired))


def _paired(model: ModelAnalysis, group: ChannelGroup) -> list[Layer] | str:
    """The writer and the readers as they would be, or the reason to leave them."""
    if not _is_pairable(model, group):
        return "it isn't a plain convolution whose readers all have a stride of 2"
    layers, shapes = [*group.writers, *group.readers], model.trace.shapes
    columns = shapes[layers[0].output][3]
    paired = [_writer(layers[0]), *(_reader(x, columns, shapes[x.output][3]) for x in group.readers)]
    before, after = (sum(_time(model, *pair) for pair in zip(layers, side, strict=True)) for side in (layers, paired))
    if after * LEAST_GAIN >= before:
        return "it would be no faster on this target"
    if min(layer.geometry.after[1] for layer in paired) < 0:
        return "a reader leaves out the last columns"
    if fixed_size(model.graph, layers[0].output, 3) != columns:
        return "its width is dynamic, and an odd one would lose a column"
    return paired


def _pair(graph: Graph, group: ChannelGroup, paired: list[Layer]) -> None:
    graph.forget_shapes(node.output for node in (*group.writers[0].nodes, *group.between))
    for layer in paired:
        layer.rewrite(graph, [layer.factor])


def _is_pairable(analysis: ModelAnalysis, group: ChannelGroup) -> bool:
    trace, writer = analysis.trace, group.writers[0]
    tensors = [writer.output, *(node.output for node in group.between)]
    constants = (name for node in group.between for name in node.reads if name not in trace.live)
    return (
        len(group.writers) == 1
        and all(map(is_plain, (writer, *group.readers)))
        and trace.shapes[writer.output][3] % 2 == 0
        and all(reader.geometry.strides[1] == 2 for reader in group.readers)
        and all(node.op in ELEMENTWISE for node in group.between)
        and all(np.prod(trace.shapes[name]) == 1 for name in constants)
        and not any(node.op == "Shape" for name in tensors for node in analysis.graph.readers(name))
    )


def _writer(layer: Layer) -> Layer:
    (high, wide), (down, across) = layer.geometry.kernel, layer.geometry.strides
    kernel = layer.weight.reshape(layer.outputs, wide, -1)
    weight = np.concatenate([np.pad(kernel, [(0, 0), pads, (0, 0)]) for pads in ((0, across), (across, 0))])
    geometry = replace(layer.geometry, kernel=(high, wide + across), strides=(down, 2 * across))
    bias = None if layer.bias is None else np.tile(layer.bias, 2)
    return replace(layer, weight=weight.reshape(len(weight), -1), bias=bias, geometry=geometry)


def _reader(layer: Layer, columns: int, written: int) -> Layer:
    old = layer.geometry
    (high, wide), lead = old.kernel, old.before[1] % 2
    pairs, before = -(-(wide + lead) // 2), (old.before[1] + lead) // 2
    kernel = np.pad(layer.weight.reshape(layer.outputs, wide, -1), [(0, 0), (lead, 2 * pairs - wide - lead), (0, 0)])
    weight = kernel.reshape(layer.outputs, pairs, 2, high, -1).swapaxes(2, 3).reshape(layer.outputs, -1)
    after = written - 1 + pairs - before - columns // 2
    geometry = replace(
        old,
        kernel=(high, pairs),
        strides=(old.strides[0], 1),
        before=(old.before[0], before),
        after=(old.after[0], after),
    )
    return replace(layer, weight=weight, geometry=geometry)


def _time(analysis: ModelAnalysis, old: Layer, new: Layer) -> float:
    """The time of a layer as it was or as it would be, once its kernel has been rearranged if that pays."""
    op, (high, wide) = analysis.op(old), analysis.trace.shapes[old.input][2:]
    fewer_read, fewer_written = new.inputs // old.inputs, new.outputs // old.outputs
    op = replace(op, inputs=new.inputs, outputs=new.outputs, kernel=new.geometry.kernel)
    op = replace(op, positions=op.positions // fewer_written, input_positions=op.input_positions // fewer_read)
    return min(
        float(analysis.target.time(op)), fastest_split(analysis, op, new.geometry, (high, wide // fewer_read))[0]
    )
