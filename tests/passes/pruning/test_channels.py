import numpy as np
import pytest
from graphs import assert_same, built, calibrated, error, feeds, model, ops, proposed

from hssvd_onnx import passes
from hssvd_onnx.passes.pruning import channels


def twice(seed, *shape, axis=0):
    """Eight channels, then the same eight again."""
    half = np.random.default_rng(seed).standard_normal(shape) / 3
    return np.concatenate([half, half], axis)


BLOCKS = {
    "mlp": (
        "p = MatMul(x, u) h = Add(p, b) e = Erf(h) a = Mul(h, e) y = MatMul(a, w)",
        {"u": twice(0, 6, 8, axis=1), "b": twice(1, 8), "w": (16, 5)},
    ),
    "gated": (
        "g = MatMul(x, u) s = Sigmoid(g) h = Mul(g, s) up = MatMul(x, v) a = Mul(h, up) y = MatMul(a, w)",
        {"u": twice(0, 6, 8, axis=1), "v": twice(1, 6, 8, axis=1), "w": (16, 5)},
    ),
    "convolutions": (
        "h = Conv(x, u, b) a = PRelu(h, slope) p = MaxPool<kernel_shape=[2,2]>(a) y = Conv<pads=[1,1,1,1]>(p, w)",
        {"u": twice(0, 8, 6, 3, 3), "b": twice(1, 8), "slope": twice(2, 8, 1, 1), "w": (5, 16, 3, 3)},
    ),
    "depthwise": (
        "h = Conv(x, u) a = Relu(h) d = Conv<group=16>(a, k, b) e = Tanh(d) y = Conv(e, w)",
        {"u": twice(0, 8, 6, 1, 1), "k": twice(1, 8, 1, 3, 3), "b": twice(2, 8), "w": (5, 16, 1, 1)},
    ),
    "its width is read": (
        "h = MatMul(x, u) a = Relu(h) s = Shape<start=-1>(a) n = Cast<to=1>(s) p = MatMul(a, w) y = Div(p, n)",
        {"u": twice(0, 6, 8, axis=1), "w": (16, 5)},
    ),
}


def block(body, constants, outputs="float[?,?,?,?] y"):
    return model(f"(float[N, 6, 6, 6] x) => ({outputs}) {{ {body} }}", **constants)


@pytest.mark.parametrize("case", BLOCKS)
def test_copies_of_channels_are_dropped_at_no_cost(case):
    original, samples = block(*BLOCKS[case]), feeds(40, x=(2, 6, 6, 6))
    found = calibrated(original, samples)
    (curve,) = proposed(channels, found)
    assert_same(original, built(found, curve, 16), samples[0])
    narrow = built(found, curve, 8)
    assert not any(16 in tensor.dims for tensor in narrow.graph.initializer)
    assert error(original, narrow, feeds(1, seed=5, x=(3, 6, 6, 6))[0]) < 1e-4


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("h = MatMul(x, u) a = Softmax(h) y = MatMul(a, w)", "float[?,?,?,?] y"),
        ("h = MatMul(x, u) a = Relu(h) y = MatMul(a, w)", "float[?,?,?,?] y, float[?,?,?,?] h"),
        ("h = MatMul(x, u) a = Add(h, x) y = MatMul(a, w)", "float[?,?,?,?] y"),
        ("h = Conv(x, k) a = Relu(h) y = MatMul(a, w)", "float[?,?,?,?] y"),
    ],
)
def test_channels_that_mix_or_escape_are_not_narrowed(body, outputs):
    original = block(body, {"u": (6, 6), "w": (6, 5), "k": (6, 6, 1, 1)}, outputs)
    assert not proposed(channels, calibrated(original, feeds(8, x=(1, 6, 6, 6))))


def test_dead_channels_go_without_data_and_constant_ones_stay():
    rng = np.random.default_rng(0)
    u, b, w = rng.standard_normal((16, 6, 3, 3)), -np.ones(16), rng.standard_normal((5, 16, 3, 3))
    u[:6], b[:2], w[:, 12:] = 0, 1, 0
    original = block("h = Conv(x, u, b) a = Relu(h) y = Conv<pads=[1,1,1,1]>(a, w)", {"u": u, "b": b, "w": w})
    result = passes.remove_dead_channels(original)
    assert ops(result) == ops(original)
    assert (5, 8, 3, 3) in [tuple(tensor.dims) for tensor in result.graph.initializer]
    assert_same(original, result, feeds(1, x=(2, 6, 6, 6))[0])
