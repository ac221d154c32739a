import numpy as np
import onnx
import pytest
from graphs import error, model, ops, probed, proposed, reasons, run, smooth_pictures

from hssvd_onnx import optimize, passes

TRUNK = """[first] a = Conv<strides=[2,2], pads=[1,1,1,1]>(images, u) b = Relu(a)
    [second] c = Conv<strides=[2,2], pads=[1,1,1,1]>(b, v) d = Relu(c) [third] e = Conv(d, w)"""
ENDINGS = {
    "pooled": ("g = GlobalAveragePool(e) features = Flatten(g)", "N, 32"),
    "mean": ("features = ReduceMean<axes=[2,3], keepdims=0>(e)", "N, 32"),
    "a fixed window": ("g = AveragePool<kernel_shape=[16,16]>(e) features = Flatten(g)", "N, 32"),
    "a map": ("features = Tanh(e)", "N, 32, 16, 16"),
    "a map that is also read inside": ("f = Conv(e, w) g = Flatten(f) h = Flatten(e) features = Add(g, h)", "N, 8192"),
}


def network(ending, sides="64, 64", opset=17):
    body, shape = ENDINGS[ending]
    text = f"(float[N, 3, {sides}] images) => (float[{shape}] features) {{ {TRUNK} {body} }}"
    return model(text, opset, u=(32, 3, 3, 3), v=(32, 32, 3, 3), w=(32, 32, 1, 1))


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("ending", ENDINGS)
def test_smooth_pictures_survive_and_outputs_keep_their_shapes(ending, opset):
    original, samples = network(ending, opset=opset), smooth_pictures(20, 64)
    found = probed(original, samples)
    change = proposed(passes.lower_resolution, found)[0]
    smaller = found.edited(change.apply).to_model()
    onnx.checker.check_model(smaller, full_check=True)
    assert change.saving == pytest.approx(1 - (14 / 16) ** 2, abs=0.06)
    assert error(original, smaller, samples[0]) < 0.15


def test_free_sizes_still_work_and_keep_a_map_from_shrinking():
    original, samples = network("pooled", "H, W"), smooth_pictures(60, 64)
    smaller = passes.lower_resolution(original, samples, flops=0.8)
    assert ops(smaller).count("Resize") == 1
    wide = {"images": smooth_pictures(1, 90)[0]["images"][:, :, :50]}
    assert run(smaller, wide)[0].shape == (1, 32)
    assert error(original, smaller, wide) < 0.1
    refused = reasons(passes.lower_resolution, probed(network("a map", "H, W"), samples[:20]))
    assert set(refused) == {"a map would have to grow back to a size that isn't fixed"}


def test_a_skipped_layer_keeps_its_map():
    found = probed(network("pooled"), smooth_pictures(20, 64), skip=["third"])
    assert not proposed(passes.lower_resolution, found)


def test_the_gate_keeps_the_resolution_that_fine_detail_needs():
    noise = np.random.default_rng(0).standard_normal((60, 1, 3, 64, 64), np.float32)
    result, _ = optimize(network("a map"), [{"images": x} for x in noise])
    assert "Resize" not in ops(result)


def test_the_npu_is_offered_no_resize_that_its_cpu_would_make_slower():
    assert not proposed(
        passes.lower_resolution, probed(network("pooled"), smooth_pictures(20, 64), "latency", target="rk3588")
    )
