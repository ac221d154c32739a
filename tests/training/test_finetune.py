import json
from itertools import groupby
from pathlib import Path

import numpy as np
import onnx
import pytest
from graphs import SAMPLES, decaying, detector, error, evaluator_of, feeds, mlp, model, run
from onnx import numpy_helper

import hssvd_onnx
from hssvd_onnx import DataError, ModelError, UsageError
from hssvd_onnx.training import trainer

X = np.random.default_rng(1).standard_normal((600, 64), np.float32)
FRESH = feeds(1, 7, x=(300, 64))[0]


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each look at the clock takes 10 ms, so that a time budget is a number of steps on any machine."""

    class Clock:
        now = 0.0

        @classmethod
        def monotonic(cls):
            cls.now += 0.01
            return cls.now

    monkeypatch.setattr(trainer, "time", Clock)
    monkeypatch.setattr("hssvd_onnx.training.distill.time", Clock)


def stored(proto):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def small(**options):
    return hssvd_onnx.optimize(mlp(), **options or {"method": "svd", "flops": 0.15}).model


@pytest.mark.parametrize(
    "options",
    [{"method": "hssvd", "ranks": (8, 2, 2), "weights": "fp16"}, {"method": "htt", "ranks": (6, 6)}],
    ids=["second level", "tensor-train"],
)
def test_every_stored_factor_is_trained_and_the_size_stays(options):
    given = small(**options)
    trained, report = hssvd_onnx.finetune(given, mlp(), X, time="3s")
    before, after = stored(given), stored(trained)
    assert trained.ByteSize() == given.ByteSize()
    assert all((after[name] != value).any() == (value.dtype.kind == "f") for name, value in before.items())
    assert error(mlp(), trained, FRESH) < 0.7 * error(mlp(), given, FRESH)
    assert report.outputs[0].drift < report.before[0].drift


def test_a_model_that_cannot_be_improved_comes_back_unchanged():
    trained, report = hssvd_onnx.finetune(mlp(), mlp(), X, time="1s")
    assert not report.training.improved
    assert all(np.array_equal(value, stored(trained)[name]) for name, value in stored(mlp()).items())


def test_training_that_diverges_stops_early_and_loses_nothing(monkeypatch):
    monkeypatch.setattr(trainer, "_RATE", 1e3)
    monkeypatch.setattr(trainer, "_MOST_RATE", 1e3)
    trained, report = hssvd_onnx.finetune(small(), mlp(), X, time="4s")
    assert report.training.seconds < 2
    assert error(mlp(), trained, FRESH) == error(mlp(), small(), FRESH)


def test_skipped_layers_keep_their_weights():
    given = small()
    after = stored(hssvd_onnx.finetune(given, mlp(), X, time="1s", skip=["first", "first/*"]).model)
    changed = {name for name, value in stored(given).items() if (value != after[name]).any()}
    assert changed
    assert all(name.startswith("second") for name in changed)


def test_a_killed_run_resumes_and_then_removes_its_checkpoint(tmp_path):
    def kill(stage, done, total):
        if stage == "training" and done >= 2:
            raise KeyboardInterrupt

    job = {"time": "4s", "checkpoint": tmp_path / "out.onnx"}
    with pytest.raises(KeyboardInterrupt):
        hssvd_onnx.finetune(small(), mlp(), X, progress=kill, **job)
    (left,) = tmp_path.iterdir()
    assert not hssvd_onnx.finetune(small(), mlp(), X[:300], **job).report.training.resumed
    assert left.exists()
    seen = []
    report = hssvd_onnx.finetune(small(), mlp(), X, progress=lambda *step: seen.append(step), **job).report
    assert report.training.resumed
    assert min(done for stage, done, _ in seen if stage == "training") >= 1
    assert not list(tmp_path.iterdir())


def test_labels_teach_what_the_original_does_not_know():
    original = mlp(outputs=20, name="logits")  # with fewer, its hidden layer would be held to the original's
    wanted = (X[:, 0] > 0).astype(int)
    order = np.r_[np.arange(600), np.arange(50)]  # duplicates must not shift the labels
    given = hssvd_onnx.optimize(original, method="svd", flops=0.5).model
    trained = hssvd_onnx.finetune(
        given, original, X[order], labels=wanted[order], time="4s", output_kinds={"logits": "logits"}
    ).model
    assert (run(trained, FRESH)[0][:, :2].argmax(1) == (FRESH["x"][:, 0] > 0)).mean() > 0.8


@pytest.mark.parametrize(
    ("labels", "message"),
    [(np.zeros(599, int), "599 labels for 600"), (np.full(600, 4), "from 0 to 3"), (np.zeros((600, 3)), "the shape")],
)
def test_labels_that_do_not_fit_are_refused(labels, message):
    original = mlp(outputs=4, name="logits")
    with pytest.raises(DataError, match=message):
        hssvd_onnx.finetune(original, original, X, labels=labels, time="1s")


def test_a_fixed_batch_and_ragged_lengths_train():
    rng = np.random.default_rng(0)
    original = model(
        """(float[1, T, 32] x) => (float[1, T, 32] features) {
            r = Reshape(x, s)  a = MatMul(r, v)  b = Tanh(a)  features = MatMul(b, w) }""",
        s=[1, -1, 32],
        v=2 * decaying(rng, 32, 32),
        w=decaying(rng, 32, 32),
    )
    data = [{"x": rng.standard_normal((1, rng.integers(3, 9), 32), np.float32)} for _ in range(80)]
    report = hssvd_onnx.optimize(original, data, method="svd", flops=0.2, finetune="1s").report
    assert report.training.loss_after < report.training.loss_before


@pytest.mark.parametrize("kind", ["logits", "probabilities", "scores", "features", "values", "detections", "raw"])
def test_each_kinds_gradient_is_that_of_its_loss(kind):
    last = {"probabilities": "Softmax", "scores": "Sigmoid"}.get(kind, "Identity")
    proto = model(f"(float[N, 8] x) => (float[N, 6] y) {{ a = MatMul(x, w)  y = {last}(a) }}", w=(8, 6))
    samples, kinds = feeds(9, x=(3, 8)), {"y": kind}
    if kind in ("detections", "raw"):
        proto, samples, kinds = detector(3), feeds(9, images=(1, 3, 64, 64)), {}
        proto = hssvd_onnx.optimize(proto, head="raw").model if kind == "raw" else proto
    evaluator, rng, feed = evaluator_of(proto, samples, **kinds), np.random.default_rng(0), samples[0]
    session = evaluator.session
    original, new = session(feed), session({name: 0.97 * value for name, value in feed.items()})
    step = {name: 1e-2 * (new[name] - value) * rng.random(value.shape, np.float32) for name, value in original.items()}
    ends = [
        evaluator.loss(feed, original, {name: new[name] + sign * step[name] for name in new}, 3) for sign in (1, -1)
    ]
    predicted = sum(np.vdot(value, step[name]) for name, value in evaluator.gradients(feed, original, new, 3).items())
    assert predicted == pytest.approx((ends[0] - ends[1]) / 2, rel=0.03)


def test_the_command_trains_an_image_model(cli):
    np.save("images.npy", np.load(SAMPLES / "calibration.npz")["images"][:100])
    original = SAMPLES / "cnn.onnx"
    assert cli("optimize", original, "-o", "small.onnx", "--method", "kcpstack", "--flops", "0.2")[0] == 0
    command = "finetune small.onnx --calib images.npy -o out.onnx --time 0.8s --report r.json --teacher".split()
    status, out, _ = cli(*command, original)
    report = json.loads(Path("r.json").read_text())
    assert status == 0
    assert "Training took the held-out loss" in out
    assert report["outputs"][0]["drift"] < report["before"][0]["drift"]
    assert onnx.load("out.onnx").ByteSize() == onnx.load("small.onnx").ByteSize()
    assert not list(Path().glob("*.checkpoint"))


def test_bad_jobs_are_refused(monkeypatch):
    with pytest.raises(UsageError, match="such as 10m"):
        hssvd_onnx.finetune(small(), mlp(), X, time="10")
    with pytest.raises(ModelError, match="outputs differ"):
        hssvd_onnx.finetune(small(), mlp(name="other"), X)
    with pytest.raises(DataError, match="too few samples"):
        hssvd_onnx.finetune(small(), mlp(), X[:8])
    monkeypatch.setattr("hssvd_onnx.training.entry.find_spec", lambda name: None)
    with pytest.raises(UsageError, match="needs PyTorch"):
        hssvd_onnx.optimize(mlp(), X, flops=0.5, finetune="1m")


def test_with_time_enough_cutting_and_training_alternate_and_a_killed_run_keeps_the_first_round(monkeypatch, tmp_path):
    monkeypatch.setattr("hssvd_onnx.compression.distillation._LEAST_SECONDS", 1)
    job, stages = {"flops": 0.1, "finetune": 5, "checkpoint": tmp_path / "out.onnx"}, []

    def kill(stage, *_):
        stages.append(stage)
        if stage == "calibrating" and "training" in stages:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        hssvd_onnx.optimize(mlp(), X, progress=kill, **job)
    stages.clear()
    report = hssvd_onnx.optimize(mlp(), X, progress=lambda stage, *_: stages.append(stage), **job).report
    assert report.training.resumed
    assert [x for x, _ in groupby(x for x in stages if x in ("calibrating", "training"))] == ["calibrating", "training"]
    assert report.after.macs <= 0.1 * report.before.macs
    assert not list(tmp_path.iterdir())
