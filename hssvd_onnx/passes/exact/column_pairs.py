"""Two neighbouring columns of a narrow tensor as the channels of one, between its writer and its strided readers.

An NPU computes 32 output channels at a time, so a layer with 16 wastes half of the array. Paired, it fills the array
at half as many positions, and a reader with a stride of 2 finds each pair where it needs it.
"""

from dataclasses import replace

import numpy as np

from hssvd_onnx.analysis.channel_groups import ChannelGroup, find_channel_groups
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.operators import ELEMENTWISE
from hssvd_onnx.graph.trace import fixed_size
from hssvd_onnx.passes.exact.thin_convolutions import LEAST_GAIN, fastest_split, is_plain


def pair_columns(analysis: ModelAnalysis) -> list[str]:
    changed: list[str] = []
    for group in list(find_channel_groups(analysis.graph, analysis.trace, analysis.layers, analysis.frozen)):
        layers = [*group.writers, *group.readers]
        if not _is_pairable(analysis, group) or any(layer.name in changed for layer in layers):
            continue
        columns = analysis.trace.shapes[layers[0].output][3]
        paired = [_writer(layers[0]), *(_reader(x, columns, analysis.trace.shapes[x.output][3]) for x in group.readers)]
        before, after = (
            sum(_time(analysis, *pair) for pair in zip(layers, side, strict=True)) for side in (layers, paired)
        )
        if after * LEAST_GAIN < before and min(layer.geometry.after[1] for layer in paired) >= 0:
            if fixed_size(analysis.graph, layers[0].output, 3) != columns:  # an odd width would lose a column
                continue
            analysis.graph.forget_shapes(node.output for node in (*layers[0].nodes, *group.between))
            for layer in paired:
                layer.rewrite(analysis.graph, [layer.factor])
            changed += [layer.name for layer in layers]
    return changed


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
