"""Models are large enough that int8 is faster beyond doubt. Where only the choice matters, the clock is left out."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch
from graphs import SAMPLES, accuracy, error, feeds, mlp, model, ops, run

from hssvd_onnx import finetune, optimize, passes, sweep, verify
from hssvd_onnx.compression import quantization
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.trace import trace
from hssvd_onnx.interpreter.network import Network
from hssvd_onnx.training.weights import trainable

CNN, CALIBRATION = SAMPLES / "cnn.onnx", SAMPLES / "calibration.npz"
MAP = (1, 64, 12, 12)


@pytest.fixture(autouse=True)
def int8_is_faster(monkeypatch):
    monkeypatch.setattr(quantization, "own_share", lambda *_: 0.5)


def fused(proto, tmp_path):
    """The operators that onnxruntime really runs."""
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    ort.InferenceSession(proto.SerializeToString(), options)
    return ops(onnx.load(tmp_path / "fused.onnx"))


def residual(opset=17):
    text = """(float[1, 64, 12, 12] x) => (float[1, 64, 12, 12] features) {
        [a] p = Conv<pads=[1,1,1,1]>(x, u) q = Relu(p) [b] r = Conv<pads=[1,1,1,1]>(q, v) s = Add(q, r) t = Relu(s)
        [c] features = Conv<pads=[1,1,1,1]>(t, w) }"""
    return model(text, opset, u=(64, 64, 3, 3), v=(64, 64, 3, 3), w=(64, 64, 3, 3))


@pytest.mark.parametrize("opset", [9, 11, 17, 21])
def test_convolutions_become_kernels_that_onnxruntime_fuses(opset, tmp_path):
    original = residual(opset)
    result = passes.quantize.run(original, feeds(40, x=MAP))
    onnx.checker.check_model(result.model, full_check=True)
    assert result.changed == ["a", "b", "c"]
    assert fused(result.model, tmp_path) == [
        *("QuantizeLinear", "QLinearConv", "QLinearConv", "QLinearAdd", "QLinearConv", "DequantizeLinear")
    ]
    assert 0 < error(original, result.model, feeds(1, 2, x=MAP)[0]) < 2e-3


def test_no_weight_can_overflow_on_a_cpu_without_vnni():
    small = passes.quantize(residual(), feeds(40, x=MAP))
    weights = [onnx.numpy_helper.to_array(x) for x in small.graph.initializer if len(x.dims) == 4]
    assert [(x.dtype, 2 * 255 * int(np.abs(x).max()) < 2**15) for x in weights] == [(np.int8, True)] * 3


def products():
    text = """(float[1, 64, 256] x) => (float[1, 64, 256] features) {
        [a] p = MatMul(x, u) q = Add(p, b) r = Relu(q) [b] s = MatMul(r, v) t = Tanh(s) [c] features = MatMul(t, w) }"""
    return model(text, u=(256, 256), b=(256,), v=(256, 256), w=(256, 256)), (1, 64, 256)


def recurrent():
    text = """(float[20, 1, 128] x) => (float[20, 2, 1, 128] features) {
        p = MatMul(x, u) q = Relu(p) [cell] features = LSTM<hidden_size=128, direction="bidirectional">(q, w, r, b) }"""
    rng = np.random.default_rng(0)
    w, r = rng.standard_normal((2, 2, 512, 128)) / 12
    return model(text, u=(128, 128), w=w, r=r, b=(2, 1024)), (20, 1, 128)


@pytest.mark.parametrize(("make", "kernel"), [(products, "DynamicQuantizeMatMul"), (recurrent, "DynamicQuantizeLSTM")])
@pytest.mark.parametrize("count", [0, 40])
def test_products_and_cells_are_dynamic_and_need_no_data(make, kernel, count, tmp_path):
    original, shape = make()
    small, report = optimize(original, feeds(count, x=shape) or None, dtype="i8", method="quantize")
    assert (report.dtype, kernel in fused(small, tmp_path)) == ("i8", True)
    assert 0 < error(original, small, feeds(1, 2, x=shape)[0]) < 3e-3


def test_without_data_the_layer_that_reads_the_raw_input_stays_in_float():
    assert passes.quantize.run(products()[0]).changed == ["b", "c"]


def test_without_data_convolutions_stay_in_float_and_the_report_says_why():
    small, report = optimize(residual(), dtype="i8")
    assert (report.dtype, ops(small)) == ("fp", ops(residual()))
    assert {layer.float_reason for layer in report.layers} == {"a convolution's ranges need sample inputs"}


def test_a_tensor_that_int8_would_ruin_stays_in_float(cli):
    """One channel is 3,000 times the others, behind an activation that no scale passes."""
    rng, loud = np.random.default_rng(0), np.where(np.arange(64) == 0, 3000.0, 1.0)
    first, second = rng.standard_normal((2, 64, 64, 3, 3)) / 20
    text = """(float[1, 64, 12, 12] x) => (float[1, 64, 12, 12] features) {
        [loud] a = Conv<pads=[1,1,1,1]>(x, u) b = Softplus(a) [reader] c = Conv<pads=[1,1,1,1]>(b, v) d = Relu(c)
        [calm] features = Conv<pads=[1,1,1,1]>(d, w) }"""
    weights = {"u": first * loud[:, None, None, None], "v": second / loud[:, None, None], "w": (64, 64, 3, 3)}
    onnx.save(original := model(text, **weights), "m.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in feeds(40, x=MAP)]))
    status, out, _ = cli(
        *"optimize m.onnx -o s.onnx --calib x.npy --dtype i8 --method quantize --report r.json".split()
    )
    layers = json.loads(Path("r.json").read_text())["layers"]
    assert (status, [layer["precision"] for layer in layers]) == (0, ["fp", "fp", "i8"])
    assert "In float: 2, because int8 would add too much drift" in out
    assert error(original, "s.onnx", feeds(1, 2, x=MAP)[0]) < 2e-3


def test_skipped_layers_stay_in_float():
    result = passes.quantize.run(residual(), feeds(40, x=MAP), skip=["a"])
    assert (result.changed, list(result.skipped)) == (["b", "c"], ["a"])


def test_int8_that_is_no_faster_here_is_not_delivered(monkeypatch):
    monkeypatch.setattr(quantization, "own_share", lambda *_: 1.0)
    small, report = optimize(residual(), feeds(40, x=MAP), dtype="i8", method="quantize")
    assert (report.dtype, ops(small)) == ("fp", ops(residual()))
    assert "no faster on this machine" in report.notes[0]


def test_a_budget_and_int8_together_keep_the_samples_accuracy():
    small, report = optimize(CNN, CALIBRATION, dtype="i8", flops=0.4)
    assert report.after.macs <= 0.4 * report.before.macs
    assert sum(layer.precision == "i8" and layer.form != "whole" for layer in report.layers) > 1
    assert accuracy(small) > accuracy(onnx.load(CNN)) - 1
    assert verify(CNN, small, CALIBRATION).outputs[0].drift == pytest.approx(report.outputs[0].drift, rel=0.05)


def test_every_point_of_a_sweep_is_in_int8():
    original, shape = products()
    result = sweep(original, feeds(40, x=shape), dtype="i8", shares=[0.8, 0.5])
    assert [point.report.dtype for point in result.points] == ["i8", "i8"]


def test_the_users_metric_sees_the_quantized_model():
    seen = []

    def metric(candidate):
        seen.append("QuantizeLinear" in ops(candidate))
        return 1.0

    optimize(residual(), feeds(40, x=MAP), dtype="i8", method="quantize", evaluate=metric, max_drop=0.1)
    assert (seen[0], seen[-1]) == (False, True)


def test_a_quantized_model_keeps_its_scales_and_is_reported_as_int8():
    quantized = passes.quantize(residual(), feeds(40, x=MAP))
    again, report = optimize(quantized, feeds(40, x=MAP), dtype="i8")
    feed = feeds(1, 2, x=MAP)[0]
    assert report.dtype == "i8"
    assert np.array_equal(run(again, feed)[0], run(quantized, feed)[0])


def test_a_float_run_says_when_int8_would_be_faster():
    hints = [any("--dtype i8" in note for note in optimize(x).report.notes) for x in (products()[0], mlp())]
    assert hints == [True, False]


@pytest.mark.parametrize(("original", "shape"), [(residual(), MAP), products(), recurrent()])
def test_pytorch_rounds_as_onnxruntime_does_and_reaches_every_integer_weight(original, shape):
    quantized, feed = passes.quantize(original, feeds(40, x=shape)), feeds(1, 2, x=shape)[0]
    graph = load_graph(quantized)
    shapes = trace(graph, feed)
    network = Network(graph, trainable(graph, shapes, lambda _: True), shapes.dtypes, torch.device("cpu"))
    output = network(feed, ["features"])["features"]
    output.square().sum().backward()
    ours, theirs = output.detach().numpy(), run(quantized, feed)[0]
    assert np.square(ours - theirs).mean() / theirs.var() < 0.5 * error(original, quantized, feed)
    integers = [name for name, value in graph.tensors.items() if value.dtype == np.int8 and value.any()]
    assert len(integers) >= 2
    assert all(network.weights[name].grad.any() for name in integers)


def test_training_mends_integer_weights_and_keeps_their_range():
    original, samples = mlp(256, 512, 128), feeds(64, x=(1, 256))
    damaged = passes.quantize(original, samples)
    (tensor, *_) = (x for x in damaged.graph.initializer if len(x.dims) == 2 and x.data_type == x.INT8)
    value = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.where(np.abs(value) < 50, value // 2, value), tensor.name))
    trained, report = finetune(damaged, original, samples, time="4s")
    assert (report.training.improved, report.training.barriers, ops(trained)) == (True, [], ops(damaged))
    (after,) = (onnx.numpy_helper.to_array(x) for x in trained.graph.initializer if x.name == tensor.name)
    assert (after.dtype, np.abs(after).max()) == (np.int8, 63)
    assert not np.array_equal(after, onnx.numpy_helper.to_array(tensor))


def test_optimize_trains_a_compressed_model_and_still_quantizes_it():
    small, report = optimize(CNN, CALIBRATION, dtype="i8", flops=0.15, finetune="8s")
    assert (report.dtype, report.training.barriers, "QuantizeLinear" in ops(small)) == ("i8", [], True)
    assert report.training.loss_after <= report.training.loss_before


def test_a_clip_below_zero_leaves_the_convolutions_fused(tmp_path):
    text = """(float[1, 64, 12, 12] x) => (float[1, 64, 12, 12] features) {
        p = Conv<pads=[1,1,1,1]>(x, u) q = Clip(p, low, high) features = Conv<pads=[1,1,1,1]>(q, v) }"""
    for low in (-0.11, -0.13, -0.15, -0.17):
        original = model(text, u=(64, 64, 3, 3), v=(64, 64, 3, 3), low=low, high=1e4)
        assert fused(passes.quantize(original, feeds(40, x=MAP)), tmp_path).count("QLinearConv") == 2
