"""`Conv(x) = Conv′(gather(x))`: move part of a thin convolution's kernel into its channels.

An NPU pads 3 input channels to 32, so it pays for every tap ten times over. A first convolution with weights of 0 and 1
gathers neighbouring pixels into channels, and the second needs that many times fewer taps. Gathering a whole axis is
the k×1, 1×k split; gathering one stride's worth is space-to-depth, which as an operator would fall to the CPU.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np

from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.targets.base import Op

_MOST_CHANNELS = 64
LEAST_GAIN = 1.05
"""Times are estimates, so a near tie isn't worth a layer."""
_Axis = tuple[int, int, int, int, int]  # taps, stride, dilation, padding before, padding after


class RearrangeThinConvolutions(ExactPass):
    """Gather neighbouring pixels into channels in front of a convolution that has few inputs."""

    name = "rearrange_thin_convolutions"

    def find(self, model: ModelAnalysis) -> Edits:
        for layer in (layer for layer in model.layers if layer.is_conv):
            if not is_plain(layer):
                yield Skip(layer.name, "it isn't a plain convolution over two axes")
                continue
            op, sizes = model.op(layer), model.trace.shapes[layer.input][2:]
            time, geometries = fastest_split(model, op, layer.geometry, sizes)
            if geometries and time * LEAST_GAIN < model.target.time(op):
                yield Match([layer.name], partial(_split, model, layer, *geometries))
            else:
                yield Skip(layer.name, "it would be no faster on this target")


def is_plain(layer: Layer) -> bool:
    geometry = layer.geometry
    plain = len(geometry.kernel) == 2 and layer.groups == max(geometry.dilations) == 1
    return plain and not (geometry.same or geometry.extra or layer.shared)


def fastest_split(
    analysis: ModelAnalysis, op: Op, geometry: ConvGeometry, sizes: tuple[int, ...]
) -> tuple[float, tuple[ConvGeometry, ConvGeometry] | None]:
    best: tuple[float, tuple[ConvGeometry, ConvGeometry] | None] = np.inf, None
    axes = zip(geometry.kernel, geometry.strides, geometry.before, geometry.after, strict=True)
    for ways in product(*(_ways(*axis) for axis in axes)):
        first, second = (ConvGeometry(*zip(*parts, strict=True)) for parts in zip(*ways, strict=True))  # type: ignore[arg-type]
        if first.taps > 1 and second.taps > 1 and (channels := op.inputs * first.taps) <= _MOST_CHANNELS:
            between = op.input_positions // int(np.prod(sizes)) * int(np.prod(first.output_sizes(sizes)))
            gather = replace(
                op, outputs=channels, positions=between, kernel=first.kernel, activation="", residual=False
            )
            rest = replace(op, inputs=channels, input_positions=between, kernel=second.kernel)
            time = float(analysis.target.time(gather) + analysis.target.time(rest))
            best = (time, (first, second)) if time < best[0] else best
    return best


def _ways(taps: int, stride: int, before: int, after: int) -> Iterator[tuple[_Axis, _Axis]]:
    """The ways to share one axis between the two convolutions."""
    yield (1, 1, 1, 0, 0), (taps, stride, 1, before, after)
    yield (taps, stride, 1, before, after), (1, 1, 1, 0, 0)
    for block in range(max(stride, 2), taps, stride):
        blocks = -(-taps // block)
        yield (block, stride, 1, before, after + blocks * block - taps), (blocks, 1, block // stride, 0, 0)


def _split(analysis: ModelAnalysis, layer: Layer, first: ConvGeometry, second: ConvGeometry) -> None:
    gathered = np.eye(first.taps * layer.inputs, dtype=np.float32)
    source = replace(layer, geometry=first).emit(
        analysis.graph, Factor(gathered, first.axes), layer.input, f"{layer.name}/factor1", last=False
    )
    # Columns run over width, height and channels. Pad each axis to whole blocks, and put the blocks first.
    (high, wide), (block_high, block_wide) = second.kernel, first.kernel
    kernel = layer.weight.reshape(layer.outputs, *layer.geometry.kernel[::-1], layer.inputs)
    padding = [(0, 0), (0, wide * block_wide - kernel.shape[1]), (0, high * block_high - kernel.shape[2]), (0, 0)]
    blocks = np.pad(kernel, padding).reshape(layer.outputs, wide, block_wide, high, block_high, layer.inputs)
    weight = blocks.swapaxes(2, 3).reshape(layer.outputs, -1)
    replace(layer, geometry=second).rewrite(analysis.graph, [Factor(weight, second.axes, layer.bias)], source)
