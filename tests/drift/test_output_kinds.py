"""Each case damages what a mean, or a lenient kind, would overlook. The gate must notice, and pass what is harmless."""

import os

import numpy as np
import pytest
from graphs import feeds, model
from scipy.ndimage import gaussian_filter
from scipy.special import expit, logit, softmax

from hssvd_onnx import DataError, optimize, verify
from hssvd_onnx.compression.reference import load_reference
from hssvd_onnx.drift.results import excess
from hssvd_onnx.options import DataOptions

RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def reseeded():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def judged(body, outputs, x, kinds=None, **constants):
    """The judge of a model whose last layer `h` passes its input on, so that a test can write the outputs itself."""
    channels, shape = x.shape[1], ", ".join(map(str, x.shape[1:]))
    layer = "MatMul" if x.ndim == 2 else "Conv"
    weight = np.eye(channels).reshape(channels, channels, *[1] * (x.ndim - 2))
    proto = model(f"(float[1, {shape}] x) => ({outputs}) {{ h = {layer}(x, w) {body} }}", w=weight, **constants)
    how = DataOptions(output_kinds=kinds or {}, trust_data=True)
    return load_reference(proto, x.astype(np.float32), how).evaluator


def after(evaluator, damage):
    """The drifts when the last layer's output is changed."""
    return evaluator.measure(lambda feed: evaluator.session({"x": damage(feed["x"].copy()).astype(np.float32)}))


def assert_guards(evaluator, damage, noise=1e-3):
    assert excess(after(evaluator, damage)) > 1
    assert excess(after(evaluator, lambda x: x + noise * RNG.standard_normal(x.shape))) < 1


def anchors(count=80, cells=2000, chance=0.002):
    """Logits of a background that is never quite zero and of a few objects, then boxes as corners."""
    scores = np.where(RNG.random((count, 1, cells)) < chance, 1.5, -3.2) + 0.3 * RNG.standard_normal((count, 1, cells))
    corner = RNG.random((1, 2, cells)) + 0.003 * RNG.standard_normal((count, 2, cells))
    return np.concatenate([0 * scores, scores, corner, corner + 0.02], 1)


def fade(x):
    x[:, 1] -= 1.5 * (x[:, 1] > 0)
    return x


SSD = (
    "t = Transpose<perm=[0,2,1]>(h) z, y1 = Split<axis=2>(t, parts) y0 = Softmax(z)",
    "float[?,?,?] y0, float[?,?,?] y1",
)


@pytest.mark.parametrize("last", ["Softmax", "Identity"])
def test_a_softmax_over_anchors_is_a_detector_whose_few_objects_count(last):
    x = anchors()
    x[:, :2] -= x[:, :2].mean(1, keepdims=True)
    evaluator = judged(SSD[0].replace("Softmax", last), SSD[1], x, parts=[2, 4])
    scores, boxes = after(evaluator, fade)
    assert (scores.agreement_name, boxes.kind) == ("detections kept", "boxes")
    assert 0.5 < scores.agreement < 0.97
    assert scores.changed == round((1 - scores.agreement) * scores.answers)
    assert_guards(evaluator, fade, 1e-5)


def test_boxes_are_held_to_their_own_size_and_only_where_something_is_found():
    evaluator = judged(*SSD, anchors(), parts=[2, 4])
    shift = 0.005 * (np.arange(6) >= 2)[:, None]
    assert excess(after(evaluator, lambda x: x + shift * (x[:, 1:2] > 0))) > 1
    assert excess(after(evaluator, lambda x: x + shift * (x[:, 1:2] < 0))) < 1


