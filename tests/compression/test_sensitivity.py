import numpy as np
import pytest
from graphs import built, context_of, feeds, model, proposed, run

from hssvd_onnx.calibration.trials import Trials
from hssvd_onnx.compression.calibrate import calibrate
from hssvd_onnx.compression.sensitivity import SensitivityProbes
from hssvd_onnx.passes.factorization import low_rank
from hssvd_onnx.passes.pruning import channels
from hssvd_onnx.system.progress import silent

TEXT = "(float[1, 32] x) => (float[1, 32] y) { [a] h = MatMul(x, u) r = Tanh(h) [b] y = MatMul(r, w) }"


@pytest.fixture
def setup():
    original, samples = model(TEXT, u=(32, 32), w=(32, 32)), feeds(64, x=(1, 32))
    context = context_of(original, samples, "flops")
    found = calibrate(context, context.original)
    return original, samples, context.reference.evaluator, found, proposed(low_rank, found)


@pytest.mark.parametrize("error", [0.01, 100])
def test_a_probe_brings_a_wrong_prediction_to_the_measured_loss(setup, error):
    original, samples, evaluator, found, curves = setup
    for curve in curves:
        curve.drift = error * curve.drift
    SensitivityProbes(found, curves, Trials(found, evaluator)).probe([(curves[0], 3)], silent)
    corrected, changed = curves[0].drift[3], built(found, curves[0], curves[0].ranks[3, 0])
    losses = [evaluator.loss(x, {"y": run(original, x)[0]}, {"y": run(changed, x)[0]}) for x in samples]
    assert corrected == pytest.approx(np.mean(losses), rel=1e-3)


def test_a_layer_without_a_probe_borrows_its_neighbours_correction_and_nothing_is_probed_twice(setup):
    _, _, evaluator, found, curves = setup
    predicted, steps = [curve.drift for curve in curves], []
    probes = SensitivityProbes(found, curves, Trials(found, evaluator))
    for _ in range(2):
        probes.probe([(curves[0], 3)], lambda stage, done, total: steps.append(total))
    first, second = (curve.drift / before for curve, before in zip(curves, predicted, strict=True))
    assert abs(first[3] - 1) > 0.001
    np.testing.assert_allclose(second, first[3], rtol=1e-5)
    assert steps == [1, 1, 0]


def test_pruning_is_probed_on_more_samples_where_the_statistics_saw_few_rows(monkeypatch):
    """The first channel fires on one sample alone, which is beyond those of a usual probe."""
    monkeypatch.setattr("hssvd_onnx.calibration.trials._SAMPLES", (16, 16))
    rng, samples = np.random.default_rng(0), feeds(600, x=(1, 8))
    first, bias = rng.standard_normal((8, 1024)), np.zeros(1024)
    first[:, 0], bias[0], samples[-60]["x"][0, 0] = 1000 * np.eye(8)[0], -6000, 7
    text = "(float[1, 8] x) => (float[1, 8] y) { h = Gemm(x, u, b) r = Relu(h) y = MatMul(r, w) }"
    context = context_of(model(text, u=first, b=bias, w=(1024, 8)), samples, "flops")
    found = calibrate(context, context.original)
    (curve,) = proposed(channels, found)
    predicted = curve.drift[-2]
    SensitivityProbes(found, [curve], Trials(found, context.reference.evaluator)).probe(
        [(curve, len(curve.drift) - 2)], silent
    )
    assert curve.drift[-2] > 100 * predicted
