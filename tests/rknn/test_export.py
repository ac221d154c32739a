"""The tests that take `toolkit` build real models, and run when HSSVD_TEST_RKNN is set."""

import json
import os
import platform
import re
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from graphs import SAMPLES, assert_same, detector, feeds, mlp, model, ops

from hssvd_onnx import BudgetError, ModelError, Preprocessing, ToolkitError, UsageError, export, optimize, verify
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.trace import trace
from hssvd_onnx.rknn.board import custom_string, metadata_yaml
from hssvd_onnx.rknn.prepare import static_model

CALIBRATION = SAMPLES / "calibration.npz"
toolkit = pytest.mark.skipif(not os.environ.get("HSSVD_TEST_RKNN"), reason="set HSSVD_TEST_RKNN to install the toolkit")


@toolkit
def test_one_command_takes_the_sample_to_an_rknn_model(cli):
    status, out, _ = cli(
        *("optimize", SAMPLES / "cnn.onnx", "-o", "small.rknn", "--calib", CALIBRATION, "--report", "r.json"),
        *("--mean", "0", "--std", "255", "--meta", "rate=16000"),
    )
    assert status == 0
    assert "librknnrt.so 2.3.2" in out
    assert sorted(path.name for path in Path().iterdir()) == ["metadata.yaml", "r.json", "small.onnx", "small.rknn"]
    report = json.loads(Path("r.json").read_text())["export"]
    (drift,) = report["outputs"]
    assert report["dtype"] == "i8"
    assert json.loads(Path("r.json").read_text())["outputs"] == [drift]
    assert verify(SAMPLES / "cnn.onnx", "small.onnx", CALIBRATION).outputs[0].drift / 2 < drift["drift"]
    assert drift["upper"] <= drift["limit"]
    assert report["predicted_npu_cycles"] == pytest.approx(report["npu_cycles"], rel=0.05)
    assert b"rate=16000" in Path("small.rknn").read_bytes()
    (described,) = yaml.safe_load(Path("metadata.yaml").read_text())["rknn"]["inputs"]
    assert (described["type"], described["shape"], described["std"]) == ("uint8", [1, 28, 28, 1], [255])


@toolkit
@pytest.mark.parametrize("head", ["keep", "raw"])
@pytest.mark.parametrize("classes", [1, 80])
def test_detectors_keep_their_detections_in_int8(classes, head, tmp_path):
    # Random weights give scores that are nowhere near zero, and so might be anything.
    kinds = {f"{name}{scale}": "scores" for name in ("scores", "score_sum") for scale in range(3) if head == "raw"}
    samples = feeds(20, images=(1, 3, 64, 64))
    report = export(detector(classes), tmp_path / "m.rknn", samples, head=head, output_kinds=kinds, dtype="i8")
    assert (report.dtype, len(report.outputs)) == ("i8", 9 if head == "raw" else 1)
    assert report.outputs[0].agreement > 0.9


@toolkit
def test_where_int8_is_over_the_limit_float16_is_built_unless_int8_was_named(tmp_path):
    text = """(float[1, 3, 8, 8] x) => (float[1, 8, 8, 8] y) {
        large = Conv(x, u) small = Conv(x, w) y = Concat<axis=1>(large, small) }"""
    proto = model(text, u=np.full((4, 3, 1, 1), 1e3), w=(4, 3, 1, 1))
    with pytest.raises(BudgetError, match="--dtype fp"):
        export(proto, tmp_path / "m.rknn", feeds(20, x=(1, 3, 8, 8)), dtype="i8")
    assert not list(tmp_path.iterdir())
    report = export(proto, tmp_path / "m.rknn", feeds(20, x=(1, 3, 8, 8)))
    assert (report.dtype, report.outputs[0].upper < report.outputs[0].limit) == ("fp", True)
    assert "this build is float16, because no layer could be in int8" in report.notes[0]


@toolkit
def test_the_float_model_beside_a_build_replaces_neither_the_input_nor_the_users_own(cli):
    onnx.save(mlp(), "m.onnx")
    original = Path("m.onnx").read_bytes()
    assert [cli("optimize", "m.onnx", "-o", "m.rknn")[0] for _ in range(2)] == [0, 0]
    assert Path("m.onnx").read_bytes() == original
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "m.optimized.onnx", "m.rknn", "metadata.yaml"]
    Path("m.optimized.onnx").write_text("mine")
    assert cli("optimize", "m.onnx", "-o", "m.rknn")[0] == 2
    assert Path("m.optimized.onnx").read_text() == "mine"


