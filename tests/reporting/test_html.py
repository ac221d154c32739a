import os
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from graphs import feeds, mlp

import hssvd_onnx

HOSTILE = '</td><script>document.title="run"</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts, self.attributes = [], [], set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def report():
    proto = mlp()
    proto.graph.node[0].name = HOSTILE
    return hssvd_onnx.optimize(proto, feeds(200, x=(1, 64)), size=0.6, method="factorize", skip=["second"]).report


def test_the_page_shows_each_layer_and_fetches_nothing(report):
    page = Page(hssvd_onnx.to_html(report, HOSTILE))
    assert {HOSTILE, "matrix", str(report.layers[0].ranks[0]), "100.0%", "second"} <= set(page.texts)
    assert "1 because --skip or --only excludes it" in page.texts
    assert page.tags.count("circle") == page.tags.count("polyline") == 1
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes


def test_the_layers_and_the_curve_agree_with_the_totals(report):
    assert sum(layer.macs_after for layer in report.layers) == report.after.macs
    curve, (output,) = report.trade_off, report.outputs
    assert curve.share == report.after.parameters / report.before.parameters
    assert curve.drifts[curve.shares.index(curve.share)] == pytest.approx(output.drift / output.limit)
    assert curve.drifts == sorted(curve.drifts, reverse=True)


def test_sweeps_and_runs_without_data_have_pages():
    swept = hssvd_onnx.sweep(mlp(), feeds(100, x=(1, 64)), shares=[0.5, 0.3, 0.001])
    assert Page(hssvd_onnx.to_html(swept)).tags.count("circle") == 2
    assert "svg" not in Page(hssvd_onnx.to_html(hssvd_onnx.optimize(mlp()).report)).tags


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_chromium_builds_the_same_page(report, tmp_path):
    text = hssvd_onnx.to_html(report)
    (tmp_path / "r.html").write_text(text, "utf-8")
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync".split()
    )
    flags += ["--disable-component-update", *["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]
    command = ["chromium", *flags, f"--user-data-dir={tmp_path}/profile", "--dump-dom", (tmp_path / "r.html").as_uri()]
    shown = Page(subprocess.run(command, capture_output=True, check=True, encoding="utf-8", timeout=120).stdout)
    assert list(filter(None, shown.texts)) == list(filter(None, Page(text).texts))
