"""Our precisions and ranges in the toolkit. The tests that take `toolkit` run when HSSVD_TEST_RKNN is set."""

import json
import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import assert_same, feeds, model, ops, run

from hssvd_onnx import BudgetError, DataError, ModelError, UsageError, export, optimize
from hssvd_onnx.api.deploy import deploy
from hssvd_onnx.compression import quantization
from hssvd_onnx.options import OptimizeArguments
from hssvd_onnx.rknn import exporter
from hssvd_onnx.rknn.build import Build, Builder
from hssvd_onnx.rknn.options import ExportOptions

toolkit = pytest.mark.skipif(not os.environ.get("HSSVD_TEST_RKNN"), reason="set HSSVD_TEST_RKNN to install the toolkit")
MAP = (1, 32, 24, 24)


def convolutions(loud=1.0):
    """`loud` scales one channel behind the first activation, where no equalization reaches it."""
    rng, gains = np.random.default_rng(0), np.where(np.arange(32) == 0, loud, 1.0)
    u, v, w = (rng.standard_normal((outputs, 32, 3, 3)) / 12 for outputs in (32, 32, 256))
    return model(
        """(float[1, 32, 24, 24] x) => (float[1, 256, 24, 24] features) {
            [first] a = Conv<pads=[1,1,1,1]>(x, u) s = Sigmoid(a) b = Mul(a, s)
            [second] c = Conv<pads=[1,1,1,1]>(b, v) d = Relu(c) [third] features = Conv<pads=[1,1,1,1]>(d, w) }""",
        **{"u": u * gains[:, None, None, None], "v": v / gains[:, None, None], "w": w},
    )


@pytest.fixture
def chosen(monkeypatch):
    """What the quantizer chose in each export."""
    results = []

    def spy(*arguments):
        results.append(quantization.choose_precisions(*arguments))
        return results[-1]

    monkeypatch.setattr(exporter, "choose_precisions", spy)
    return results


@toolkit
def test_our_ranges_and_integers_survive_the_toolkit(tmp_path, chosen):
    fresh = feeds(3, 2, x=MAP)
    export(convolutions(), tmp_path / "m.rknn", feeds(40, x=MAP), simulate=(fresh, tmp_path / "out.npz"))
    ours = chosen[0].quantized.graph.to_model()
    expected = np.concatenate([run(ours, feed)[0] for feed in fresh])
    assert np.isclose(np.load(tmp_path / "out.npz")["features"], expected, atol=1e-4).mean() > 0.9
    plain = chosen[0].graph.to_model()
    assert ops(plain) == ops(convolutions())
    assert_same(convolutions(), plain, fresh[0], 0.03)


@toolkit
def test_our_range_survives_where_the_toolkit_splits_a_large_stride(tmp_path, chosen):
    text = """(float[1, 3, 128, 128] x) => (float[1, 384, 8, 8] features) {
        [patches] features = Conv<strides=[16,16]>(x, w) }"""
    shape, weight = (1, 3, 128, 128), np.random.default_rng(0).standard_normal((384, 3, 16, 16)) / 28
    fresh = feeds(2, 2, x=shape)
    export(model(text, w=weight), tmp_path / "m.rknn", feeds(40, x=shape), simulate=(fresh, tmp_path / "out.npz"))
    expected = np.concatenate([run(chosen[0].quantized.graph.to_model(), feed)[0] for feed in fresh])
    assert np.isclose(np.load(tmp_path / "out.npz")["features"], expected, atol=1e-4).mean() > 0.9


@toolkit
def test_only_the_layers_that_int8_would_ruin_are_kept_out_of_it(tmp_path):
    report = export(convolutions(300), tmp_path / "m.rknn", feeds(40, x=MAP))
    dtypes = {layer.name: layer.dtype for layer in report.layers if layer.op.startswith("Conv")}
    assert (report.dtype, dtypes) == ("i8", {"first": "FLOAT16", "second": "FLOAT16", "third": "INT8"})
    assert list(report.float_reasons) == ["first", "second"]
    assert report.outputs[0].upper < report.outputs[0].limit


