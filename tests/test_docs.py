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


def test_the_streaming_page_shrinks_its_sample(cli, capsys, monkeypatch):
    optimizing, scoring = blocks("docs/streaming.md", "sh")[0].splitlines()
    assert cli(*shlex.split(optimizing)[1:])[0] == 0
    monkeypatch.setattr(sys, "argv", shlex.split(scoring)[1:])
    runpy.run_path("samples/stream.py", run_name="__main__")
    before, after = map(float, re.findall(r"([\d.]+) dB", capsys.readouterr().out))
    assert after > before - 0.1
    assert Path("small.onnx").stat().st_size < Path("samples/denoiser.onnx").stat().st_size / 3


def test_the_decompositions_example_holds():
    names = {}
    exec(blocks("docs/api.md", "python")[2], names)
    assert names["split"].ranks == (64, 8, 6)


def test_every_link_leads_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            text = (page.parent / file if file else page).read_text("utf-8")
            headings = [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in re.findall("(?m)^#+ (.*)", text)]
            assert not anchor or anchor in headings, (page, file, anchor)


@pytest.mark.parametrize("index", [0, 1])
def test_the_api_examples_make_smaller_models(index):
    names = {}
    exec(blocks("docs/api.md", "python")[index], names)
    assert names["model"].ByteSize() < 500_000
