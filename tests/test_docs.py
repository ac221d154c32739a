import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture(autouse=True)
def samples(cli):
    Path("samples").symlink_to(ROOT / "samples")


def test_the_readme_optimizes_the_sample(cli, capsys, monkeypatch):
    command = re.search(r"hssvd-onnx (optimize samples.*)", blocks("README.md", "sh")[0])[1]
    assert cli(*shlex.split(command))[0] == 0
    monkeypatch.setattr(sys, "argv", ["score.py", "samples/cnn.onnx", "small.onnx"])
    runpy.run_path("samples/score.py")
    before, after = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert after > before - 1.5


@pytest.mark.parametrize("index", [0, 1])
def test_the_api_examples_make_smaller_models(index):
    names = {}
    exec(blocks("docs/api.md", "python")[index], names)
    assert names["model"].ByteSize() < 500_000
