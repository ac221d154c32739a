import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import SAMPLES, accuracy, assert_same, decaying, feeds, mlp, model, ops, run
from onnxruntime.quantization import CalibrationDataReader, quantize_dynamic, quantize_static

from hssvd_onnx import BudgetError, DataError, UsageError, optimize, passes, verify
from hssvd_onnx.targets import Capabilities, Cpu

CNN, CALIBRATION = SAMPLES / "cnn.onnx", SAMPLES / "calibration.npz"


@pytest.fixture(scope="module")
def quarter():
    return optimize(CNN, CALIBRATION, flops=0.25)


def test_a_quarter_of_the_macs_costs_under_a_point(quarter):
    assert 0.24 < quarter.report.after.macs / quarter.report.before.macs <= 0.25
    assert accuracy(quarter.model) > accuracy(CNN) - 1
    assert verify(CNN, quarter.model, CALIBRATION).outputs == quarter.report.outputs


def test_the_report_names_each_layers_nodes_or_reason(quarter):
    nodes = {node.name for node in quarter.model.graph.node}
    assert len(quarter.report.layers) == 6
    for layer in quarter.report.layers:
        assert bool(layer.reason) == (layer.form == "whole") != bool(layer.nodes)
        assert set(layer.nodes) <= nodes
        assert len(layer.nodes) > len(layer.ranks) or layer.form == "whole"


def test_the_same_seed_gives_the_same_model(quarter):
    assert optimize(CNN, CALIBRATION, flops=0.25).model.SerializeToString() == quarter.model.SerializeToString()


def test_the_recipe_beats_its_baselines_several_times_over(quarter):
    svd, balf = (optimize(CNN, CALIBRATION, flops=0.25, method=name).report for name in ("svd", "balf"))
    assert svd.outputs[0].drift > balf.outputs[0].drift > 3 * quarter.report.outputs[0].drift
    assert balf.after.macs <= 0.25 * balf.before.macs


def test_onnxruntime_quantizes_the_new_layers(quarter, tmp_path):
    class Images(CalibrationDataReader):
        batches = iter(np.split(np.load(CALIBRATION)["images"][:64], 4))

        def get_next(self):
            return next(({"images": batch} for batch in self.batches), None)

    onnx.save(quarter.model, tmp_path / "small.onnx")
    quantize_dynamic(tmp_path / "small.onnx", tmp_path / "dynamic.onnx")
    assert ops(onnx.load(tmp_path / "dynamic.onnx")).count("ConvInteger") == ops(quarter.model).count("Conv")
    quantize_static(tmp_path / "small.onnx", tmp_path / "static.onnx", Images(), per_channel=True, reduce_range=True)
    static = onnx.load(tmp_path / "static.onnx")
    restored = {node.output[0] for node in static.graph.node if node.op_type == "DequantizeLinear"}
    assert all(node.input[1] in restored for node in static.graph.node if node.op_type in ("Conv", "Gemm"))
    assert accuracy(static) > accuracy(quarter.model) - 2


@pytest.mark.parametrize("name", ["cnn", "transformer"])
def test_without_a_budget_the_drift_limit_holds(name):
    result, report = optimize(SAMPLES / f"{name}.onnx", CALIBRATION)
    assert report.outputs[0].upper <= report.outputs[0].limit
    assert report.after.macs < 0.7 * report.before.macs
    assert accuracy(result) > accuracy(SAMPLES / f"{name}.onnx") - 1.5


def test_the_lstm_halves_its_macs_within_a_point():
    result, report = optimize(SAMPLES / "lstm.onnx", CALIBRATION, size=0.49)
    assert report.after.macs <= report.before.macs / 2
    assert accuracy(result) > accuracy(SAMPLES / "lstm.onnx") - 1


def test_latency_on_the_npu_is_a_share_of_the_estimate():
    report = optimize(CNN, CALIBRATION, latency=0.92, target="rk3588").report
    assert report.time_is == "estimated"
    assert report.after.time_us <= 0.92 * report.before.time_us


def test_latency_on_the_cpu_changes_layers():
    report = optimize(CNN, CALIBRATION, latency=0.6).report
    assert report.after.macs < 0.8 * report.before.macs


def test_without_data_nothing_lossy_happens():
    original = onnx.load(CNN)
    result, report = optimize(original)
    assert_same(original, result, feeds(1, images=(4, 1, 28, 28))[0])
    assert "--calib" in report.notes[0]
    assert "not checked" in optimize(original, size=0.5, method="svd").report.notes[0]


@pytest.mark.parametrize("share", [0.3, 0.5, 0.9])
@pytest.mark.parametrize("rewrite", [passes.factorize, passes.narrow])
def test_size_counts_every_stored_value(rewrite, share):
    original = mlp()
    result = rewrite(original, feeds(60, x=(1, 64)), size=share)
    before, after = (sum(np.prod(t.dims) for t in proto.graph.initializer) for proto in (original, result))
    assert (share - 0.1) * before < after <= share * before
    assert (ops(result) == ops(original)) == (rewrite is passes.narrow)


@pytest.mark.parametrize("choice", [{"skip": ["sec*"]}, {"only": ["first"]}])
def test_excluded_layers_keep_their_weights(choice):
    original = mlp()
    result = optimize(original, feeds(60, x=(1, 64)), size=0.7, weights="fp16", **choice).model
    assert all(tensor in result.graph.initializer for tensor in original.graph.initializer[2:])


