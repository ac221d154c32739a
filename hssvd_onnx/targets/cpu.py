"""One core of a desktop CPU under onnxruntime. Only the ratios of these times matter."""

import math

import numpy as np

from hssvd_onnx.arrays import Count
from hssvd_onnx.graph.operators import (
    VIEWS,
)
from hssvd_onnx.targets.base import Capabilities, Op

_LANES = 16
_MACS_PER_US = 100e3
_VALUES_PER_US = 12e3
_WEIGHTS_PER_US = 16e3
_NODE_US = 2.0
_CELL_US = 10.0
"""A native cell takes as long to set up as the nodes of one step that is spelled out."""
_FUSED = {"Relu", "Clip", "LeakyRelu", "BatchNormalization"}


_CONVERSION_VALUES_PER_US = 5e3
_INT8_MACS_PER_US = 380e3
_LEAST_LIFTED = 16_000
"""With fewer weights, the changes of layout cost more than a blocked kernel saves."""


class Cpu:
    """Nodes are in float32 unless they say otherwise. `benchmarks/fit_cpu.py` checks these times."""

    name, rounding, head_step = "cpu", 0.0, 4
    capabilities = Capabilities(is_this_machine=True, pads_channels=False, stores_folded_weights=False)

    def time(self, op: Op) -> Count:
        if op.op_type in VIEWS or (op.fused and op.op_type in _FUSED):
            return 0 * op.outputs
        if op.kind == "lookup":
            return _NODE_US + op.outputs * op.positions / _VALUES_PER_US
        if op.op_type == "QuantizeLinear":  # the two precisions also lay a map out differently
            return _NODE_US + _moved(op) / _CONVERSION_VALUES_PER_US
        if op.kind in ("elementwise", "layout"):
            return _NODE_US / 2 + _moved(op) / _VALUES_PER_US / (2 if op.precision == "i8" else 1)
        return sum(self.terms(op)) + _CELL_US * (op.kind == "recurrent")

    def terms(self, op: Op) -> list[Count]:
        """A product's time in parts: the node itself, arithmetic, moving activations and reading weights."""
        # Kernels fill whole vectors of outputs, and a convolution's blocked layout pads its inputs too.
        inputs, outputs = op.inputs // op.groups, op.outputs // op.groups
        readings = np.maximum(op.positions / 2, 1) if op.kind == "recurrent" else 1  # once a step, from a near cache
        weights = readings * inputs * op.outputs * op.taps * (op.kind != "product") / _WEIGHTS_PER_US
        depthwise = (inputs == 1) & (outputs == 1)
        if op.precision == "i8":
            return [1.5 * _NODE_US, _int8_arithmetic(op, depthwise), _int8_traffic(op), weights / 4]
        if op.kind == "conv":
            inputs = np.where(inputs < _LANES, inputs * 1.5, _padded(inputs))
        positions = op.positions
        if _is_short(op):  # unless it is lifted to a map, positions are what fills the vectors
            positions = np.where(suits_one_row(op), positions, _LANES)
        macs = np.where(depthwise, 4, inputs * _padded(outputs)) * op.groups * op.taps * positions
        return [_NODE_US, macs / _MACS_PER_US, _moved(op) / _VALUES_PER_US, weights]

    def rank_step(self, channels: int) -> int:
        return 1 if channels <= 12 else 4 if channels <= 128 else _LANES

    def runs(self, op_type: str) -> bool:
        return True


def suits_one_row(op: Op) -> Count:
    """Whether a convolution along one axis is faster as one over a map. The blocked kernels need inputs in fours."""
    is_blocked = (op.inputs < _LANES // 2) | (op.inputs % 4 == 0)
    return _is_short(op) & is_blocked & (op.inputs * op.outputs * op.taps >= _LEAST_LIFTED)


def _is_short(op: Op) -> bool:
    is_dense = op.kind == "conv" and len(op.kernel) == 1 and np.all(op.groups == 1)
    return bool(is_dense and np.all((op.positions > 1) & (op.positions <= _LANES // 2)))


def _int8_arithmetic(op: Op, depthwise: Count) -> Count:
    """The fast kernels need inputs in fours, and depthwise channels in sixteens. Others gather each patch first."""
    inputs, outputs = op.inputs // op.groups, op.outputs // op.groups
    dense = inputs * _padded(outputs) * op.groups * op.taps / _INT8_MACS_PER_US
    gathering = (
        0.01 * math.prod(op.kernel[:-1]) * op.groups * ((inputs % 4 > 0) | (op.groups > 1)) if op.taps > 1 else 0
    )
    by_channel = op.taps * (0.001 + op.outputs / np.where(op.outputs % _LANES, 8e3, 40e3))
    return op.positions * np.where(depthwise, by_channel, dense + gathering)


def _int8_traffic(op: Op) -> Count:
    """A convolution reads and writes bytes. A product reads floats, finds their range, and writes floats."""
    read, written = op.inputs * op.input_positions, op.outputs * op.positions
    return (read / 6 + written if op.kind == "conv" else 2 * (read + written)) / _VALUES_PER_US


def _moved(op: Op) -> Count:
    return op.inputs * op.input_positions + op.outputs * op.positions


def _padded(channels: Count) -> Count:
    return -(-channels // _LANES) * _LANES
