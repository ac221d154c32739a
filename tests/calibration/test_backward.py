import numpy as np
import pytest
from cells import sequences, streaming
from graphs import evaluator_of, feeds, model, run

from hssvd_onnx.calibration.backward import backward_over
from hssvd_onnx.calibration.engines import differentiate
from hssvd_onnx.compression.reference import load_reference
from hssvd_onnx.data.paths import with_reached_branches
from hssvd_onnx.drift.sequences import SequenceLoss
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.options import DataOptions


def test_the_gradient_through_time_matches_finite_differences():
    reference = load_reference(streaming("keras lstm"), sequences(), DataOptions())
    graph, evaluator, sequence = reference.graph, reference.evaluator, reference.data.sequences[0]
    seen = backward_over(graph, ["x"], [], [sequence], evaluator)(sequence, np.random.default_rng(3))
    record = reference.data.stream.recorder(graph, graph.outputs)
    cotangent = SequenceLoss(evaluator).cotangents(record(sequence), np.random.default_rng(3))["y"]
    nudge = np.zeros_like(sequence["x"])
    nudge[2] = 0.01
    moved = record({"x": sequence["x"] + nudge})["y"] - record({"x": sequence["x"] - nudge})["y"]
    assert np.vdot(seen.gradients["x"], nudge) == pytest.approx(np.vdot(moved, cotangent) / 2, rel=0.01)
    assert np.vdot(moved[2], cotangent[2]) != pytest.approx(np.vdot(moved, cotangent), rel=0.05)


HALVED = """(float[1, 4, ?] x) => (float[1, 4, ?] y) {{ h = Conv(x, w) size = Shape<start=2>(h) {0}
    part = Slice(h, zero, end, two) t = Tanh(part) y = Conv<strides=[2]>(t, w) }}"""
BY_VALUE = "mean = ReduceMean<keepdims=0>(x) flag = Less(mean, nought) less = Cast<to=7>(flag) end = Sub(size, less)"


@pytest.mark.parametrize(
    ("end", "lengths"),
    [("end = Div(size, two)", [20] * 20), ("end = Div(size, two)", range(12, 32)), (BY_VALUE, [21] * 20)],
    ids=["static copy", "any length", "sizes from values"],
)
def test_a_slice_with_computed_bounds_has_gradients(end, lengths):
    proto = model(HALVED.format(end), w=(4, 4, 3), zero=[0], two=[2], nought=0.0)
    samples = [feeds(1, seed, x=(1, 4, length))[0] for seed, length in enumerate(lengths)]
    engine = differentiate(graph := load_graph(proto), ["x"], ["y"], samples, Session(graph), "cpu")
    for feed in samples[-3:]:
        (y,), nudge = run(proto, feed), 1e-3 * np.sign(feed["x"] - feed["x"].mean())
        moved = run(proto, {"x": feed["x"] + nudge})[0] - run(proto, {"x": feed["x"] - nudge})[0]
        gradient = engine(feed | {"y": y}, {"y": y})["x"]
        assert np.vdot(gradient, nudge) == pytest.approx(np.vdot(moved, y) / 2, rel=0.02)


def test_a_sample_has_no_weight_in_the_branch_that_it_does_not_take():
    a, b = (f"{x} () => (float[1, 8] {x}z) {{ {x}z = MatMul(x, w) }}" for x in "ab")
    text = f"(float[1, 8] x, bool flag) => (float[1, 8] y) {{ y = If<then_branch = {a}, else_branch = {b}>(flag) }}"
    samples = [feed | {"flag": np.array(n % 2 == 0)} for n, feed in enumerate(feeds(64, x=(1, 8)))]
    graph = with_reached_branches(load_graph(proto := model(text, w=(8, 8))), samples)
    seen = backward_over(graph, ["az", "bz"], [], samples, evaluator_of(proto, samples))(
        samples[0], np.random.default_rng(0)
    )
    assert (seen.weight("az"), seen.weight("bz"), list(seen.gradients)) == (1, 0, ["az"])
