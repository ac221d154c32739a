import pytest
from graphs import assert_same, feeds, model, ops

from hssvd_onnx import passes

SPLIT = "[layer] h = Conv(x, w, b) s = Sigmoid(h) a = Mul(h, s) p, q = Split<axis=1>(a, parts) y = Sub(p, q)"
CONCAT = "t = Tanh(x) c = Concat<axis=1>(x, t) [layer] h = Conv<pads=[1,1,1,1]>(c, w, b) y = {}(h)"


def network(body, channels, **constants):
    return model(f"(float[1, {channels}, 40, 40] x) => (float[1, ?, 40, 40] y) {{ {body} }}", **constants)


@pytest.mark.parametrize(
    ("original", "channels", "gone"),
    [
        (network(SPLIT, 32, w=(128, 32, 1, 1), b=(128,), parts=[64, 64]), 32, "Split"),
        (network(CONCAT.format("Relu"), 128, w=(32, 256, 3, 3), b=(32,)), 128, "Concat"),
    ],
)
def test_the_copy_goes_where_the_npu_is_faster_without_it(original, channels, gone):
    result = passes.remove_split_concat.run(original, target="rk3588")
    assert result.changed == ["layer"]
    assert gone not in ops(result.model)
    assert_same(original, result.model, feeds(1, x=(1, channels, 40, 40))[0])


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (network(SPLIT, 512, w=(16, 512, 1, 1), b=(16,), parts=[8, 8]), "takes less time"),
        (network(CONCAT.format("Relu"), 16, w=(256, 32, 3, 3), b=(256,)), "takes less time"),
        (network(CONCAT.format("HardSwish"), 128, w=(32, 256, 3, 3), b=(32,)), "wouldn't fuse"),
    ],
)
def test_the_copy_stays_where_more_layers_would_be_slower(original, reason):
    assert reason in passes.remove_split_concat.run(original, target="rk3588").skipped["layer"]
