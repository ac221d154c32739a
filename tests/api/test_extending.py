import json
import os
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import SAMPLES, accuracy, assert_same, decaying, error, feeds, mlp, model

import hssvd_onnx
from hssvd_onnx import UsageError


def test_the_sample_metric_pass_and_target_run_as_their_file_says(cli):
    Path("samples").symlink_to(SAMPLES)
    command = runpy.run_path("samples/extensions.py")["__doc__"].split("hssvd-onnx")[1].replace("\\\n", "")
    assert cli(*shlex.split(command), "--report", "r.json")[0] == 0
    report = json.loads(Path("r.json").read_text())
    assert (report["target"], report["time_is"]) == ("dsp", "estimated")
    assert len(report["exact"]["pool_before_relu"]) == 4
    assert all(rank % 8 == 0 for layer in report["layers"] for rank in layer["ranks"] if layer["form"] != "hssvd")
    assert report["after"]["time_us"] < report["before"]["time_us"] / 2
    assert accuracy("small.onnx") == pytest.approx(report["score_after"])
    assert report["score_after"] >= accuracy("samples/cnn.onnx") - 1


def test_a_pass_that_changes_the_outputs_is_undone():
    def careless(model):
        model.graph.node[1].op_type = "Tanh"
        return model

    result, report = hssvd_onnx.optimize(mlp(), rewrites=[careless])
    assert "careless was undone" in report.notes[0]
    assert_same(mlp(), result, feeds(1, x=(2, 64))[0])


def test_code_that_cannot_be_used_gets_one_line(cli):
    onnx.save(mlp(), "m.onnx")
    Path("mine.py").write_text("def nothing(model): pass")
    for option, reference, cause in [
        ("--pass", "mine.py", "FILE.py:NAME"),
        ("--pass", "mine.py:nothing", "the pass nothing failed"),
        ("--eval", "absent.py:f", "can't load 'f'"),
        ("--target", "mine.py:nothing", "lacks a part"),
    ]:
        status, _, err = cli("optimize", "m.onnx", "-o", "out.onnx", option, reference)
        assert (status, err.count("\n")) == (2, 1)
        assert cause in err
    with pytest.raises(UsageError, match="needs --eval"):
        hssvd_onnx.optimize(mlp(), max_drop=1)


def test_the_olive_pass_halves_the_macs(tmp_path):
    paths = SAMPLES / "olive_pass.py", SAMPLES / "cnn.onnx", SAMPLES / "calibration.npz", tmp_path / "small.onnx"
    quiet = os.environ | {"OLIVE_DISABLE_TELEMETRY": "1"}
    subprocess.run([sys.executable, *paths], check=True, cwd=tmp_path, env=quiet)
    before, after = (hssvd_onnx.inspect(path).totals.macs for path in paths[1::2])
    assert after <= before / 2
    assert accuracy(paths[3]) > accuracy(paths[1]) - 1


def test_the_sample_form_is_short_and_wins_only_the_layer_that_suits_it(cli):
    rng = np.random.default_rng(0)
    kernel = np.einsum("oi,ihw->oihw", rng.standard_normal((32, 32)), rng.standard_normal((32, 3, 3))) / 17
    text = """(float[1, 32, 9, 9] x) => (float[1, 32, 5, 5] y) {
        [suited] a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, u) b = Sin(a) [other] y = Conv<pads=[1,1,1,1]>(b, w) }"""
    original = model(text, u=kernel, w=decaying(rng, 32, 288).reshape(32, 32, 3, 3))
    onnx.save(original, "m.onnx")
    np.savez("x.npz", x=rng.standard_normal((60, 32, 9, 9), np.float32))
    command = "optimize m.onnx -o s.onnx --calib x.npz --size 0.4 --report r.json --pass".split()
    assert cli(*command, f"{SAMPLES / 'separable.py'}:separable")[0] == 0
    suited, other = json.loads(Path("r.json").read_text())["layers"]
    assert (suited["form"], suited["ranks"], suited["macs_after"]) == ("separable", [1], 25 * 32 * (9 + 32))
    assert other["form"] != "separable"
    assert error(original, "s.onnx", feeds(1, x=(1, 32, 9, 9))[0]) < 0.01
    assert len((SAMPLES / "separable.py").read_text("utf-8").splitlines()) < 60
