import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import mlp

from hssvd_onnx.cli.parsing import spread_outputs


@pytest.fixture(autouse=True)
def inputs(cli):
    onnx.save(mlp(), "model.onnx")
    x = np.random.default_rng(0).standard_normal((60, 64), np.float32)
    for name, arrays in {"good": x, "few": x[:5], "wide": x.T, "whole": x.astype(int), "nan": x * np.nan}.items():
        np.savez(name, x=arrays)
    np.savez("misnamed", y=x)
    Path("cut.onnx").write_bytes(Path("model.onnx").read_bytes()[:999])
    Path("text.onnx").write_text("not a model")
    Path("empty.onnx").touch()


def files():
    return {path: path.read_bytes() for path in Path().iterdir()}


def test_optimize_reports_and_verify_agrees(cli):
    status, out, err = cli(
        *["optimize", "model.onnx", "-o", "small.onnx", "--calib", "good.npz", "--size", "0.5", "--report", "r.json"]
    )
    report = json.loads(Path("r.json").read_text())
    assert (status, err, report["version"]) == (0, "", 1)
    assert report["after"]["bytes"] == Path("small.onnx").stat().st_size < 0.3 * report["before"]["bytes"]
    assert "--weights keep" in out
    status, out, _ = cli(*["verify", "model.onnx", "small.onnx", "--calib", "good.npz", "--json"])
    assert (status, json.loads(out)["outputs"]) == (0, report["outputs"])
    assert cli(*["verify", "model.onnx", "small.onnx", "--calib", "good.npz", "--max-drift", "1e-9"])[0] == 3
    onnx.save(mlp(seed=1), "other.onnx")
    assert cli("verify", "model.onnx", "other.onnx")[0] == 3
    assert cli("verify", "model.onnx", "model.onnx")[0] == 0


def test_inspect_counts_at_the_given_shape(cli):
    report = json.loads(cli(*["inspect", "model.onnx", "--input-shape", "x=3,64", "--json"])[1])
    assert [layer["macs"] for layer in report["layers"]] == [3 * 64 * 128, 3 * 128 * 32]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("missing.onnx", 2, "No such file"),
        ("cut.onnx", 2, "truncated"),
        ("text.onnx", 2, "not an ONNX model"),
        ("empty.onnx", 2, "not an ONNX model"),
        ("model.onnx --calib missing.npz", 2, "No such file"),
        ("model.onnx --calib wide.npz", 2, "shape"),
        ("model.onnx --calib whole.npz", 2, "int64"),
        ("model.onnx --calib misnamed.npz", 2, "'x'"),
        ("model.onnx --calib nan.npz", 2, "NaN"),
        ("model.onnx --calib few.npz", 2, "too few samples"),
        ("model.onnx --calib good.npz --flops 0.001", 3, "can't be met"),
        ("model.onnx --flops 0.5", 2, "--calib"),
        ("model.onnx --input-shape x=1,65", 2, "--input-shape"),
        ("model.onnx --input-shape x=a", 2, "numbers"),
        ("model.onnx --method best", 2, "--method is one of"),
        ("model.onnx -o model.onnx", 2, "overwrite an input"),
        ("model.onnx --calib good.npz -o good.npz", 2, "overwrite an input"),
        ("model.onnx --algorithm mmse", 2, "--algorithm applies to a .rknn"),
        ("model.onnx --meta a=b", 2, "--meta applies to a .rknn"),
        ("model.onnx -o small.rknn --algorithm gdq", 2, "--algorithm is one of"),
        ("model.onnx -o small.rknn --algorithm mmse", 2, "--algorithm applies to int8"),
        ("model.onnx -o small.rknn --dtype i8", 2, "needs sample inputs"),
        ("model.onnx -o small.rknn --calib good.npz --toolkit-version new", 2, "--toolkit-version"),
        ("model.onnx --calib good.npz --method quantize", 2, "needs --dtype i8"),
        ("model.onnx --simulate good.npz out.npz", 2, "--simulate applies to a .rknn"),
        ("model.onnx -o small.rknn --simulate good.npz good.npz", 2, "overwrite an input"),
        ("model.onnx -o small.rknn --simulate good.npz out.npy", 2, "writes a .npz"),
        ("model.onnx --calib good.npz --preset imagenet", 2, "--preset applies to image files"),
        ("model.onnx --calib good.npz --tokenizer t.json", 2, "--tokenizer applies"),
        ("model.onnx --calib good.npz --finetune 1s --labels few.npz", 2, "labels"),
        ("model.onnx --max-drift 0.1", 2, "--max-drift needs sample inputs"),
        ("model.onnx --output-kind features=values", 2, "--output-kind needs sample inputs"),
        ("model.onnx --mean 0 --std 255", 2, "--mean applies to image files"),
        ("model.onnx -o nowhere/small.onnx", 2, "not a writable folder"),
    ],
)
def test_bad_input_gets_one_line_and_changes_no_file(cli, arguments, status, cause):
    before = files()
    code, out, err = cli("optimize", "-o", "small.onnx", *arguments.split())
    assert (code, out, err.count("\n")) == (status, "", 1)
    assert cause in err
    assert files() == before


def test_external_data_is_read_and_never_overwritten(cli):
    onnx.save(mlp(), "split.onnx", save_as_external_data=True, location="weights.bin")
    assert cli("optimize", "split.onnx", "-o", "weights.bin")[0] == 2
    assert cli("optimize", "split.onnx", "-o", "small.onnx")[0] == 0
    Path("weights.bin").unlink()
    assert "external data" in cli("inspect", "split.onnx")[2]


def test_names_from_a_model_stay_text(cli):
    proto = mlp()
    proto.graph.node[0].name = "[bold]\x1b[2J[/oops]"
    onnx.save(proto, "odd.onnx")
    assert r"[bold]\x1b[2J[/oops]" in cli("inspect", "odd.onnx")[1]


def test_outputs_takes_several_names():
    assert spread_outputs(["m", "--outputs", "a", "b", "-o", "x"]) == [
        "m",
        "--outputs",
        "a",
        "--outputs",
        "b",
        "-o",
        "x",
    ]


def test_help_loads_no_heavy_library():
    script = "import sys, hssvd_onnx.cli; print({'numpy', 'onnx', 'onnxruntime'} & sys.modules.keys())"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "set()\n"
    )


def in_a_process(*arguments, **environment):
    variables = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | environment
    return subprocess.run([sys.executable, *arguments], capture_output=True, check=True, env=variables).stdout


def test_tables_print_in_a_code_page_without_arrows():
    assert b"64?128" in in_a_process("-m", "hssvd_onnx", "inspect", "model.onnx", PYTHONIOENCODING="cp1252")


def test_telemetry_is_off_before_onnxruntime_loads():
    script = "import os, sys, hssvd_onnx; print(os.environ['ORT_DISABLE_TELEMETRY'], 'onnxruntime' in sys.modules)"
    assert in_a_process("-c", script).split() == [b"1", b"False"]
