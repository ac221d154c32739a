"""The RK3588's NPU. Cycles are the compiler's; times are estimates from `benchmarks/fit_rk3588.py`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from hssvd_onnx.arrays import Count
from hssvd_onnx.graph.operators import VIEWS
from hssvd_onnx.targets.base import INT8_NOISE, Op

_BYTES_PER_CYCLE = 23.6
_LOOKUP_ACTIVATIONS = {"silu", "gelu", "sigmoid", "tanh", "hardswish", "mish"}
_ON_THE_CPU = {"TopK", "Equal", "Less", "Log", "ArgMax", "ArgMin", "GatherND", "GatherElements", "ScatterND", "OneHot"}
_CPU_VALUE_US, _HANDOVER_US = 6.8e-3, 30
"""The first is from one board's time for a large ReduceMax on its CPU, and the second is a guess."""


class Prices(NamedTuple):
    """In microseconds."""

    layer: float
    npu_cycle: float
    lookup: float
    ddr_cycle: float

    def of(self, npu_cycles: Count, lookups: Count, ddr_cycles: Count) -> Count:
        """Lookups overlap with the products completely, and memory traffic in part."""
        computing = np.maximum(self.npu_cycle * npu_cycles, self.lookup * lookups)
        return self.layer + np.hypot(computing, self.ddr_cycle * ddr_cycles)


PRICES = Prices(layer=6, npu_cycle=1.15e-3, lookup=5.64e-4, ddr_cycle=2.32e-3)


@dataclass(frozen=True)
class Rk3588:
    dtype: str = "i8"
    """The precision of the nodes that don't state their own."""
    cores: int = 1
    """How many of the NPU's three cores share each run."""
    name = "rk3588"
    head_step = 16

    @property
    def rounding(self) -> float:
        return INT8_NOISE if self.dtype == "i8" else 0.0

    def npu_cycles(self, op: Op) -> Count:
        """The array multiplies 32 inputs by 32 outputs a cycle in int8, and by 16 in float16.

        Where each output reads one channel, as in a depthwise layer or behind a grey image, it gives 64 outputs.
        """
        if op.op_type == "GlobalAveragePool":  # it becomes a depthwise convolution
            return 16 * op.input_positions * _blocks(op.inputs, 64)
        if op.kind not in ("conv", "linear"):
            return 0 * op.outputs
        floor, lanes = (4, 32) if self._is_int8(op) else (2, 16)
        inputs, outputs = op.inputs // op.groups, op.outputs // op.groups
        dense = np.maximum(op.taps * _blocks(inputs, 32), floor) * _blocks(outputs, lanes) * op.groups
        depthwise = op.taps * _blocks(op.outputs, 64)
        return 16 * _blocks(op.positions, 16) * np.where((inputs == 1) & (op.kind == "conv"), depthwise, dense)

    def lookups(self, op: Op) -> Count:
        """The values that pass through an activation's table, with the channels that pad them."""
        return 32 * _blocks(op.outputs, 32 if self._is_int8(op) else 16) * op.positions * _looks_up(op)

    def ddr_cycles(self, op: Op) -> Count:
        size = 1 if self._is_int8(op) else 2
        if op.op_type == "QuantizeLinear":  # one side has each precision
            return 3 * 16 * _blocks(op.inputs, 16) * op.positions / _BYTES_PER_CYCLE
        inputs, outputs = (16 * _blocks(channels * size, 16) for channels in (op.inputs, op.outputs))
        if op.kind in ("conv", "linear", "recurrent"):
            inputs = np.where(op.inputs <= 4, op.inputs * size, inputs)  # an image is read as it is
        reads = 2 if op.op_type == "Add" else op.kind != "lookup"
        moved = inputs * op.input_positions * reads + outputs * op.positions * (1 + self._adds(op))
        weights = (
            replace(op, tied=False, copies=1).weights * size + 8 * op.outputs
            if op.kind in ("conv", "linear", "recurrent")
            else 0
        )
        return (moved + weights) / _BYTES_PER_CYCLE

    def cycles(self, op: Op) -> Count:
        """The total in the compiler's layer table, which shows 0 for everything but convolutions."""
        npu = self.npu_cycles(op)
        return np.where(npu > 0, np.maximum(npu, self.ddr_cycles(op)), 0)

    def time(self, op: Op) -> Count:
        if op.fused or op.op_type in VIEWS or op.op_type == "Cast":
            return 0 * op.outputs
        if self.falls_to_cpu(op):
            values = np.maximum(op.inputs * op.input_positions, op.outputs * op.positions)
            return _HANDOVER_US + _CPU_VALUE_US * values
        if op.kind == "recurrent":  # the input weights act on all steps at once, and the recurrent ones at each step
            hidden = op.outputs // (4 if op.op_type == "LSTM" else 3)
            step = Op("linear", hidden, op.outputs, 1, 1, activation="sigmoid", precision=op.precision)
            return self.time(replace(op, kind="linear", inputs=op.inputs - hidden)) + op.positions * self.time(step)
        npu = self.npu_cycles(replace(op, kind="linear") if op.kind == "product" else op)
        cores = 1 if _looks_up(op) else self.cores
        return PRICES.of(npu / cores, self.lookups(op), self.ddr_cycles(op))

    def falls_to_cpu(self, op: Op) -> bool:
        """The NPU resizes a map only by whole factors, and upwards."""
        is_fractional = op.op_type == "Resize" and bool(np.any(op.positions % op.input_positions))
        return is_fractional or op.op_type in _ON_THE_CPU

    def rank_step(self, channels: int) -> int:
        return 8 if channels <= 32 else 16 if channels <= 64 or self.dtype != "i8" else 32

    def runs(self, op_type: str) -> bool:
        return op_type not in ("Scan", "Loop", "Einsum")

    def _is_int8(self, op: Op) -> bool:
        return (op.precision or self.dtype) == "i8"

    @staticmethod
    def _adds(op: Op) -> bool:
        return op.residual and op.activation in ("", "relu", "clip", "leaky")


def _looks_up(op: Op) -> bool:
    """Such a layer can't be split between cores."""
    return op.activation in _LOOKUP_ACTIVATIONS or op.op_type.lower() in _LOOKUP_ACTIVATIONS


def _blocks(count: Count, size: int) -> Count:
    return -(-count // size)
