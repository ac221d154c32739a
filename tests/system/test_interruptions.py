"""A run that is stopped while it writes, in a process of its own."""

import signal
import subprocess
import sys

import numpy as np
import onnx
import pytest
from graphs import SAMPLES, mlp
from PIL import Image

from hssvd_onnx.data.images import Preprocessing
from hssvd_onnx.data.readers import Reader
from hssvd_onnx.graph.io import load_graph

HALF_WRITTEN = """
import os, pathlib, signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background inherits none
def write(path, data, real=pathlib.Path.write_bytes):
    real(path, data[:100])
    os.kill(os.getpid(), {})
    time.sleep(30)
pathlib.Path.write_bytes = write
"""
FULL = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))"


def stopped(folder, setup, *arguments):
    onnx.save(mlp(), folder / "m.onnx")
    np.save(folder / "x.npy", np.random.default_rng(0).standard_normal((100, 64)))
    (folder / "out.onnx").write_text("earlier")
    code = f"{setup}\nfrom hssvd_onnx.cli import main; main()"
    command = [sys.executable, "-B", "-c", code, "optimize", "m.onnx", "-o", "out.onnx", "--no-cache", *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert (folder / "out.onnx").read_text() == "earlier"
    assert "Traceback" not in result.stderr
    return result, {path.name for path in folder.iterdir()} - {"m.onnx", "x.npy", "out.onnx"}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(tmp_path, number):
    result, left = stopped(tmp_path, HALF_WRITTEN.format(int(number)))
    assert (result.returncode, left) == (128 + number, set())


def test_a_kill_leaves_only_a_hidden_folder(tmp_path):
    _, (left,) = stopped(tmp_path, HALF_WRITTEN.format(int(signal.SIGKILL)))
    assert left.startswith(".hssvd-")


@pytest.mark.parametrize("arguments", [(), ("--calib", "x.npy")], ids=["for the model", "for the samples"])
def test_no_room_gets_one_line(tmp_path, arguments):
    result, left = stopped(tmp_path, FULL, *arguments)
    assert (result.returncode, result.stderr.count("\n"), left) == (2, 1, set())


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffété/a b.JPG\r\n\r\n  \r\nété/c.png",
        "./été/a b.JPG \nété\\c.png\n\n",
        '"e\u0301te\u0301/a b.JPG"\rété/c.png\r',
    ],
)
def test_a_list_as_people_save_it_gives_the_same_samples(tmp_path, text):
    (tmp_path / "été").mkdir()
    for shade, name in enumerate(("a b.JPG", "c.png")):
        Image.new("L", (9, 9), 100 * shade).save(tmp_path / "été" / name)
    (tmp_path / "dataset.txt").write_bytes(text.encode())
    graph = load_graph(SAMPLES / "cnn.onnx")
    samples = Reader(graph, {}, Preprocessing(mean=(0,), std=(1,))).feeds(tmp_path / "dataset.txt")
    assert [feed["images"].mean() for feed in samples] == [0, 100]