@pytest.mark.parametrize(
    ("body", "outputs", "constants"),
    [
        ("z, b = Split<axis=1>(h, parts) s = Sigmoid(z) y = Concat<axis=1>(b, s)", "float[?,?,?] y", {"parts": [1, 4]}),
        ("z, b = Split<axis=1>(h, parts) s = Sigmoid(z) y = Concat<axis=1>(s, b)", "float[?,?,?] y", {"parts": [1, 4]}),
        ("z, b = Split<axis=1>(h, parts) y = Sigmoid(z)", "float[?,?,?] y, float[?,?,?] b", {"parts": [1, 4]}),
        ("y = Reshape(h, grid)", "float[?,?,?,?] y", {"grid": [1, 5, 40, 50]}),
    ],
    ids=["boxes first", "scores first", "two outputs", "bare logits in a map"],
)
def test_any_detector_reports_its_detections(body, outputs, constants):
    def lose(x):
        x[:, 0] -= 5 * (x[:, 0] > 0)
        return x

    evaluator = judged(body, outputs, anchors()[:, 1:] * np.array([1.5, 99, 99, 99, 99])[:, None], **constants)
    first = after(evaluator, lose)[0]
    assert first.agreement_name == "detections kept"
    assert first.agreement < 0.05
    assert_guards(evaluator, lose, 1e-4)


def pictures(count=60, channels=3, side=24):
    noise = gaussian_filter(RNG.standard_normal((count, channels, side, side)), (0, 0, 2, 2))
    return noise / noise.std()


@pytest.mark.parametrize("tail", ["Identity", "Softmax<axis=1>"])
def test_a_class_on_few_pixels_counts_as_much_as_the_others(tail):
    x = 8 * pictures(80, 3)
    x[:, 2] -= 20
    x -= x.mean(1, keepdims=True)
    evaluator = judged(f"y = {tail}(h)", "float[?,?,?,?] y", x)

    def erase(x):
        x[:, 2] -= 1.5 * (x.argmax(1) == 2)
        return x

    (drift,) = after(evaluator, erase)
    held_out = np.concatenate([feed["x"] for feed in evaluator.data.held_out])
    before, now = held_out.argmax(1), erase(held_out.copy()).argmax(1)
    assert (before == now).mean() > 0.99
    assert (drift.kind, drift.agreement_name) == ("segmentation", "agreement in the worst class")
    assert drift.agreement == pytest.approx((now == 2).sum() / (before == 2).sum())
    assert_guards(evaluator, erase)


def test_a_picture_behind_a_sigmoid_is_given_in_psnr():
    evaluator = judged("y = Sigmoid(h)", "float[?,?,?,?] y", 1.5 * pictures())
    (drift,) = after(evaluator, lambda x: logit((expit(x) + 0.02).clip(0, 1 - 1e-6)))
    assert (drift.kind, drift.agreement_name) == ("image", "dB PSNR")
    assert drift.agreement == pytest.approx(-20 * np.log10(0.02), abs=0.8)
    assert_guards(evaluator, lambda x: x + 0.1)


def test_coordinates_behind_a_sigmoid_are_not_taken_for_decisions():
    evaluator = judged("y = Sigmoid(h)", "float[?,?] y", 0.5 * RNG.standard_normal((200, 4)))
    assert_guards(evaluator, lambda x: 0.85 * x)
    assert after(evaluator, lambda x: 0.85 * x)[0].limited_by == "values"
    told = judged("y = Sigmoid(h)", "float[?,?] y", 0.5 * RNG.standard_normal((200, 4)), {"y": "scores"})
    assert excess(after(told, lambda x: 0.85 * x)) < 1


@pytest.mark.parametrize("width", [3, 24, 200])
@pytest.mark.parametrize("name", ["y", "embedding", "logits"])
def test_the_smallest_column_is_protected_whatever_the_name(width, name):
    scales = np.geomspace(1e-3, 1e3, width)
    evaluator = judged(f"{name} = Relu(h)", f"float[?,?] {name}", (5 + RNG.standard_normal((200, width))) * scales)
    assert_guards(evaluator, lambda x: x + 0.3e-3 * (np.arange(width) == 0), 1e-6)


def test_columns_along_another_axis_are_protected_too():
    x = RNG.standard_normal((200, 30)) * np.repeat([100, 1, 0.01], 10)
    evaluator = judged("y = Reshape(h, shape)", "float[?,?,?] y", x, shape=[1, 3, 10])
    assert_guards(evaluator, lambda x: x + 0.003, 1e-5)


def test_an_error_at_a_columns_extremes_is_not_averaged_away():
    x = RNG.standard_normal((60, 1, 40, 40))
    x[:, 0, 5, 5] += 8
    assert_guards(judged("y = Identity(h)", "float[?,?,?,?] y", x), lambda x: x - 0.5 * (x > 5))


