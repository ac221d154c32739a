import numpy as np
import pytest
from graphs import detector, evaluator_of, feeds, mlp, model, run
from scipy.special import softmax
from scipy.stats import entropy

from hssvd_onnx import UsageError, optimize


def head(tail, name="y", width=5):
    text = f"(float[N, 8] x) => (float[N, {width}] {name}) {{ h = MatMul(x, w) {name} = {tail}(h) }}"
    return model(text, w=3 * np.random.default_rng(0).standard_normal((8, width)) / 8**0.5), feeds(40, x=(1, 8))


def images(proto):
    return proto, feeds(12, images=(1, 3, 64, 64))


CASES = {
    "probabilities": lambda: head("Softmax"),
    "logits": lambda: head("Identity"),
    "scores": lambda: head("Sigmoid"),
    "features": lambda: head("Tanh", width=64),
    "values": lambda: head("Identity", width=1),
    "detections": lambda: images(detector(80)),
    "distances": lambda: images(optimize(detector(80), head="raw").model),
}


@pytest.mark.parametrize("kind", CASES)
def test_kinds_are_inferred_and_cotangents_have_the_hessian_of_the_loss(kind):
    proto, samples = CASES[kind]()
    evaluator, rng = evaluator_of(proto, samples), np.random.default_rng(0)
    assert evaluator.metrics[0].kind == kind
    original = evaluator.session(samples[0])
    moved = evaluator.session(
        {name: x + 3e-3 * rng.standard_normal(x.shape, np.float32) for name, x in samples[0].items()}
    )
    projections = [
        sum(
            np.vdot(vector, moved[name] - original[name])
            for name, vector in evaluator.cotangents(samples[0], original, rng).items()
        )
        for _ in range(600)
    ]
    assert np.mean(np.square(projections)) / 2 == pytest.approx(evaluator.loss(samples[0], original, moved), rel=0.25)


@pytest.mark.parametrize("classes", [1, 80])
def test_detectors_notice_lost_scores_that_a_cosine_would_not(classes):
    proto, samples = images(detector(classes))
    evaluator = evaluator_of(proto, samples)

    def without_scores(feed):
        output = evaluator.session(feed)["output0"]
        return {"output0": output * (np.arange(4 + classes) < 4)[:, None].astype(np.float32)}

    (drift,) = evaluator.measure(without_scores, samples)
    before, after = evaluator.session(samples[0])["output0"].ravel(), without_scores(samples[0])["output0"].ravel()
    assert before @ after / np.linalg.norm(before) / np.linalg.norm(after) > 0.999
    assert (drift.kind, drift.agreement) == ("detections", 0)
    assert drift.drift > 10 * drift.limit
    raw, _ = images(optimize(proto, head="raw").model)
    kinds = [reading.metrics[0].kind for reading in evaluator_of(raw, samples).readings]
    assert (kinds[::3], kinds[1::3]) == (["distances"] * 3, ["scores"] * 3)


def test_class_drift_is_the_kl_divergence():
    proto, samples = head("Identity")
    samples = [{"x": 4 * feed["x"]} for feed in samples]  # confident enough to be judged as it is
    evaluator = evaluator_of(proto, samples, y="logits")
    (drift,) = evaluator.measure(lambda feed: {"y": 0.8 * evaluator.session(feed)["y"]}, samples)
    logits = np.concatenate([run(proto, feed)[0] for feed in samples])
    assert drift.drift == pytest.approx(entropy(softmax(logits, 1), softmax(0.8 * logits, 1), axis=1).mean(), rel=1e-4)
    assert drift.upper > drift.drift


@pytest.mark.parametrize("width", [1, 4])
def test_a_shift_that_softmax_ignores_is_still_drift(width):
    proto, samples = head("Identity", width=width)
    evaluator = evaluator_of(proto, samples)
    (drift,) = evaluator.measure(lambda feed: {"y": evaluator.session(feed)["y"] + 2}, samples)
    assert drift.drift > drift.limit


def test_a_small_column_of_a_regression_is_not_sacrificed():
    original = mlp(outputs=4, name="y")
    for tensor in original.graph.initializer[2:]:
        values = np.frombuffer(tensor.raw_data, np.float32).reshape(tensor.dims) * np.float32([100, 100, 100, 0.01])
        tensor.raw_data = values.tobytes()
    result = optimize(original, feeds(300, x=(1, 64)), size=0.4).model
    before, after = (run(proto, feeds(1, seed=9, x=(500, 64))[0])[0] for proto in (original, result))
    assert (np.square(after - before).mean(0) / before.var(0)).max() < 0.05


def test_a_wrong_kind_is_refused():
    with pytest.raises(UsageError, match="doesn't hold probabilities"):
        evaluator_of(*head("Identity"), y="probabilities")


@pytest.mark.parametrize(
    ("output", "tail"),
    [
        ("seq(float[N, 64])", "SequenceConstruct(h, h)"),
        ("int64[N, 1]", "ArgMax<axis=1>(h)"),
        ("float[N, 64]", "Add(h, masked)"),
    ],
)
def test_outputs_that_are_not_plain_floats_still_guard_the_model(output, tail):
    text = f"(float[N, 32] x) => ({output} y) {{ h = MatMul(x, w) y = {tail} }}"
    original, samples = model(text, w=(32, 64), masked=np.append(np.zeros(63), -np.inf)), feeds(60, x=(1, 32))
    assert optimize(original, samples).report.layers[0].form == "whole"
    (drift,) = optimize(original, samples, size=0.3).report.outputs
    assert drift.drift > 10 * drift.limit


def test_scores_beside_keypoints_are_not_hidden_by_their_scale():
    original = model(
        """(float[1, 8, 200] x) => (float[1, 24, 200] y) {
            boxes = Conv(x, u) logits = Conv(x, v) scores = Sigmoid(logits) points = Conv(x, w)
            y = Concat<axis=1>(boxes, scores, points) }""",
        **{"u": np.full((4, 8, 1), 100.0), "v": (1, 8, 1), "w": np.full((19, 8, 1), 100.0)},
    )
    samples = feeds(10, x=(1, 8, 200))
    evaluator, kept = evaluator_of(original, samples), np.float32(np.arange(24) != 4)[:, None]
    (drift,) = evaluator.measure(lambda feed: {"y": evaluator.session(feed)["y"] * kept}, samples)
    assert drift.drift > 10 * drift.limit
