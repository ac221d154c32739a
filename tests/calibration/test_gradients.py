import numpy as np
import pytest
from graphs import feeds, model, run

from hssvd_onnx import optimize
from hssvd_onnx.calibration.gradients import Gradients
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.runtime import Session


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize(
    "body",
    [
        "c = Conv<pads=[1,0,2,1], dilations=[2,1]>(h, k) y = Tanh(c)",
        "c = Conv<strides=[2,2], pads=[1,1,1,1]>(h, k) y = GlobalAveragePool(c)",
        "c = Conv<strides=[2,3], pads=[0,0,1,1]>(h, k) y = Tanh(c)",
        "s = Slice(h, starts, ends, axes, steps) y = Mul(s, s)",
        "t = Transpose<perm=[0,1,3,2]>(h) s = MatMul(h, t) p = Softmax<axis=3>(s) y = MatMul(p, h)",
        "m = ReduceMean<axes=[2]>(h) y = Mul(h, m)",
    ],
)
def test_gradients_match_finite_differences(body, opset):
    constants = {"k": (5, 4, 3, 3), "starts": [1, 0], "ends": [99, 99], "axes": [2, 3], "steps": [2, 3]}
    proto = model(f"(float[1, 4, H, 7] x) => (float[?,?,?,?] y) {{ h = Identity(x) {body} }}", opset, **constants)
    graph, rng = load_graph(proto), np.random.default_rng(0)
    samples = [
        feeds(1, x=(1, 4, height, 7))[0] for height in ((6, 6, 6) if "Conv" in body or "Slice" in body else (6, 9, 7))
    ]
    values = [feed | Session(graph, ["h", "y"])(feed) for feed in samples]
    gradients = Gradients(graph, ["h"], ["y"], values[:2])
    for value in values:
        cotangent, direction = (rng.standard_normal(value[name].shape, np.float32) for name in "yx")
        above, below = (run(proto, {"x": value["x"] + step * direction})[0] for step in (3e-3, -3e-3))
        slope = np.vdot(gradients(value, {"y": cotangent})["h"], direction)
        assert slope == pytest.approx(np.vdot(above - below, cotangent) / 6e-3, rel=0.01, abs=0.01)


def test_a_graph_that_cannot_be_differentiated_is_optimized_all_the_same():
    proto = model(
        """(float[N, 64] x) => (float[N, 64] features) {
            h = MatMul(x, w) s = SequenceConstruct(h) features = ConcatFromSequence<axis=0>(s) }""",
        w=(64, 64),
    )
    report = optimize(proto, feeds(60, x=(1, 64)), size=0.6).report
    assert report.after.parameters <= 0.6 * report.before.parameters
    assert "without gradients" in report.notes[0]


def test_images_of_mixed_sizes_get_gradients_from_the_commonest():
    text = "(float[1, 8, H, W] x) => (float[1, 32, ?, ?] y) { h = Conv(x, u) a = Relu(h) y = Conv(a, w) }"
    samples = feeds(40, x=(1, 8, 9, 9)) + feeds(10, x=(1, 8, 12, 7))
    notes = optimize(model(text, u=(32, 8, 3, 3), w=(32, 32, 3, 3)), samples, size=0.6).report.notes
    assert not [note for note in notes if "gradients" in note]