@pytest.mark.parametrize(
    ("tail", "outputs", "columns"),
    [
        ("Sigmoid", "float[?,?] y", [1]),
        ("Softmax", "float[?,?] y", [-0.5, 0.5]),
        ("Identity", "float[?,?] y", [-0.5, 0.5]),
    ],
)
def test_an_event_that_no_sample_shows_is_judged_by_its_log_odds(tail, outputs, columns):
    evaluator = judged(f"y = {tail}(h)", outputs, (-40 + 4 * RNG.standard_normal((300, 1))) * columns)
    assert evaluator.thin == {"y": True}
    assert_guards(evaluator, lambda x: x - 0.3 * np.array(columns))


def test_a_timid_softmax_is_judged_by_its_answers():
    evaluator = judged("y = Softmax(h)", "float[?,?] y", 0.1 * RNG.standard_normal((300, 5)))
    (drift,) = after(evaluator, lambda x: x + 0.05 * RNG.standard_normal(x.shape))
    assert drift.agreement < 0.85
    assert drift.drift > drift.limit


def test_a_decision_is_judged_by_what_came_before_it():
    x = 3 * RNG.standard_normal((200, 5))
    evaluator = judged("y = ArgMax<axis=1>(h)", "int64[?,?] y", x)
    (drift,) = after(evaluator, lambda x: 0.5 * x)
    assert (drift.kind, drift.agreement) == ("labels", 1)
    assert drift.drift > drift.limit


def test_rare_events_weigh_in_the_statistics():
    """The rare rows lie in directions of their own, which plain covariances would be the first to drop."""
    rng = np.random.default_rng(1)
    x = rng.standard_normal((1200, 32)) * np.where(np.arange(32) < 24, 1, 0.02)
    rare = rng.random(len(x)) < 0.05
    x[rare, 24:] = 1 + 0.3 * rng.standard_normal((rare.sum(), 8))
    second = np.where(np.arange(32) < 24, 0.2, 1.2)[:, None]
    proto = model(
        "(float[N, 32] x) => (float[N, 1] y) { h = MatMul(x, u) a = Relu(h) z = Gemm(a, v, b) y = Sigmoid(z) }",
        **{"u": np.eye(32), "v": second, "b": [-10.0]},
    )
    result, report = optimize(proto, x.astype(np.float32), method="narrow", size=0.4)
    assert report.outputs[0].agreement > 0.8
    assert verify(proto, result, x.astype(np.float32)).outputs == report.outputs


def test_class_drift_with_rare_classes_has_the_hessian_and_gradient_of_its_loss():
    x = 3 * RNG.standard_normal((300, 4)) + [0, 0, 0, -9]
    evaluator, rng = judged("y = Identity(h)", "float[?,?] y", x - x.mean(1, keepdims=True)), np.random.default_rng(0)
    assert {measure.kind for measure in evaluator.metrics} == {"logits", "scores", "log-odds", "values"}
    feed = {"x": np.float32(np.log(softmax([[1, 0, -1, 0.5]])))}
    original, step = evaluator.session(feed), 0.01 * feeds(1, y=(1, 4))[0]["y"]
    loss = evaluator.loss(feed, original, {"y": original["y"] + step})
    projections = [np.vdot(evaluator.cotangents(feed, original, rng)["y"], step) for _ in range(1500)]
    assert np.mean(np.square(projections)) / 2 == pytest.approx(loss, rel=0.15)
    slope = evaluator.gradients(feed, original, {"y": original["y"] + step}, 1)["y"]
    assert np.vdot(slope, step) / 2 == pytest.approx(loss, rel=0.05)


def test_a_class_that_wins_by_a_hair_is_not_lost():
    x = np.zeros((60, 3, 16, 16)) + np.reshape([4, 0, 0], (3, 1, 1))
    x[:, :, :4] = np.reshape([0, 1, 1.02], (3, 1, 1))
    evaluator = judged("y = Softmax<axis=1>(h)", "float[?,?,?,?] y", x + 0.005 * RNG.standard_normal(x.shape))
    assert_guards(evaluator, lambda x: x - np.reshape([0, 0, 0.04], (3, 1, 1)), 1e-4)


