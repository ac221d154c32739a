from dataclasses import replace

import numpy as np
import pytest
from graphs import feeds, model

from hssvd_onnx import optimize
from hssvd_onnx.analysis.model import analyze
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.targets import Capabilities, Cpu, Op, Rk3588

CONV = Op("conv", 64, 96, 400, 400, (3, 3), activation="silu")
OPS = [CONV, Op("linear", 256, 512, 50, 50), Op("recurrent", 192, 512, 20, 20, op_type="LSTM")]


@pytest.mark.parametrize("op", OPS)
def test_a_nodes_own_precision_overrides_the_targets(op):
    assert Rk3588("i8").time(replace(op, precision="fp")) == Rk3588("fp").time(op)
    assert Rk3588("fp").time(replace(op, precision="i8")) == Rk3588("i8").time(op) < Rk3588("fp").time(op)


@pytest.mark.parametrize("target", [Cpu(), Rk3588()])
@pytest.mark.parametrize("op", OPS)
def test_many_counts_of_positions_are_priced_at_once(target, op):
    counts = np.array([16, 100, 400])
    each = [target.time(replace(op, positions=n, input_positions=n)) for n in counts]
    np.testing.assert_allclose(target.time(replace(op, positions=counts, input_positions=counts)), each)
    assert each == sorted(set(map(float, each)))


@pytest.mark.parametrize("pads_channels", [True, False])
def test_the_rewrites_for_npus_follow_a_capability_and_not_a_name(pads_channels):
    class Mine(Rk3588):
        name, capabilities = "mine", Capabilities(pads_channels=pads_channels)

    text = "(float[1, 3, 64, 64] x) => (float[1, 64, 32, 32] y) { y = Conv<strides=[2,2], pads=[3,3,3,3]>(x, w) }"
    report = optimize(model(text, w=(64, 3, 7, 7)), target=Mine()).report
    assert ("rearrange_thin_convolutions" in report.exact) == pads_channels


@pytest.mark.parametrize(
    ("dtype", "inputs", "outputs", "taps", "groups", "cycles"),
    [("i8", 1, 64, 5, 1, 25), ("fp", 1, 64, 5, 1, 25), ("fp", 2, 32, 5, 1, 50), ("fp", 96, 96, 3, 96, 18)],
)
def test_cycles_for_each_position_are_those_that_the_compiler_prints(dtype, inputs, outputs, taps, groups, cycles):
    assert Rk3588(dtype).npu_cycles(Op("conv", inputs, outputs, 1024, 1024, (taps, taps), groups)) == 1024 * cycles


def test_three_cores_speed_up_only_the_layers_without_lookups():
    one, three, rectified = Rk3588(), Rk3588(cores=3), replace(CONV, activation="relu")
    assert three.time(CONV) == one.time(CONV)
    assert one.time(rectified) / 3 < three.time(rectified) < one.time(rectified)


def test_a_resize_by_a_fraction_is_priced_on_the_cpu():
    up, down = (Op("elementwise", 32, 32, side**2, 40**2, op_type="Resize") for side in (80, 36))
    assert (Rk3588().falls_to_cpu(up), Rk3588().falls_to_cpu(down)) == (False, True)
    assert Rk3588().time(down) > 5 * Rk3588().time(up)


@pytest.mark.parametrize(("target", "is_free"), [(Rk3588(), True), (Cpu(), False)])
def test_the_slices_of_a_focus_layer_are_free_on_the_npu(target, is_free):
    corners = {"a": [0, 0], "b": [1, 0], "c": [0, 1], "d": [1, 1]}
    slices = " ".join(f"{name}2 = Slice(x, {name}, ends, axes, steps)" for name in corners)
    text = f"(float[1, 3, 64, 64] x) => (float[1, 12, 32, 32] y) {{ {slices} y = Concat<axis=1>(a2, b2, c2, d2) }}"
    graph = load_graph(model(text, **corners, ends=[64, 64], axes=[2, 3], steps=[2, 2]))
    times = [target.time(op) for op in analyze(graph, feeds(1, x=(1, 3, 64, 64))[0], target).ops.values()]
    assert [time == 0 for time in times] == [is_free] * 4 + [False]
