import numpy as np
import pytest
from graphs import assert_same, feeds, model, ops, run

from hssvd_onnx import inspect, optimize, passes

NORM = {"g": (8,), "beta": (8,), "mean": (8,), "var": np.linspace(0.01, 2, 8)}


@pytest.mark.parametrize(
    ("layer", "shape", "weight", "left"),
    [
        ("Conv<group=2>(x, w)", (2, 6, 5, 5), (8, 3, 3, 3), ["Conv"]),
        ("Gemm<transB=1>(x, w)", (2, 6), (8, 6), ["Gemm"]),
        ("MatMul(x, w)", (2, 6), (6, 8), ["MatMul", "Add"]),
        ("MatMul(x, w)", (2, 8, 6), (6, 8), ["MatMul", "BatchNormalization"]),  # it normalises tokens, not channels
    ],
)
def test_batch_normalization_folds_into_the_layer_whose_channels_it_scales(layer, shape, weight, left):
    free = ",".join("?" * len(shape))
    text = (
        f"(float{list(shape)} x) => (float[{free}] y) {{ h = {layer} y = BatchNormalization(h, g, beta, mean, var) }}"
    )
    original = model(text, w=weight, **NORM)
    before = original.SerializeToString()
    folded = passes.fold_batch_normalization(original)
    assert ops(folded) == left
    assert original.SerializeToString() == before
    assert_same(original, folded, feeds(1, x=shape)[0])


@pytest.mark.parametrize(
    ("selection", "share"),
    [
        ("y = Gather<axis=1>(n, zero)", 0.1),
        ("y = Gather<axis=-2>(n, last)", 0.1),
        ("s = Slice(n, one, two, one) y = Squeeze(s, one)", 0.1),
        ("s = Slice(n, one, three, one) y = ReduceMean<axes=[1], keepdims=0>(s)", 1),
        ("s = Softmax<axis=1>(n) y = Gather<axis=1>(s, zero)", 1),
    ],
)
def test_only_the_token_that_is_used_is_computed(selection, share):
    original = model(
        f"""(float[N, T, 8] x) => (float[N, 8] y) {{
            h = MatMul(x, u) a = Relu(h) p = MatMul(a, w) r = Add(p, x) n = LayerNormalization(r, g) {selection} }}""",
        **{"u": (8, 16), "w": (16, 8), "g": (8,), "zero": 0, "last": -1, "one": [1], "two": [2], "three": [3]},
    )
    hoisted = passes.hoist_token_selection(original)
    assert inspect(hoisted, input_shapes={"x": (1, 10, 8)}).totals.macs == share * 2560
    assert_same(original, hoisted, feeds(1, x=(3, 7, 8))[0])


@pytest.mark.parametrize(("small", "products"), [(0, 2), (1e-7, 1)])
def test_a_weight_is_split_only_if_every_column_has_the_low_rank(small, products):
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((256, 16)) @ rng.standard_normal((16, 256))
    if small:
        weight[:, 150:] = small * rng.standard_normal((256, 106))
    original = model("(float[64, 256] x) => (float[64, 256] y) { y = MatMul(x, w) }", w=weight)
    result = passes.split_low_rank(original)
    assert ops(result) == ["MatMul"] * products
    assert_same(original, result, feeds(1, x=(64, 256))[0])


@pytest.mark.parametrize(("taps", "stride", "pad"), [(7, 2, 3), (6, 2, 2), (5, 1, 2), (5, 2, 0), (11, 4, 2)])
def test_a_stem_is_rearranged_exactly_for_the_npu_and_left_on_the_cpu(taps, stride, pad):
    text = f"""(float[1, 3, H, W] x) => (float[1, 64, ?, ?] y) {{
        y = Conv<strides={[stride] * 2}, pads={[pad] * 4}>(x, w, b) }}"""
    original, shapes = model(text, w=(64, 3, taps, taps), b=(64,)), {"x": (1, 3, 224, 224)}
    result = passes.rearrange_thin_convolutions(original, target="rk3588", input_shapes=shapes)
    before, after = (inspect(proto, target="rk3588", input_shapes=shapes).totals for proto in (original, result))
    assert after.cycles < before.cycles / 1.5
    assert after.time_us < before.time_us
    for size in [(32, 32), (33, 46), (35, 29)]:
        assert_same(original, result, feeds(1, x=(1, 3, *size))[0])
    assert ops(optimize(original, input_shapes=shapes).model) == ["Conv"]


@pytest.mark.parametrize(("first", "second"), [((6, 2), (3, 1)), ((3, 1), (3, 1)), ((3, 1), (4, 1)), ((6, 2), (5, 2))])
@pytest.mark.parametrize(("width", "pairs"), [(256, True), (258, False), ("W", False)])
def test_columns_are_paired_only_at_a_fixed_even_width(first, second, width, pairs):
    original = model(
        f"""(float[N, 3, 200, {width}] x) => (float[N, 32, ?, ?] y) {{
            h = Conv<strides=[2,2], pads={[first[1]] * 4}>(x, u, b) s = Sigmoid(h) a = Mul(h, s)
            y = Conv<strides=[2,2], pads={[second[1]] * 4}>(a, w) }}""",
        **{"u": (16, 3, first[0], first[0]), "b": (16,), "w": (32, 16, second[0], second[0])},
    )
    result = passes.pair_columns(original, target="rk3588")
    assert ((32,) in [tuple(tensor.dims) for tensor in result.graph.initializer]) == pairs
    assert_same(original, result, feeds(1, x=(2, 3, 200, 256 if pairs else 258))[0])


def test_float16_takes_weights_and_leaves_other_constants():
    text = "(float[32, 32] x) => (float[32, 32] y) { t = Transpose(w) a = Tanh(x) p = MatMul(a, t) y = Add(p, grid) }"
    original = model(text, w=(32, 32), grid=(32, 32))
    result = passes.store_float16(original)
    assert {tensor.name.split(".")[0]: tensor.data_type for tensor in result.graph.initializer} == {"w": 10, "grid": 1}
    assert_same(original, result, feeds(1, x=(32, 32))[0], 1e-3)


@pytest.mark.parametrize("scale", [1e6, 1e-8])
def test_float16_never_ruins_a_channel(scale):
    weight = np.random.default_rng(0).standard_normal((32, 32))
    weight[:, 3] *= scale
    original, (feed,) = (
        model("(float[4, 32] x) => (float[4, 32] y) { y = MatMul(x, w) }", w=weight),
        feeds(1, x=(4, 32)),
    )
    result = optimize(original, feeds(40, x=(4, 32)), flops=1, weights="fp16").model
    assert result.ByteSize() < 0.6 * original.ByteSize()
    assert inspect(result).layers[0].reason == ""
    before, after = (run(proto, feed)[0][:, 3] for proto in (original, result))
    assert np.linalg.norm(after - before) < 2e-3 * np.linalg.norm(before)
