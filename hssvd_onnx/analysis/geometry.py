"""The geometry of a convolution: which inputs each output position reads."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from hssvd_onnx.arrays import Array, Shape
from hssvd_onnx.graph.node import Node


@dataclass(frozen=True)
class ConvGeometry:
    """With no axes, it is the window of a matrix product."""

    kernel: Shape = ()
    strides: Shape = ()
    dilations: Shape = ()
    before: Shape = ()
    after: Shape = ()
    same: str = ""
    """SAME_UPPER or SAME_LOWER, where the padding depends on the input's size."""
    extra: Shape = ()
    """Only for a transposed convolution: its output padding. It reads its input as if spread out by the strides."""

    @classmethod
    def of(cls, node: Node, kernel: Shape) -> "ConvGeometry":
        rank, get = len(kernel), node.attributes.get
        mode = get("auto_pad", "NOTSET")
        pads = tuple(get("pads", [0] * 2 * rank) if mode in ("NOTSET", "") else [0] * 2 * rank)
        strides, dilations = (tuple(get(name, [1] * rank)) for name in ("strides", "dilations"))
        extra = tuple(get("output_padding", [0] * rank)) if node.op == "ConvTranspose" else ()
        return cls(kernel, strides, dilations, pads[:rank], pads[rank:], mode if mode.startswith("SAME") else "", extra)

    @property
    def axes(self) -> Shape:
        return tuple(range(len(self.kernel)))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def pads(self) -> bool:
        return bool(self.extra) or any(self.before + self.after) or (bool(self.same) and self.taps > 1)

    def along(self, axes: Shape) -> "ConvGeometry":
        """The window that acts on `axes` as this one does, and leaves the others as they are."""

        def keep(values: Shape, neutral: int) -> Shape:
            return tuple(value if axis in axes else neutral for axis, value in enumerate(values))

        kernel, strides, dilations = (keep(values, 1) for values in (self.kernel, self.strides, self.dilations))
        ends = (self.same, keep(self.extra, 0)) if axes else ("", ())
        return ConvGeometry(kernel, strides, dilations, keep(self.before, 0), keep(self.after, 0), *ends)

    def attributes(self) -> dict[str, Any]:
        return {
            "kernel_shape": self.kernel,
            "strides": self.strides,
            "dilations": self.dilations,
            "pads": None if self.same else self.before + self.after,
            "auto_pad": self.same or None,
            "output_padding": self.extra or None,
        }

    def padding(self, sizes: Shape) -> list[tuple[int, int]]:
        if not self.same:
            return list(zip(self.before, self.after, strict=True))
        pads = []
        for size, extent, stride in zip(sizes, self._extents, self.strides, strict=True):
            total = max((-(-size // stride) - 1) * stride + extent - size, 0)
            first = total // 2 if self.same == "SAME_UPPER" else total - total // 2
            pads.append((first, total - first))
        return pads

    def output_sizes(self, sizes: Shape) -> Shape:
        if self.extra:
            return self._direct.output_sizes(self._spread(sizes))
        spans = zip(sizes, self.padding(sizes), self._extents, self.strides, strict=True)
        return tuple((size + sum(pads) - extent) // stride + 1 for size, pads, extent, stride in spans)

    @property
    def crops(self) -> bool:
        """Whether a transposed convolution cuts more from its output than its kernel adds."""
        return bool(self.extra) and min(self._direct.before + self._direct.after) < 0

    @property
    def _direct(self) -> "ConvGeometry":
        """The convolution that a transposed one is, on its spread input and with its kernel flipped."""
        spans = np.array(self._extents) - 1
        before, after = (tuple(side.tolist()) for side in (spans - self.before, spans - self.after + self.extra))
        return ConvGeometry(self.kernel, (1,) * len(spans), self.dilations, before, after)

    def _spread(self, sizes: Shape) -> Shape:
        return tuple((size - 1) * stride + 1 for size, stride in zip(sizes, self.strides, strict=True))

    def _flipped(self, weight: Array) -> Array:
        return np.flip(weight.swapaxes(0, 1), tuple(range(2, weight.ndim))) if self.extra else weight

    @property
    def _extents(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.kernel, self.dilations, strict=True)]

    def from_onnx(self, weight: Array) -> Array:
        """`[outputs, channels, *kernel]` as a matrix whose columns run over the reversed kernel, then channels."""
        weight = self._flipped(weight)
        return weight.transpose(0, *range(weight.ndim - 1, 0, -1)).reshape(len(weight), -1)

    def to_onnx(self, matrix: Array) -> Array:
        weight = matrix.reshape(len(matrix), *self.kernel[::-1], -1)
        return self._flipped(weight.transpose(0, *range(weight.ndim - 1, 0, -1)))

    def patches(self, x: Array, at: Array) -> Array:
        """The patches of `x [batch, channels, *sizes]` at flat output positions, laid out as `from_onnx` columns."""
        batch, channels, sizes = x.shape[0], x.shape[1], x.shape[2:]
        if self.extra:
            spread = np.zeros((batch, channels, *self._spread(sizes)), np.float32)
            spread[(slice(None), slice(None), *(slice(None, None, stride) for stride in self.strides))] = x
            return self._direct.patches(spread, at)
        spans = list(zip(sizes, self.padding(sizes), strict=True))
        padded = np.zeros((batch, *(size + sum(pads) for size, pads in spans), channels), np.float32)
        padded[(slice(None), *(slice(pads[0], pads[0] + size) for size, pads in spans))] = np.moveaxis(x, 1, -1)
        grid, steps = (batch, *self.output_sizes(sizes)), np.array(padded.strides[1:-1])
        view = as_strided(
            padded,
            (*grid, *self.kernel[::-1], channels),
            (padded.strides[0], *(steps * self.strides), *(steps * self.dilations)[::-1], padded.strides[-1]),
        )
        return view[np.unravel_index(at, grid)].reshape(len(at), self.taps * channels)
