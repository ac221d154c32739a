"""The contract between passes, which say what shapes they would emit, and targets, which price them."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from hssvd_onnx.arrays import Count, Shape

Kind = Literal["conv", "linear", "product", "recurrent", "elementwise", "layout", "lookup"]
Precision = Literal["i8", "fp"]
INT8_NOISE = 2e-4
"""Rounding to 255 steps across about twelve standard deviations adds `(12/255)² / 12` of the variance."""


@dataclass(frozen=True)
class Op:
    """The shape of one node. Its channels and positions may be arrays, to price many options at once.

    conv, linear: a product with a weight. product: one between two activations, with a group for each head.
    recurrent: one direction of a native LSTM or GRU, as a product from `[x, h]` to its gates at every step.
    elementwise: arithmetic, pooling or normalisation. layout: moves data. lookup: rows of a table of `inputs` rows.
    """

    kind: Kind
    inputs: Count
    outputs: Count
    positions: Count
    """Pixels, tokens or steps in the output, batch included."""
    input_positions: Count
    kernel: Shape = ()
    groups: Count = 1
    op_type: str = ""
    """The ONNX operator of an elementwise, layout or recurrent node."""
    activation: str = ""
    """What follows a conv or linear node: relu, clip, leaky, silu, gelu, hardswish, mish, sigmoid, tanh, or nothing."""
    residual: bool = False
    """A product whose result is added to a tensor that is already there."""
    fused: bool = False
    """An elementwise node that is the bias, residual sum or activation of the product before it."""
    tied: bool = False
    """Its weight is counted with another node's."""
    repeats: Count = 1
    """How often it runs, as in an unrolled cell."""
    copies: int = 1
    """How many weights of this shape those runs read."""
    stored: Count = None
    """The values that the file holds for its weight, where that is rebuilt from fewer."""
    attention_macs: int = 0
    """Those of the products between heads, in a node that also holds their projections."""
    precision: Precision | None = None
    """What it computes in, where that isn't the target's usual type."""

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def weights(self) -> Count:
        return self._matrix * self.copies * (self.kind != "product" and not self.tied)

    @property
    def macs(self) -> Count:
        return self._matrix * self.positions * self.repeats * (self.kind != "lookup") + self.attention_macs

    @property
    def _matrix(self) -> Count:
        return self.inputs // self.groups * self.outputs * self.taps * (self.kind not in ("elementwise", "layout"))


@dataclass(frozen=True)
class Capabilities:
    """What the optimizer may assume of a target, besides its times. The defaults describe an NPU."""

    is_this_machine: bool = False
    """Whether onnxruntime on this machine is the target, so that times are measured and not estimated."""
    pads_channels: bool = True
    """Whether a layer with few channels wastes its lanes, so that it pays to move pixels into channels."""
    stores_folded_weights: bool = True
    """Whether its compiler multiplies out the factors of a weight, so that they don't shrink the deployed file."""


@runtime_checkable
class Target(Protocol):
    """Where the model will run. It may also have `capabilities`."""

    @property
    def name(self) -> str: ...

    @property
    def rounding(self) -> float:
        """The relative noise power that storing one more activation adds: 0 in floating point."""

    @property
    def head_step(self) -> int:
        """The spacing of the attention head sizes worth offering."""

    def time(self, op: Op) -> Count:
        """Estimated microseconds for one run, with the shape of `op.inputs` and `op.outputs` broadcast together."""

    def rank_step(self, channels: int) -> int:
        """The spacing of the ranks and widths worth offering for a layer this wide."""

    def runs(self, op_type: str) -> bool:
        """Whether a rewrite may add this operator."""


def capabilities(target: Target) -> Capabilities:
    return getattr(target, "capabilities", Capabilities())
