import numpy as np
import pytest

from hssvd_onnx.linalg.quantization import Histogram, round_weight, row_scales
from hssvd_onnx.linalg.regression import refine_groups


def on_grid(values, grid):
    return (np.clip(np.rint(values / grid.scale) + grid.zero, 0, 255) - grid.zero) * grid.scale


@pytest.mark.parametrize("seed", range(4))
def test_the_predicted_error_of_a_grid_is_what_rounding_causes(seed):
    rng = np.random.default_rng(seed)
    values = (rng.laplace(size=50_000) * 10.0 ** rng.integers(-3, 4) + rng.normal()).astype(np.float32)
    weights = rng.random(len(values))
    grid, predicted = Histogram.of(values, weights).best_grid(np.inf)
    assert predicted == pytest.approx(np.square(on_grid(values, grid) - values) @ weights, rel=0.05)


def test_outliers_are_clipped_only_if_they_hardly_matter():
    values = np.append(np.random.default_rng(0).standard_normal(10_000), 40).astype(np.float32)
    tops = []
    for weight in (1e-4, 1e3):
        grid, _ = Histogram.of(values, np.append(np.ones(10_000), weight)).best_grid(1)
        tops.append(grid.scale * (255 - grid.zero))
    assert tops[0] < 6
    assert tops[1] == pytest.approx(40, rel=0.01)


def test_passing_errors_on_is_optimal_brain_quantization():
    """The reference updates all remaining weights through the inverse Hessian, one column at a time."""
    rng = np.random.default_rng(0)
    inputs = rng.standard_normal((500, 80)) @ rng.standard_normal((80, 80))
    weight, covariance = rng.standard_normal((6, 80)).astype(np.float32), inputs.T @ inputs / 500
    scales = row_scales(weight, 7)
    left, expected = list(np.argsort(covariance.diagonal())[::-1]), (weight / scales[:, None]).astype(float)
    hessian = covariance + 0.02 * np.diag(covariance.diagonal())
    while left:
        inverse = np.linalg.inv(hessian[np.ix_(left, left)])
        error = expected[:, left[0]] - np.clip(np.rint(expected[:, left[0]]), -7, 7)
        expected[:, left] -= np.outer(error, inverse[0] / inverse[0, 0])
        left.pop(0)
    passed, plain = (round_weight(weight, scales, -7, 7, x) for x in (covariance.astype(np.float32), None))
    assert (passed == np.rint(expected)).mean() > 0.9
    errors = [np.linalg.norm(inputs @ (x * scales[:, None] - weight).T) for x in (passed, plain)]
    assert errors[0] < 0.85 * errors[1]


@pytest.mark.parametrize(("groups", "inputs", "outputs"), [(5, 1, 1), (3, 2, 4)])
def test_each_group_is_regressed_on_its_own_channels(groups, inputs, outputs):
    rng = np.random.default_rng(0)
    patches = rng.standard_normal((4000, 9, groups, inputs)).astype(np.float32) + 1
    true = rng.standard_normal((groups, outputs, 9, inputs)).astype(np.float32)
    targets = np.einsum("ntgi,goti->ngo", patches, true).reshape(4000, -1) + 3
    true = true.reshape(groups * outputs, -1)
    weight, means, wanted = refine_groups(0.8 * true, patches.reshape(4000, -1), targets, np.ones(4000), 9, groups)
    assert weight == pytest.approx(true, abs=0.04)
    assert wanted - (true * means).sum(1) == pytest.approx(3, abs=1e-3)
