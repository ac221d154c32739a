import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from graphs import SAMPLES, error, feeds, mlp

import hssvd_onnx
from hssvd_onnx import BudgetError, UsageError
from hssvd_onnx.calibration import cache

X, FRESH = feeds(200, x=(1, 64)), feeds(1, 9, x=(200, 64))[0]
KINDS = {"features": "features"}


def score(proto):
    return 100 - 100 * error(mlp(), proto, FRESH)


def calibrates(proto, data, **options):
    stages = set()
    result = hssvd_onnx.optimize(proto, data, progress=lambda stage, *_: stages.add(stage), **options)
    return "calibrating" in stages, result.model


def test_a_sweep_calibrates_once_and_describes_the_files_that_it_writes(tmp_path):
    steps = []
    result = hssvd_onnx.sweep(
        mlp(),
        X,
        shares=[0.2, 0.6, 0.001, 0.1],
        output_kinds=KINDS,
        folder=tmp_path / "new",
        progress=lambda *step: steps.append(step[:2]),
    )
    *met, unmet = result.points
    assert steps.count(("calibrating", 0)) == 1
    assert [point.share for point in met] == [0.6, 0.2, 0.1]
    assert "the least that can" in unmet.reason
    drifts = [point.report.outputs[0].drift for point in met]
    assert drifts == sorted(drifts)
    for point, drift in zip(met, drifts, strict=True):
        assert hssvd_onnx.inspect(point.file).totals.macs <= point.share * point.report.before.macs
        assert hssvd_onnx.verify(mlp(), point.file, X, output_kinds=KINDS).outputs[0].drift == pytest.approx(
            drift, rel=1e-3
        )
    assert result.best == min(x.share for x in met if x.report.outputs[0].upper <= x.report.outputs[0].limit)


def test_the_command_prints_a_row_for_each_budget(cli):
    onnx.save(mlp(), "m.onnx")
    np.save("x.npy", np.concatenate([feed["x"] for feed in X]))
    status, out, _ = cli(*"sweep m.onnx --calib x.npy --budget size --shares 0.5,0.3 --report r.json".split())
    assert status == 0
    assert [line.split()[0] for line in out.splitlines()[2:4]] == ["0.5", "0.3"]
    assert len(json.loads(Path("r.json").read_text())["points"]) == 2
    assert sorted(path.name for path in Path().iterdir()) == ["m.onnx", "r.json", "x.npy"]


def test_the_users_metric_replaces_the_drift_limit():
    tight, loose = (hssvd_onnx.optimize(mlp(), X, method="svd", evaluate=score, max_drop=drop) for drop in (0.3, 20))
    assert 99.7 <= score(tight.model) == tight.report.score_after
    assert 80 <= score(loose.model) < 99.7
    assert loose.report.after.macs < tight.report.after.macs < tight.report.before.macs
    with pytest.raises(BudgetError, match="the metric falls from 100 to"):
        hssvd_onnx.optimize(mlp(), X, method="svd", flops=0.1, evaluate=score, max_drop=0.01)
    assert hssvd_onnx.sweep(mlp(), X, method="svd", shares=[0.6, 0.1], evaluate=score, max_drop=0.05).best == 0.6


@pytest.mark.parametrize(("metric", "message"), [(lambda _: 1 / 0, "ZeroDivisionError"), (lambda _: np.nan, "finite")])
def test_a_broken_metric_is_named(metric, message):
    with pytest.raises(UsageError, match=message):
        hssvd_onnx.optimize(mlp(), X, evaluate=metric, max_drop=1)


def test_statistics_are_reused_for_the_same_model_and_data_only(tmp_path):
    cnn, images = SAMPLES / "cnn.onnx", np.load(SAMPLES / "calibration.npz")["images"][:48]
    first, again = (calibrates(cnn, images, flops=0.5, cache=tmp_path) for _ in range(2))
    assert (first[0], again[0]) == (True, False)
    assert first[1] == again[1]
    assert calibrates(mlp(), X, flops=0.5, cache=tmp_path)[0]
    assert not calibrates(mlp(), X[::-1], size=0.3, cache=tmp_path)[0]
    assert calibrates(mlp(seed=1), X, flops=0.5, cache=tmp_path)[0]
    assert calibrates(mlp(), X[:100], flops=0.5, cache=tmp_path)[0]
    assert calibrates(mlp(), X, flops=0.5, cache=tmp_path, output_kinds={"features": "values"})[0]


def test_the_cache_survives_damage_and_stays_within_its_size(tmp_path, monkeypatch):
    calibrates(mlp(), X, flops=0.5, cache=tmp_path)
    (file,) = tmp_path.iterdir()
    monkeypatch.setattr(cache, "MOST_BYTES", 1.5 * file.stat().st_size)
    os.truncate(file, 1000)
    assert [calibrates(mlp(), X, flops=0.5, cache=tmp_path)[0] for _ in range(2)] == [True, False]
    calibrates(mlp(seed=1), X, flops=0.5, cache=tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    assert not file.exists()


def test_cuda_is_asked_for_only_when_calibrating_and_only_if_it_is_there(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(UsageError, match="onnxruntime-gpu"):
        hssvd_onnx.optimize(mlp(), X, provider="cuda")
    asked, real = [], ort.InferenceSession
    monkeypatch.setattr(ort, "get_available_providers", lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    monkeypatch.setattr(ort, "InferenceSession", lambda m, o, ways: asked.append(ways[0]) or real(m, o, ways[-1:]))
    with pytest.raises(UsageError, match="can't start CUDA"):
        hssvd_onnx.optimize(mlp(), X, provider="cuda")
    monkeypatch.setattr(real, "get_providers", lambda _: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    asked.clear()
    hssvd_onnx.optimize(mlp(), X, flops=0.5, provider="cuda")
    assert asked.count("CUDAExecutionProvider") == 3  # to see that it starts, forwards and backwards
    assert asked[-1] == "CPUExecutionProvider"


def test_a_point_that_is_over_for_its_ranks_is_still_stored_in_float16():
    (point,) = hssvd_onnx.sweep(mlp(), X, shares=[0.1], max_drift=1e-3, weights="fp16").points
    assert point.report.outputs[0].upper > 1e-3
    assert point.report.float16_bytes_saved