def test_float16_models_stay_float16():
    original = mlp()
    for tensor in original.graph.initializer:
        tensor.CopyFrom(
            onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float16), tensor.name)
        )
    for value in (*original.graph.input, *original.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    result, report = optimize(original, feeds(80, x=(1, 64)), size=0.5)
    assert run(result, {"x": np.ones((1, 64), np.float16)})[0].dtype == np.float16
    assert report.outputs[0].drift < 0.02


@pytest.mark.parametrize(
    ("count", "options", "kind", "message"),
    [
        (60, {"size": 0.001}, BudgetError, r"the least that can is 0\.0\d"),
        (60, {"size": 0.2, "max_drift": 1e-6}, BudgetError, "can be kept to"),
        (20, {}, DataError, "needs 32 different ones, and the data has 20"),
        (0, {"flops": 0.5}, UsageError, "--calib"),
        (60, {"flops": 0.5, "size": 0.5}, UsageError, "only one"),
        (60, {"flops": 50}, UsageError, "share to keep"),
        (60, {"skip": ["typo"]}, UsageError, "no layer's name matches"),
    ],
)
def test_what_cannot_be_done_is_a_typed_error(count, options, kind, message):
    with pytest.raises(kind, match=message):
        optimize(mlp(), feeds(count, x=(1, 64)) or None, **options)


@pytest.mark.parametrize("method", ["auto", "svd"])
def test_a_vocabulary_needs_no_square_matrix(method):
    weight = decaying(np.random.default_rng(0), 32, 100_000)
    original = model("(float[N, 32] x) => (float[N, 100000] logits) { logits = MatMul(x, w) }", w=300 * weight)
    report = optimize(original, feeds(60, x=(1, 32)), size=0.5, method=method).report
    assert report.layers[0].form == "matrix"
    assert report.outputs[0].drift < 0.01


def test_a_layers_name_covers_all_of_its_factors():
    text = "(float[1, 64, 8, 8] x) => (float[1, 64, 6, 6] y) { [conv] y = Conv(x, w) }"
    original, samples = model(text, w=(64, 64, 3, 3)), feeds(40, x=(1, 64, 8, 8))
    result = optimize(original, samples, method="tucker", flops=0.5, only=["conv"], weights="fp16").model
    kernels = [tensor.data_type for tensor in result.graph.initializer if len(tensor.dims) == 4]
    assert kernels == [onnx.TensorProto.FLOAT16] * 3


def test_a_budget_past_the_limit_ends_with_a_sentence_that_says_so(cli):
    status, out, _ = cli("optimize", CNN, "-o", "s.onnx", "--calib", CALIBRATION, "--flops", 0.02, "--report", "r.json")
    (drift,) = json.loads(Path("r.json").read_text())["outputs"]
    assert (status, drift["changed"]) == (0, round((1 - drift["agreement"]) * drift["answers"]))
    assert "over the drift limit" in out.splitlines()[-1]
    assert f"{drift['changed']} of its {drift['answers']} held-out answers changed" in out.splitlines()[-1]


@pytest.mark.parametrize(("fixed", "is_lossy"), [(0, True), (1e6, False)])
def test_a_loss_that_buys_no_speed_is_not_taken(fixed, is_lossy):
    class Counting(Cpu):
        name, capabilities = "counting", Capabilities()

        def time(self, op):
            return op.macs + fixed * (op.op_type == "Relu")

    report = optimize(mlp(), feeds(100, x=(1, 64)), target=Counting()).report
    assert (report.after.macs < report.before.macs) == is_lossy
    assert any("the model is exact" in note for note in report.notes) != is_lossy


def test_latency_on_the_cpu_is_met_only_by_the_clock(monkeypatch):
    monkeypatch.setattr("hssvd_onnx.compression.search.time_graphs", lambda *_, **__: [1.0, 1.0])
    with pytest.raises(BudgetError, match="the least that can is 1"):
        optimize(SAMPLES / "transformer.onnx", np.load(CALIBRATION)["images"][:60], latency=0.95)


def test_an_input_whose_default_is_rewritten_is_named():
    original = mlp()
    original.graph.input.append(onnx.helper.make_tensor_value_info("b2", onnx.TensorProto.FLOAT, [32]))
    result, report = optimize(original, feeds(60, x=(1, 64)), size=0.3)
    assert [value.name for value in result.graph.input] == ["x"]
    assert "these inputs with a stored default can no longer be fed: b2" in report.notes


def test_a_cut_is_made_at_the_shape_of_the_data():
    text = "(float[N, 3, H, W] x) => (float[N, 4, W] z) { h = Conv(x, w) y = Squeeze(h, rows) z = Relu(y) }"
    result = optimize(model(text, w=(4, 3, 21, 1), rows=[2]), feeds(40, x=(1, 3, 21, 9)), outputs=["y"]).model
    assert [value.name for value in result.graph.output] == ["y"]
    onnx.checker.check_model(result, full_check=True)


def test_without_turns_axes_off_and_the_summary_says_what_was_done(cli):
    onnx.save(mlp(), "m.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((100, 64), np.float32))
    command = "optimize m.onnx -o s.onnx --calib x.npy --size 0.5 --without".split()
    status, out, _ = cli(*command, "rank,depth")
    assert status == 0
    assert "a layer was narrowed (2 times)" in out
    assert "factorized" not in out
    assert cli(*command, "ranks")[0] == cli(*command, "rank", "--method", "svd")[0] == 2
