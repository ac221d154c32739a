import numpy as np
import pytest
from graphs import assert_same, calibrated, error, feeds, model, proposed

from hssvd_onnx import passes
from hssvd_onnx.passes.pruning import coupled


def twice(seed, outputs, *shape):
    """Every output channel has a copy beside it."""
    return np.random.default_rng(seed).standard_normal((outputs // 2, *shape)).repeat(2, 0) / 4


BLOCKS = {
    "residual": (
        "s = Conv(x, u) h = Conv(s, v) a = Tanh(h) d = Conv(a, k) t = Add(s, d) r = Relu(t) y = Conv(r, w)",
        {"u": twice(0, 16, 6, 1, 1), "v": (8, 16, 1, 1), "k": twice(1, 16, 8, 1, 1), "w": (5, 16, 1, 1)},
    ),
    "squeeze and excite": (
        """h = Conv(x, u) d = Conv<group=16>(h, depth) p = ReduceMean<axes=[2,3], keepdims=0>(d) q = MatMul(p, v)
        a = Relu(q) e = MatMul(a, k) f = Reshape(e, back) g = Sigmoid(f) m = Mul(d, g) y = Conv(m, w)""",
        {
            "u": twice(0, 16, 6, 1, 1),
            "depth": twice(1, 16, 1, 3, 3),
            "v": (16, 4),
            "k": twice(2, 16, 4).T,
            "back": [-1, 16, 1, 1],
            "w": (5, 16, 1, 1),
        },
    ),
    "concat": (
        """a = Conv(x, u) b = Conv(x, v) r = Relu(a) t = Tanh(b) p = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(r)
        c = Concat<axis=1>(r, x, t, p) n = Mul(c, gain) z = Resize(n, , double) y = Conv(z, w)""",
        {
            "u": twice(0, 16, 6, 1, 1),
            "v": twice(1, 16, 6, 1, 1),
            "gain": (54, 1, 1),
            "double": [1.0, 1, 2, 2],
            "w": (5, 54, 3, 3),
        },
    ),
    "split": (
        """h = Conv(x, u) r = Relu(h) a, b = Split<axis=1>(r, halves) d = Conv(b, v) e = Tanh(d)
        c = Concat<axis=1>(a, e) y = Conv(c, w)""",
        {"u": twice(0, 32, 6, 1, 1), "halves": [16, 16], "v": twice(1, 16, 16, 1, 1), "w": (5, 32, 1, 1)},
    ),
    "shuffle": (
        """a = Conv(x, u) b = Conv(x, v) c = Concat<axis=1>(a, b) r = Relu(c) g = Reshape(r, grouped)
        t = Transpose<perm=[0,2,1,3,4]>(g) s = Reshape(t, flat) l = Slice(s, zero, half, one)
        m = Slice(s, half, end, one) p = Conv(l, w) q = Conv(m, k) y = Mul(p, q)""",
        {
            "u": twice(0, 32, 6, 1, 1),
            "v": twice(1, 32, 6, 1, 1),
            "grouped": [-1, 2, 32, 6, 6],
            "flat": [-1, 64, 6, 6],
            **{"zero": [0], "half": [32], "end": [99], "one": [1]},
            "w": (5, 32, 1, 1),
            "k": (5, 32, 1, 1),
        },
    ),
}


def block(body, constants, outputs="float[?,?,?,?] y"):
    return model(f"(float[N, 6, 6, 6] x) => ({outputs}) {{ {body} }}", **constants)


def narrowed(found, curves, share):
    state = passes.RewriteState.of(found.graph, found.sites)
    for curve in curves:
        curve.build(state, curve.ranks[:, 0].tolist().index(int(16 * share)), None)
    return state


@pytest.mark.parametrize(("case", "groups"), list(zip(BLOCKS, [1, 1, 2, 3, 4], strict=True)))
def test_copies_of_coupled_channels_are_dropped_at_no_cost(case, groups):
    original, samples = block(*BLOCKS[case]), feeds(60, x=(2, 6, 6, 6))
    found = calibrated(original, samples)
    curves = proposed(coupled, found)
    assert [curve.ranks[-1, 0] for curve in curves] == [16] * groups
    assert_same(original, narrowed(found, curves, 1).graph.to_model(), samples[0], 1e-4)
    state = narrowed(found, curves, 0.5)
    assert error(original, state.graph.to_model(), samples[0]) < 2e-3
    for layer in found.layers:
        lost = [
            sum(8 * side.get(layer.name, 0) for side in sides)
            for sides in zip(*((x.readers, x.writers) for x in curves), strict=True)
        ]
        if layer.groups == 1:
            assert (state.layers[layer.name].inputs, state.layers[layer.name].outputs) == (
                layer.inputs - lost[0],
                layer.outputs - lost[1],
            )


@pytest.mark.parametrize("case", BLOCKS)
def test_a_budget_is_met_with_them_and_every_layer_is_refitted(case):
    original, samples = block(*BLOCKS[case]), feeds(80, x=(2, 6, 6, 6))
    assert error(original, passes.narrow(original, samples, flops=0.65), samples[0]) < 1e-3


@pytest.mark.parametrize("extra", ["z = Identity(t)", "z = Softmax<axis=1>(t)", "z = Transpose<perm=[0,2,1,3]>(s)"])
def test_channels_that_reach_an_output_or_are_mixed_stay(extra):
    body, constants = BLOCKS["residual"]
    original = block(f"{body} {extra}", constants, "float[?,?,?,?] y, float[?,?,?,?] z")
    assert not proposed(coupled, calibrated(original, feeds(40, x=(2, 6, 6, 6))))
