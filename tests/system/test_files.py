"""No file is replaced unless the command names it or we wrote it, and a named one keeps its permissions."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import assert_same, feeds, mlp

from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.io import save_model
from hssvd_onnx.rknn.board import metadata_path
from hssvd_onnx.system.files import is_replaceable

SWEEP = "sweep m.onnx --calib x.npy --budget size --shares 0.5 -o models".split()


@pytest.fixture(autouse=True)
def inputs(cli):
    onnx.save(mlp(), "m.onnx")
    np.save("x.npy", np.random.default_rng(0).standard_normal((60, 64), np.float32))


def test_permissions_and_links_survive(cli):
    Path("real").mkdir()
    Path("real/out.onnx").write_text("earlier")
    Path("real/out.onnx").chmod(0o600)
    Path("out.onnx").symlink_to("real/out.onnx")
    assert cli("optimize", "m.onnx", "-o", "out.onnx")[0] == 0
    assert Path("out.onnx").is_symlink()
    assert stat.S_IMODE(Path("out.onnx").stat().st_mode) == 0o600
    assert onnx.load("real/out.onnx").graph.node


@pytest.mark.parametrize("option", ["-o pipe.onnx", "-o out.onnx --report pipe.json"])
def test_special_files_are_refused(cli, option):
    os.mkfifo(pipe := option.split()[-1])
    status, _, err = cli("optimize", "m.onnx", *option.split())
    assert (status, Path(pipe).is_fifo(), Path("out.onnx").exists()) == (2, True, False)
    assert "not a regular file" in err


def test_a_sweep_replaces_its_own_models_and_no_others(cli):
    assert [cli(*SWEEP)[0] for _ in range(2)] == [0, 0]
    (path,) = Path("models").iterdir()
    edited = onnx.load(path)
    edited.doc_string = "mine now"
    onnx.save(edited, path)
    status, _, err = cli(*SWEEP)
    assert (status, onnx.load(path).doc_string) == (2, "mine now")
    assert "didn't write" in err


def test_a_refused_sweep_makes_no_folder(cli):
    assert cli(*SWEEP, "--skip", "typo")[0] == 2
    assert not Path("models").exists()


def test_a_signed_model_is_still_a_model():
    save_model(mlp(), Path("signed.onnx"), sign=True)
    assert is_replaceable(Path("signed.onnx"))
    assert not is_replaceable(Path("m.onnx"))
    assert_same(mlp(), onnx.load("signed.onnx"), feeds(1, x=(2, 64))[0], 0)


def test_a_large_models_data_takes_a_free_name(monkeypatch):
    monkeypatch.setattr("hssvd_onnx.graph.io._PROTOBUF_LIMIT", 1000)
    Path("out.onnx.data").write_text("mine")
    for _ in range(2):
        save_model(mlp(), Path("out.onnx"))
    assert Path("out.onnx.data").read_text() == "mine"
    assert sorted(path.name for path in Path().glob("*.data")) == ["out.onnx.2.data", "out.onnx.data"]
    assert_same(mlp(), onnx.load("out.onnx"), feeds(1, x=(2, 64))[0], 0)


def test_metadata_takes_a_name_that_is_ours():
    output = Path("a.rknn")
    Path("metadata.yaml").write_text("# Written by hssvd-onnx for 'a.rknn'\nbatch: 1\n")  # as the first release did
    assert metadata_path(output).name == "metadata.yaml"
    assert metadata_path(Path("b.rknn")).name == "b.metadata.yaml"
    Path("b.metadata.yaml").write_text("mine: true")
    with pytest.raises(UsageError, match="didn't write"):
        metadata_path(Path("b.rknn"))
