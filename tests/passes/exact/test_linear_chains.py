import pytest
from graphs import assert_same, feeds, model, ops

from hssvd_onnx import passes

WEIGHTS = {"u": (32, 8, 3, 3), "v": (24, 32, 1, 1), "w": (16, 24, 1, 1), "k": (16, 32, 3, 3), "a": (32,), "b": (16,)}


def maps(body, outputs="float[1, 16, H, W] y"):
    return model(f"(float[1, 8, 9, 9] x) => ({outputs}) {{ {body} }}", **WEIGHTS)


def test_a_chain_of_convolutions_becomes_its_first():
    original = maps("h = Conv<pads=[1,1,1,1], strides=[2,2]>(x, u, a) g = Conv(h, v) y = Conv(g, w, b)")
    result = passes.merge_linear_layers(original)
    assert ops(result) == ["Conv"]
    assert_same(original, result, feeds(1, x=(1, 8, 9, 9))[0])


@pytest.mark.parametrize(
    "body",
    [
        "h = MatMul(x, u) g = MatMul(h, v) y = Add(g, b)",
        "p = MatMul(x, u) h = Add(p, a) y = MatMul(h, v)",
        "h = Gemm(x, u, a) y = Gemm<alpha=2.0>(h, v, b)",
    ],
)
def test_products_merge_with_or_without_biases(body):
    original = model(f"(float[4, 8] x) => (float[4, 16] y) {{ {body} }}", u=(8, 32), v=(32, 16), a=(32,), b=(16,))
    result = passes.merge_linear_layers(original)
    assert sum(op != "Add" for op in ops(result)) == 1
    assert_same(original, result, feeds(1, x=(4, 8))[0])


@pytest.mark.parametrize(
    "original",
    [
        maps("h = Conv(x, u) y = Conv(h, k)"),
        maps("h = Conv(x, u) y = Conv<strides=[2,2]>(h, v)", "float[1, 24, 4, 4] y"),
        maps("h = Conv(x, u) y = Conv(h, v)", "float[1, 24, 7, 7] y, float[1, 32, 7, 7] h"),
        model("(float[4, 64] x) => (float[4, 64] y) { h = MatMul(x, u) y = MatMul(h, v) }", u=(64, 8), v=(8, 64)),
    ],
    ids=["kernel", "stride", "another reader", "bottleneck"],
)
def test_other_pairs_stay(original):
    result = passes.merge_linear_layers.run(original)
    assert (result.changed, result.undone) == ([], [])