TAILS = ["Identity", "Relu", "Sigmoid", "Softmax", "Softmax<axis=1>", "LogSoftmax", "Tanh", "Softplus", "Sign", "Round"]
ENDS = [
    *("y = Identity(t)", "y = Transpose(t)", "y = Flatten(t)", "y = Reshape(t, flat)", "y = Concat<axis=1>(h, t)"),
    *("y = ReduceMean<keepdims=0>(t)", "y = ReduceMax<axes=[1], keepdims=0>(t)", "y = Mul(t, zero)"),
    *("y = ArgMax<axis=1, keepdims=0>(t)", "y = Greater(t, zero)", "y = Cast<to=10>(t)", "y = Unsqueeze(t, flat)"),
    "f = Reshape(t, flat) k = Greater(f, three) y = Compress(f, k)",
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("HSSVD_TEST_GRAPHS", 60))))
def test_any_output_passes_itself_and_fails_another_samples(seed):
    rng = np.random.default_rng(seed)
    shape = 40, rng.choice([1, 2, 5, 18, 64]), *[(), (30,), (9, 9), (1, 1), (4, 5, 6)][rng.integers(5)]
    x = rng.choice([0.1, 3]) * rng.standard_normal(shape) + rng.choice([0, -5, 5]) * (
        rng.random(shape[1]) < 0.7
    ).reshape(-1, *[1] * (len(shape) - 2))
    body = f"t = {rng.choice(TAILS)}(h) {rng.choice(ENDS)}"
    channels = shape[1]
    proto = model(
        f"(float{[1, *map(int, shape[1:])]} x) => (y, h) {{ h = {'Conv' if x.ndim > 2 else 'MatMul'}(x, w) {body} }}",
        **{
            "w": np.eye(channels).reshape(channels, channels, *[1] * (x.ndim - 2)),
            "flat": [-1],
            "zero": 0.0,
            "three": 3.0,
        },
    )
    evaluator = load_reference(proto, x.astype(np.float32), DataOptions()).evaluator
    assert excess(evaluator.measure(evaluator.session)) < 1e-3
    assert excess(after(evaluator, lambda x: np.float32(rng.standard_normal(x.shape)))) > 1
    feed = evaluator.data.fit[0]
    original, other = evaluator.session(feed), evaluator.session(evaluator.data.fit[1])
    for vectors in (evaluator.cotangents(feed, original, rng), evaluator.gradients(feed, original, other, 1)):
        assert all(np.isfinite(vector).all() for vector in vectors.values())
    assert evaluator.emphasis(feed, original) >= 0.5


def test_an_unseen_event_is_not_passed_for_lack_of_its_logits():
    def alarm(logits, bias):
        text = f"(float[N, 8] x) => (float[N, 1] y) {{ {logits} = Gemm(x, w, b) y = Sigmoid({logits}) }}"
        return model(text, w=(8, 1), b=[bias])

    samples = feeds(100, x=(1, 8))
    assert verify(alarm("z", -30.0), alarm("z", -30.0), samples).passed
    assert not verify(alarm("z", -30.0), alarm("z", -31.0), samples).passed
    with pytest.raises(DataError, match="rare events"):
        verify(alarm("z", -30.0), alarm("other", -99.0), samples)


def test_one_channel_far_below_zero_does_not_make_features_a_detector():
    x = RNG.standard_normal((60, 64, 20)) - 8 * (np.arange(64) == 3)[:, None]
    evaluator = judged("y = Identity(h)", "float[?,?,?] y", x)
    assert (evaluator.readings[0].metrics[0].kind, evaluator.thin) == ("features", {})


def test_a_few_near_ties_among_tokens_do_not_fail_a_faithful_model():
    evaluator = judged(
        "t = Transpose<perm=[0,2,1]>(h) y = Softmax(t)", "float[?,?,?] y", 9 * RNG.standard_normal((130, 60, 20))
    )
    assert excess(after(evaluator, lambda x: x + 0.1 * RNG.standard_normal(x.shape))) < 1