@toolkit
def test_a_budget_past_the_limit_is_built_and_said_to_be(cli):
    onnx.save(mlp(), "m.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((60, 64), np.float32))
    status, out, _ = cli(*"optimize m.onnx -o s.rknn --calib x.npy --size 0.13".split())
    assert (status, out.count("over the drift limit")) == (0, 1)
    assert out.rstrip().endswith("held-out answers changed.")


@toolkit
def test_a_streaming_build_is_judged_on_its_own_states(tmp_path):
    """The state moves by less than an int8 step at a time, which no single step shows. It is shaped like an image."""
    proto = model(
        """(float[1, 4, 16] x, float[1, 1, 4, 16] h) => (float[1, 4, 16] y, float[1, 1, 4, 16] hn) {
            p = MatMul(x, u) q = Add(p, b) a = Tanh(q) new = Mul(a, fast) old = Mul(h, slow) hn = Add(old, new)
            mean = Squeeze(hn, first) y = MatMul(mean, w) }""",
        **{"u": (16, 16), "b": np.linspace(-1, 1, 16), "w": (16, 16), "slow": 0.995, "fast": 0.005, "first": [0]},
    )
    data, kinds = {"x": np.random.default_rng(0).standard_normal((8, 300, 1, 4, 16), np.float32)}, {"y": "features"}
    assert export(proto, tmp_path / "m.rknn", data, output_kinds=kinds).dtype == "fp"
    with pytest.raises(BudgetError, match="int8 moved"):
        export(proto, tmp_path / "m.rknn", data, output_kinds=kinds, dtype="i8", algorithm="normal")


@toolkit
def test_an_operator_that_no_board_runs_is_refused_by_name(tmp_path):
    proto = model("(float[1, 4, 8] x) => (float[1, 4, 8] y) { h = MatMul(x, w) [bend] y = Atan(h) }", w=(8, 8))
    with pytest.raises(ModelError, match="can't lower Atan, at the node 'bend'"):
        export(proto, tmp_path / "m.rknn")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("mode", "rounding", "scale", "stays"),
    [
        ("asymmetric", "floor", 2.0, True),
        ("half_pixel", "round_prefer_floor", 2.0, True),
        ("half_pixel", "floor", 2.0, False),
        ("align_corners", "round_prefer_ceil", 1.5, False),
    ],
)
def test_a_nearest_resize_stays_only_if_a_board_picks_the_same_pixels(mode, rounding, scale, stays):
    resize = f'Resize<mode="nearest", nearest_mode="{rounding}", coordinate_transformation_mode="{mode}">'
    original = model(
        f"(float[1, 2, 6, 8] x) => (float[1, 2, ?, ?] y) {{ y = {resize}(x, , by) }}", by=[1, 1, scale, scale]
    )
    graph, (feed,) = load_graph(original), feeds(1, x=(1, 2, 6, 8))
    static = static_model(graph, trace(graph, feed), [])
    assert ("Resize" in ops(static)) == stays
    assert_same(original, static, feed, 0)


@toolkit
def test_several_inputs_nhwc_and_a_new_opset_export_for_another_chip(tmp_path):
    text = """(float[N, 8, 8, 3] image, float[N, 16] extra) => (float[N, 16] features, float[N, 16, 6, 6] hidden) {
        t = Transpose<perm=[0,3,1,2]>(image) c = Conv(t, w) hidden = Gelu(c)
        p = GlobalAveragePool(hidden) f = Flatten(p) features = Add(f, extra) }"""
    (tmp_path / "metadata.yaml").write_text("someone: else")
    report = export(
        *(model(text, 21, w=(16, 3, 3, 3)), tmp_path / "m.rknn", feeds(20, image=(1, 8, 8, 3), extra=(1, 16))),
        **{"target": "rk3568", "dtype": "fp", "preprocessing": Preprocessing("imagenet")},
    )
    assert report.drift < 1e-4
    assert report.estimated_us is None
    assert (tmp_path / "metadata.yaml").read_text() == "someone: else"


