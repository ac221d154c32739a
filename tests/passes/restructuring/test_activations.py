import numpy as np
import pytest
from graphs import assert_same, error, feeds, model, ops, probed, proposed, reasons
from scipy.optimize import least_squares

from hssvd_onnx import optimize, passes
from hssvd_onnx.linalg.hinge import fit_hinge

SPELLINGS = {
    "SiLU": ("s = Sigmoid(z) a = Mul(z, s)", 10),
    "HardSwish": ("a = HardSwish(z)", 17),
    "GELU": ("e = Erf(z) g = Add(e, one) a = Mul(z, g)", 17),
    "Mish": ("p = Softplus(z) t = Tanh(p) a = Mul(z, t)", 17),
}


def network(activation, opset=17):
    text = f"""(float[1, 8, 24, 24] x) => (float[1, 32, 24, 24] features) {{
        [first] z = Conv(x, u, b) {activation} [second] features = Conv(a, w) }}"""
    return model(
        text, opset, u=np.random.default_rng(0).standard_normal((32, 8, 1, 1)), b=(32,), w=(32, 32, 1, 1), one=1.0
    )


def test_the_hinge_is_as_good_as_a_general_optimizer_finds():
    rng = np.random.default_rng(0)
    x, weights = (rng.standard_normal((2000, 3)) * [1, 2, 4] + [0, 1, -2]).astype(np.float32), rng.random(2000)
    y = x / (1 + np.exp(-x))

    def residuals(p):
        return ((np.maximum(p[:3] * x + p[3:6], p[6]) - y) * np.sqrt(weights)[:, None]).ravel()

    best = least_squares(residuals, [1, 1, 1, 0, 0, 0, -0.1]).cost
    assert np.square(residuals(np.hstack(fit_hinge(x, y, weights)))).sum() / 2 < 1.02 * best


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_becomes_one_clip_and_the_teacher_stays_exact(name):
    original, samples = network(*SPELLINGS[name]), feeds(20, x=(1, 8, 24, 24))
    found = probed(original, samples, "latency", target="rk3588")
    (change,) = proposed(passes.cheapen_activations, found)
    swapped = found.edited(change.apply).to_model()
    assert (change.description, ops(swapped)) == (f"{name} became a Clip", ["Conv", "Clip", "Conv"])
    assert 0 < error(original, swapped, samples[0]) < 0.01
    teacher = found.graph.copy()
    change.mirror(teacher)
    assert_same(original, teacher.to_model(), samples[0])
    assert swapped.graph.node[0].output[0] in teacher.producers


def test_a_budget_of_macs_buys_no_clip():
    found = probed(network(*SPELLINGS["SiLU"]), feeds(20, x=(1, 8, 24, 24)))
    assert reasons(passes.cheapen_activations, found) == ["a Clip would save next to nothing"]


def test_the_search_takes_the_clip_says_so_and_can_be_told_not_to():
    original, samples = network(*SPELLINGS["SiLU"]), feeds(60, x=(1, 8, 24, 24))
    result, report = optimize(original, samples, target="rk3588")
    (axis,) = (x for x in report.axes if x.axis == "activations")
    assert axis.changes == {"SiLU became a Clip": 1}
    assert sum(x.time_share for x in report.axes) == pytest.approx(1)
    assert sum(x.drift_share for x in report.axes) == pytest.approx(1)
    assert report.outputs[0].upper <= report.outputs[0].limit
    assert "Sigmoid" not in ops(result)
    assert "Sigmoid" in ops(optimize(original, samples, target="rk3588", without=["activations"]).model)