@toolkit
def test_a_transformers_products_are_in_int8_and_its_normalization_is_not(cli):
    text = """(float[1, 128, 192] x) => (float[1, 128, 192] features) {
        n = LayerNormalization(x, gain, shift) [up] p = MatMul(n, u) q = Add(p, b) g = Gelu(q)
        [down] r = MatMul(g, w) features = Add(x, r) }"""
    onnx.save(model(text, 20, gain=np.ones(192), shift=(192,), u=(192, 768), b=(768,), w=(768, 192)), "m.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in feeds(40, x=(1, 128, 192))]))
    status, out, _ = cli(*"export m.onnx -o m.rknn --calib x.npy --report r.json".split())
    layers = json.loads(Path("r.json").read_text())["layers"]
    assert (status, "NPU layers: 2 in int8" in out) == (0, True)
    assert [layer["dtype"] for layer in layers if layer["op"] == "exNorm"] == ["FLOAT16"]


@toolkit
def test_a_quantized_model_exports_with_its_own_scales(tmp_path, monkeypatch):
    monkeypatch.setattr(quantization, "own_share", lambda *_: 0.5)
    quantized, _ = optimize(convolutions(), feeds(40, x=MAP), dtype="i8", method="quantize", weights="keep")
    fresh = feeds(2, 2, x=MAP)
    report = export(quantized, tmp_path / "m.rknn", feeds(20, x=MAP), simulate=(fresh, tmp_path / "out.npz"))
    step = np.diff(np.unique(np.concatenate([run(quantized, feed)[0] for feed in fresh]))).min()
    assert report.dtype == "i8"
    assert np.diff(np.unique(np.load(tmp_path / "out.npz")["features"])).min() == pytest.approx(step, rel=1e-3)
    with pytest.raises(UsageError, match="quantized already"):
        export(quantized, tmp_path / "m.rknn", dtype="fp")


def test_a_dynamically_quantized_model_is_refused_with_what_to_do(tmp_path):
    text = """(float[1, 4] x) => (float[1, 4] y) {
        [range] q, scale, zero = DynamicQuantizeLinear(x) n = MatMulInteger(q, w, zero) f = Cast<to=1>(n)
        y = Mul(f, scale) }"""
    with pytest.raises(ModelError, match=r"dynamically quantized.*original float model"):
        export(model(text, w=np.eye(4, dtype=np.int8)), tmp_path / "m.rknn")


@toolkit
@pytest.mark.parametrize("command", ["export", "optimize"])
def test_simulated_outputs_are_in_order_with_a_row_for_each_sample(cli, command):
    """Duplicates stay, an output without a batch axis gets one, and `file` is a name that `numpy.savez` refuses."""
    text = "(float[N, 8] x) => (float[N, 4] z, float[4] file) { z = MatMul(x, w) file = Reshape(z, flat) }"
    onnx.save(original := model(text, w=(8, 4), flat=[4]), "m.onnx")
    inputs = np.random.default_rng(0).standard_normal((3, 8), np.float32)[[2, 0, 0, 1]]
    np.savez("in.npz", x=inputs)
    assert cli(command, "m.onnx", "-o", "s.rknn", "--simulate", "in.npz", "out.npz")[0] == 0
    outputs, expected = np.load("out.npz"), np.concatenate([run(original, {"x": row[None]})[0] for row in inputs])
    assert list(outputs) == ["z", "file"]
    assert np.stack(list(outputs.values())) == pytest.approx(np.stack([expected] * 2), abs=5e-3)


@toolkit
def test_a_streaming_model_is_simulated_on_its_own_states(tmp_path):
    text = """(float[1, 8] x, float[1, 8] h) => (float[1, 8] y, float[1, 8] hn) { hn = Add(x, h) y = MatMul(hn, w) }"""
    steps = np.random.default_rng(0).standard_normal((8, 5, 1, 8), np.float32)
    export(model(text, w=(8, 8)), tmp_path / "m.rknn", {"x": steps}, simulate=({"x": steps[:2]}, tmp_path / "o.npz"))
    assert np.load(tmp_path / "o.npz")["hn"] == pytest.approx(steps[:2].cumsum(1), abs=0.02)


@pytest.mark.parametrize(("shape", "cause"), [((4, 7), "has the shape"), ((3, 8), "whole batches of 2")])
def test_samples_that_cannot_be_simulated_are_refused_before_the_build(tmp_path, shape, cause):
    proto = model("(float[2, 8] x) => (float[2, 4] y) { y = MatMul(x, w) }", w=(8, 4))
    with pytest.raises(DataError, match=cause):
        export(proto, tmp_path / "m.rknn", simulate=(np.ones(shape, np.float32), tmp_path / "out.npz"))
    assert not list(tmp_path.iterdir())


@toolkit
@pytest.mark.parametrize(("algorithm", "builds"), [(None, 3), ("normal", 2)])
def test_a_time_budget_that_int8_cannot_hold_is_refused(algorithm, builds, monkeypatch, tmp_path):
    """This simulator is true to the whole model, and finds every smaller one just over the limit."""
    dtypes = []

    def build(self, mixed, dtype, conversion_only):
        dtypes.append(dtype)
        drifts = self.evaluator.measure(self.evaluator.open(getattr(mixed, "graph", mixed)))
        enforced = [replace(x, upper=1.01 * x.limit) for x in drifts] if conversion_only else drifts
        return Build(b"", dtype, None, [], drifts, enforced, None, None)

    monkeypatch.setattr(Builder, "__call__", build)
    onnx.save(convolutions(), source := tmp_path / "model.onnx")
    arguments = OptimizeArguments(source, feeds(40, x=MAP), latency=0.95, target="rk3588", dtype="i8")
    with pytest.raises(BudgetError, match="leaves a model that int8 damages"):
        deploy(arguments, source, tmp_path / "m.rknn", ExportOptions(algorithm=algorithm), print)
    assert dtypes[:builds] == ["i8"] * builds
    assert "fp" not in dtypes
    assert not list(tmp_path.glob("m.*"))