@toolkit
def test_the_halved_lstm_builds(tmp_path):
    small, report = optimize(SAMPLES / "lstm.onnx", CALIBRATION, size=0.49, target="rk3588", dtype="fp")
    assert report.after.macs <= report.before.macs / 2
    exported = export(small, tmp_path / "m.rknn", CALIBRATION, dtype="fp")
    assert exported.drift < 1e-3
    assert not [layer for layer in exported.cpu_layers if layer.startswith(("Conv", "MatMul"))]


@pytest.mark.parametrize(
    ("ending", "cause"), [("kill -SEGV $$", "crashed: Segmentation"), ("exit 1", "ValueError: no")]
)
def test_a_failing_toolkit_gives_a_short_message_and_its_log(tmp_path, ending, cause):
    fake = tmp_path / "python"
    fake.write_text(f'#!/bin/sh\n[ "$1" = -c ] && echo 2.3.2 && exit\necho chatter\necho "ValueError: no"\n{ending}\n')
    fake.chmod(0o755)
    with pytest.raises(ToolkitError, match=cause) as caught:
        export(SAMPLES / "cnn.onnx", tmp_path / "m.rknn", rknn_python=fake)
    log = Path(re.search(r"full log: (.*)\)", str(caught.value))[1])
    assert "chatter" in log.read_text()
    log.unlink()
    assert list(tmp_path.iterdir()) == [fake]


def test_what_the_toolkit_cannot_take_is_named_before_it_starts(tmp_path):
    def attempt(text, **options):
        export(model(text, w=(4, 4)), tmp_path / "m.rknn", rknn_python=sys.executable, **options)

    with pytest.raises(ModelError, match="Einsum, at the node 'mix'"):
        attempt('(float[2, 4] x) => (float[2, 4] y) { [mix] y = Einsum<equation="ij,jk->ik">(x, w) }')
    with pytest.raises(UsageError, match="--input-shape"):
        attempt("(float[1, T, 4] x) => (float[1, T, 4] y) { y = MatMul(x, w) }")
    with pytest.raises(UsageError, match="--calib"):
        attempt("(float[2, 4] x) => (float[2, 4] y) { y = MatMul(x, w) }", dtype="i8")


def test_a_mac_is_refused_before_any_work_but_can_optimize_for_the_npu(cli, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    status, _, err = cli("optimize", SAMPLES / "cnn.onnx", "-o", "small.rknn")
    assert (status, list(Path().iterdir())) == (2, [])
    assert "on the board" in err
    assert cli("optimize", SAMPLES / "cnn.onnx", "-o", "small.onnx", "--target", "rk3588")[0] == 0


@pytest.mark.parametrize(("opset", "activation"), [(9, "Relu"), (20, 'Gelu<approximate="tanh">'), (22, "Gelu")])
def test_the_toolkit_gets_static_shapes_and_an_opset_that_it_knows(opset, activation):
    text = f"(float[N, 3, H, W] x) => (float[N, 4, ?, ?] y) {{ h = Conv(x, w) y = {activation}(h) }}"
    original, (feed,) = model(text, opset, w=(4, 3, 3, 3)), feeds(1, x=(1, 3, 9, 9))
    graph = load_graph(original)
    static = static_model(graph, trace(graph, feed), [])
    assert 12 <= static.opset_import[0].version <= 19
    assert "Gelu" not in ops(static)
    assert onnx.printer.to_text(static.graph).count("[1,3,9,9]") == 1
    assert_same(original, static, feed)


def test_metadata_is_written_as_its_readers_expect():
    stored = {"names": str(dict.fromkeys(range(200), "a class")), "vocab": "500", "note": "a;b"}
    assert custom_string(stored, {"rate": "8"}) == ("vocab=500;rate=8", ["names", "note"])
    with pytest.raises(UsageError, match="--meta"):
        custom_string({}, {"k": "x" * 2000})
    parsed = yaml.safe_load(metadata_yaml(stored, {"inputs": [{"shape": [1, 64, 32, 3]}]}, [64, 32]))
    assert (parsed["names"][199], parsed["imgsz"], parsed["batch"]) == ("a class", [64, 32], 1)
