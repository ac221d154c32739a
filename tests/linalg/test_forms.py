import numpy as np
import pytest
from scipy.linalg import sqrtm

from hssvd_onnx.linalg.balance import balanced, centred
from hssvd_onnx.linalg.forms import Forms, apply, compose
from hssvd_onnx.linalg.moments import Moments, Weighting
from hssvd_onnx.linalg.regression import Regression
from hssvd_onnx.linalg.selection import eliminate, predictor


def positive(rng, size):
    root = rng.standard_normal((size, 2 * size))
    return root @ root.T / size


@pytest.mark.parametrize("shape", [(7, 12), (12, 7), (9, 9)])
def test_a_matrix_is_split_as_by_the_svd_of_the_whitened_weight(shape):
    rng = np.random.default_rng(0)
    weight, metric, covariance = rng.standard_normal(shape), positive(rng, shape[0]), positive(rng, shape[1])
    split = Forms(weight, Weighting(metric, covariance, np.ones((1, 1)), 1, np.zeros(shape[1]))).matrix()
    left, right = sqrtm(metric), sqrtm(covariance)
    u, s, vt = np.linalg.svd(left @ weight @ right, full_matrices=False)
    for rank in range(1, min(shape) + 1):
        best = np.linalg.solve(left, u[:, :rank] * s[:rank] @ vt[:rank]) @ np.linalg.inv(right)
        np.testing.assert_allclose(compose(split.chain(rank)), best, atol=1e-8)
        assert split.errors[rank] == pytest.approx(np.square(s[rank:]).sum() / 2, abs=1e-8)


@pytest.mark.parametrize("form", ["output", "input", "spatial", "tucker"])
@pytest.mark.parametrize("seed", range(3))
def test_a_kernels_predicted_error_is_its_weighted_error(form, seed):
    rng = np.random.default_rng(seed)
    weight, metric, channels = rng.standard_normal((6, 2 * 3 * 5)), positive(rng, 6), positive(rng, 5)
    weighting = Weighting(metric, np.kron(np.eye(3), channels), np.eye(2), 3, np.zeros(30))
    split = getattr(Forms(weight, weighting), form)()
    ranks = [int(rng.integers(1, size - 1)) for size in split.errors.shape]
    lost = weight - compose(split.chain(*ranks))
    expected = np.trace(metric @ lost @ np.kron(np.eye(6), channels) @ lost.T) / 2
    assert split.errors[tuple(ranks)] == pytest.approx(expected)


def test_moments_in_pieces_match_numpy_far_from_the_origin():
    rng = np.random.default_rng(0)
    rows, weights = (1000 + rng.standard_normal((4000, 5))).astype(np.float32), rng.random(4000, np.float32)
    moments = Moments(())
    for part in np.split(np.arange(4000), 4):
        moments.add(rows[part], weights[part])
    weighting = moments.weighting(np.eye(2))
    np.testing.assert_allclose(weighting.strip, np.cov(rows.T, aweights=weights, bias=True), atol=3e-3)
    np.testing.assert_allclose(weighting.mean, np.average(rows.astype(float), 0, weights), rtol=1e-6)


def test_elimination_reports_the_least_squares_error_of_the_channels_that_it_keeps():
    rng = np.random.default_rng(0)
    covariance, reader = positive(rng, 60), rng.standard_normal((9, 60))
    order, errors = eliminate(covariance, reader)
    assert sorted(order) == list(range(60))
    for count in (1, 17, 40, 60):
        kept = order[:count]
        lost = covariance - covariance[:, kept] @ np.linalg.solve(covariance[np.ix_(kept, kept)], covariance[kept])
        assert errors[count] == pytest.approx(np.trace(reader @ lost @ reader.T) / 2, abs=1e-7)
        np.testing.assert_allclose(predictor(covariance, kept) @ covariance[kept], covariance - lost, atol=1e-8)


def test_elimination_keeps_one_of_each_pair_of_copies():
    rng = np.random.default_rng(0)
    order, _ = eliminate(np.kron(np.eye(48), np.ones((2, 2))) + 1e-4 * np.eye(96), rng.standard_normal((20, 96)))
    assert sorted(order[:48] // 2) == list(range(48))


def test_regression_finds_a_planted_weight_and_does_not_chase_noise():
    rng = np.random.default_rng(0)
    rows, planted = rng.standard_normal((3000, 20), np.float32) + 2, rng.standard_normal((6, 20), np.float32)
    weight, bias = Regression(rows.copy(), rows @ planted.T + 3, np.ones(3000, np.float32), (), 2500).refine(
        0 * planted
    )
    np.testing.assert_allclose(weight, planted, atol=0.02)
    np.testing.assert_allclose(bias, 3, atol=0.1)

    few = rows[:24]
    noisy = few @ planted.T + rng.standard_normal((24, 6), np.float32)
    weight, _ = Regression(few.copy(), noisy.copy(), np.ones(24, np.float32), (), 20).refine(planted)
    unregularised = np.linalg.lstsq(few - few.mean(0), noisy - noisy.mean(0), rcond=None)[0].T
    assert np.linalg.norm(weight - planted) < np.linalg.norm(unregularised - planted) / 4


def test_balancing_and_centring_keep_the_function_and_even_out_the_bottleneck():
    rng = np.random.default_rng(0)
    chain = [rng.standard_normal((4, 9)) * np.logspace(0, -4, 4)[:, None], rng.standard_normal((5, 4))]
    rows, bias = rng.standard_normal((500, 9)) + 5, rng.standard_normal(5)
    first, second = even = balanced(chain, rows - rows.mean(0))
    inner, outer = centred(even, bias, rows.mean(0))
    bottleneck = rows @ first.T + inner
    np.testing.assert_allclose(bottleneck @ second.T + outer, apply(chain, rows) + bias)
    np.testing.assert_allclose(bottleneck.mean(0), 0, atol=1e-9)
    ratios = bottleneck.std(0) / np.linalg.norm(second, axis=0)
    np.testing.assert_allclose(ratios, ratios[0])


def test_a_weightings_error_is_its_trace():
    rng = np.random.default_rng(0)
    metric, across, strip = (np.cov(rng.standard_normal((n, 20))) for n in (5, 3, 6))
    lost = rng.standard_normal((5, 18))
    expected = np.trace(metric @ lost @ np.kron(across, strip) @ lost.T) / 2
    assert Weighting(metric, strip, across, 3, np.zeros(18)).error(lost) == pytest.approx(expected)
