"""Each rule against onnxruntime: its values, and its gradient by finite differences."""

import numpy as np
import pytest
import torch
from graphs import model, run

from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.interpreter.network import Network

IMAGE, ROWS = (2, 4, 7, 8), (5, 2, 6)
UNARY = "Relu Sigmoid Tanh Erf Exp Sin Cos Neg Abs HardSwish Softplus Softsign Selu Elu LeakyRelu HardSigmoid Identity"
CASES = [
    *((f"y = {op}(x)", IMAGE, {}) for op in [*UNARY.split(), "GlobalAveragePool", "GlobalMaxPool", "Transpose"]),
    *((f"y = {op}(x, w)", IMAGE, {"w": (4, 1, 8)}) for op in "Add Sub Mul Max Min Sum PRelu".split()),
    *((f"y = Reduce{op}<axes=[1,-1], keepdims=0>(x)", IMAGE, {}) for op in "Mean Max Min L2".split()),
    ("y = ReduceSum(x, a)", IMAGE, {"a": [2]}),
    (
        "y = Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2], group=2>(x, w, b)",
        IMAGE,
        {"w": (6, 2, 3, 2), "b": (6,)},
    ),
    ('y = Conv<auto_pad="SAME_LOWER", strides=[2]>(x, w)', ROWS, {"w": (3, 2, 3)}),
    (
        "y = ConvTranspose<strides=[2,3], pads=[1,0,0,1], output_padding=[1,2]>(x, w, b)",
        IMAGE,
        {"w": (4, 3, 3, 3), "b": (3,)},
    ),
    ("y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(x)", IMAGE, {}),
    ("y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[0,0,1,1]>(x)", IMAGE, {}),
    ("y = AveragePool<kernel_shape=[3,2], strides=[2,2], pads=[1,0,1,0], ceil_mode=1>(x)", IMAGE, {}),
    ("y = Gemm<transA=1, transB=1, alpha=0.5, beta=2.0>(x, w, b)", (4, 3), {"w": (5, 4), "b": (5,)}),
    ("y = Softmax<axis=1>(x)", IMAGE, {}),
    ("y = LogSoftmax<axis=2>(x)", IMAGE, {"opset": 11}),
    ("y = LayerNormalization(x, w, b)", ROWS, {"w": (6,), "b": (6,)}),
    ("y = InstanceNormalization(x, w, b)", IMAGE, {"w": (4,), "b": (4,)}),
    ("y = BatchNormalization(x, w, b, b, v)", IMAGE, {"w": (4,), "b": (4,), "v": [1.0, 2, 3, 4]}),
    ("s = Shape<end=1>(x)  t = Concat<axis=0>(s, r)  y = Reshape(x, t)", IMAGE, {"r": [0, -1]}),
    ("u = Unsqueeze(x, a)  v = Squeeze(u, b)  y = Flatten<axis=2>(v)", ROWS, {"a": [-1, 0], "b": [0]}),
    ("y = Slice(x, s, e, a, t)", IMAGE, {"s": [-1, 1], "e": [-99, 99], "a": [3, -2], "t": [-2, 2]}),
    ("y = Slice<starts=[1], ends=[-1], axes=[2]>(x)", IMAGE, {"opset": 9}),
    ("a, b = Split<axis=1>(x, s)  y = Concat<axis=1>(b, a)", IMAGE, {"s": [1, 3]}),
    ("y = Gather<axis=2>(x, i)", IMAGE, {"i": [[0, -1], [3, 3]]}),
    ("y = Pad(x, p, v)", IMAGE, {"p": [0, 1, 0, 2, 0, 0, 1, -1], "v": 0.5}),
    ('y = Pad<mode="reflect">(x, p)', IMAGE, {"p": [0, 0, 1, 2, 0, 0, 1, 0]}),
    ('y = Resize<mode="nearest">(x, "", s)', IMAGE, {"s": [1.0, 1, 2, 2]}),
    ('y = Resize<mode="linear">(x, "", "", s)', IMAGE, {"s": [2, 4, 10, 13]}),
    ("y = Clip(x, a, b)", IMAGE, {"a": -0.5, "b": 0.7}),
    ("m = Less(x, a)  f = Cast<to=1>(m)  g = Add(f, x)  y = Where(m, g, a)", IMAGE, {"a": 0.3}),
    ("e = Expand(x, s)  y = Tile(e, t)", (3, 1), {"s": [2, 1, 4], "t": [1, 2, 1]}),
    ('y = Einsum<equation="abc,cd->bad">(x, w)', ROWS, {"w": (6, 3)}),
    (
        'y = LSTM<hidden_size=3, direction="bidirectional">(x, w, r, b, n, h, h)',
        ROWS,
        {"w": (2, 12, 6), "r": (2, 12, 3), "b": (2, 24), "n": np.array([5, 3], np.int32), "h": (2, 2, 3)},
    ),
    *(
        (
            f"s, y = GRU<hidden_size=3, linear_before_reset={n}>(x, w, r, b)",
            ROWS,
            {"w": (1, 9, 6), "r": (1, 9, 3), "b": (1, 18)},
        )
        for n in (0, 1)
    ),
    (
        """y = If(c) <then_branch = a () => (float[] p) { p = Tanh(x) },
            else_branch = b () => (float[] q) { q = Sin(x) }>""",
        ROWS,
        {"c": False},
    ),
    (
        """f, y = Scan(h, x) <num_scan_inputs=1, scan_input_directions=[1], scan_output_directions=[1],
            body = g (float[2, 6] s, float[2, 6] v) => (float[2, 6] t, float[2, 6] o) {
                t = Add(s, v)  o = Mul(t, h) }>""",
        ROWS,
        {"h": (2, 6)},
    ),
]


def network_of(body, shape, constants):
    proto = model(f"(float{list(shape)} x) => (float[] y) {{ {body} }}", **constants)
    graph = load_graph(proto)
    graph.tensors["x"] = np.random.default_rng(0).standard_normal(shape, np.float32)
    return proto, graph.tensors["x"], Network(graph, ["x"], {}, torch.device("cpu"))


@pytest.mark.parametrize(("body", "shape", "constants"), CASES, ids=[case[0][:40] for case in CASES])
def test_values_and_gradients_are_onnxruntimes(body, shape, constants):
    proto, x, network = network_of(body, shape, constants)
    y, rng = network({}, ["y"])["y"], np.random.default_rng(1)
    np.testing.assert_allclose(y.detach().numpy(), run(proto, {"x": x})[0], 1e-4, 1e-5)
    seed, step = rng.standard_normal(y.shape, np.float32), 1e-4 * rng.standard_normal(shape, np.float32)
    y.backward(torch.from_numpy(seed))
    difference = (run(proto, {"x": x + step})[0] - run(proto, {"x": x - step})[0]) / 2
    assert np.vdot(network.weights["x"].grad.numpy(), step) == pytest.approx(
        np.vdot(difference, seed), rel=0.02, abs=2e-6
    )
    assert not network.barriers


def test_an_operator_without_a_rule_runs_and_is_named():
    proto, x, network = network_of("a = LRN<size=3>(x)  y = Add(a, x)", IMAGE, {})
    np.testing.assert_allclose(network({}, ["y"])["y"].detach().numpy(), run(proto, {"x": x})[0], 1e-5)
    assert network.barriers == {"LRN"}
