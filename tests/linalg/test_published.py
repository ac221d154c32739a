import numpy as np
import pytest
from tensorly import tt_matrix_to_matrix, tucker_to_tensor
from tensorly.decomposition import partial_tucker, tensor_train_matrix

from hssvd_onnx import linalg
from hssvd_onnx.linalg.folding import true_errors
from hssvd_onnx.linalg.moments import Weighting


def orthonormal(rng, rows, columns):
    return np.linalg.qr(rng.standard_normal((rows, columns)))[0]


def test_the_papers_large_matrix_has_8400_parameters():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((61440, 8)) @ rng.standard_normal((8, 1024))
    result = linalg.hssvd(matrix, (5, 3, 3))
    assert (linalg.fold_shape(61440), linalg.fold_shape(1024)) == ((240, 256), (32, 32))
    assert result.parameters == 8400


def test_every_split_shares_its_singular_values_equally():
    result = linalg.hssvd(np.random.default_rng(0).standard_normal((256, 144)), (64, 8, 6))
    parts = [result.a.left, result.a.right, result.b.left, result.b.right]
    assert [part.shape for part in parts] == [(64, 16, 8), (64, 8, 16), (64, 12, 6), (64, 6, 12)]
    assert sum(map(len, parts)) == 256
    norms = np.linalg.norm(parts[0], axis=(1, 2)), *(np.linalg.norm(part, axis=(1, 2)) for part in parts[1:])
    np.testing.assert_allclose(norms[0], norms[1])
    np.testing.assert_allclose(norms[2], norms[3])
    whole = linalg.hssvd(np.random.default_rng(0).standard_normal((256, 144)), (64, 16, 12))
    np.testing.assert_allclose(np.linalg.norm(whole.a.vectors(), axis=1), np.linalg.norm(whole.b.vectors(), axis=1))


def test_algorithm_2_recovers_planted_ranks():
    rng = np.random.default_rng(0)

    def vectors():
        # Folds that share their singular vectors, with orthogonal singular values, are orthogonal and of rank 16.
        left, right = orthonormal(rng, 30, 16), orthonormal(rng, 32, 16)
        return np.stack([(left * values @ right.T).ravel() for values in orthonormal(rng, 16, 4).T])

    matrix = vectors().T * [40, 30, 20, 10] @ vectors()
    result = linalg.hssvd(matrix, mse=1e-14)
    assert result.ranks == (4, 16, 16)
    np.testing.assert_allclose(result.matrix(), matrix, atol=1e-8)


@pytest.mark.parametrize("seed", range(20))
def test_algorithm_2_keeps_its_bound(seed):
    rng = np.random.default_rng(seed)
    rows, columns = rng.integers(5, 60, 2)
    matrix = rng.standard_normal((rows, columns)) * rng.uniform(0.7, 1) ** np.arange(columns)
    bound = np.square(matrix).mean() * 10 ** rng.uniform(-6, -0.1)
    result = linalg.hssvd(matrix, mse=bound)
    assert np.square(matrix - result.matrix()).mean() <= bound


def test_algorithm_2_finds_the_fewest_parameters():
    matrix = np.random.default_rng(1).standard_normal((16, 12))
    every = [linalg.hssvd(matrix, (r + 1, a + 1, b + 1)) for r, a, b in np.ndindex(12, 4, 3)]
    assert linalg.hssvd(matrix, mse=0.4).parameters == min(x.parameters for x in every if x.error <= 0.4)


def test_the_estimate_is_exact_only_while_the_terms_are_orthogonal():
    matrix = np.random.default_rng(0).standard_normal((64, 36))
    one_level, two_levels = linalg.hssvd(matrix, (9, 8, 6)), linalg.hssvd(matrix, (30, 3, 2))
    assert one_level.estimate == pytest.approx(np.square(np.linalg.svd(matrix)[1][9:]).sum() / matrix.size)
    assert two_levels.estimate == pytest.approx(two_levels.error, rel=0.1)
    assert two_levels.estimate != pytest.approx(two_levels.error, rel=1e-4)


def test_a_prime_length_is_padded_and_a_kernel_keeps_its_taps_together():
    assert linalg.fold_shape(97) == (9, 11)
    assert linalg.fold_shape(128, 9) == (32, 36)
    matrix = np.random.default_rng(0).standard_normal((97, 23))
    np.testing.assert_allclose(linalg.hssvd(matrix, (23, 11, 6)).matrix(), matrix, atol=1e-9)


def test_true_errors_are_the_weighted_errors_at_every_rank():
    rng = np.random.default_rng(0)
    weight, first, second, x, g = (rng.standard_normal(shape) for shape in [(6, 9), (4, 9), (6, 4), (30, 9), (30, 6)])
    errors = true_errors(weight, Weighting(g.T @ g, x.T @ x, np.ones((1, 1)), 1, np.zeros(9)), [first], [second])
    expected = [np.square(g @ (weight - second[:, :r] @ first[:r]) @ x.T).sum() / 2 for r in range(5)]
    np.testing.assert_allclose(errors[0, 0], expected)


@pytest.mark.parametrize(("shape", "rank"), [((64, 576), 12), ((300, 40), 5), ((100, 100), 20), ((50, 200), 0)])
def test_vbmf_recovers_a_planted_rank(shape, rank):
    rng = np.random.default_rng(rank)
    signal = rng.standard_normal((shape[0], rank)) @ rng.standard_normal((rank, shape[1]))
    assert linalg.vbmf_rank(1e-3 * (signal + 0.5 * rng.standard_normal(shape))) == rank


@pytest.mark.parametrize("ranks", [(8, 6), (3, 10), (24, 16)])
def test_tucker_matches_tensorly(ranks):
    rng = np.random.default_rng(0)
    kernel = rng.standard_normal((24, 16, 3, 3)) * 0.9 ** np.arange(16)[:, None, None]
    outputs, core, inputs = linalg.tucker2(kernel, ranks)
    (reference, factors), _ = partial_tucker(kernel, rank=ranks, modes=[0, 1], n_iter_max=200, tol=1e-10)
    theirs = np.linalg.norm(kernel - tucker_to_tensor((reference, [*factors, np.eye(3), np.eye(3)])))
    ours = np.linalg.norm(kernel - np.einsum("or,rshw,is->oihw", outputs, core, inputs))
    assert ours == pytest.approx(theirs, rel=2e-3, abs=1e-8)


@pytest.mark.parametrize("ranks", [(4, 4), (9, 14), (12, 30)])
def test_tensor_train_matches_tensorly(ranks):
    matrix = np.random.default_rng(0).standard_normal((60, 120))
    cores = linalg.tensor_train(matrix, ranks, (3, 4, 5), (4, 5, 6))
    theirs = tt_matrix_to_matrix(tensor_train_matrix(matrix.reshape(3, 4, 5, 4, 5, 6), [1, *ranks, 1]))
    np.testing.assert_allclose(linalg.train_matrix(cores), theirs, atol=1e-8)


def test_low_rank_is_best_on_the_given_inputs():
    rng = np.random.default_rng(0)
    matrix, inputs = rng.standard_normal((20, 30)), rng.standard_normal((200, 30)) * 0.9 ** np.arange(30)
    second, first = linalg.low_rank(matrix, 5, inputs)
    least = np.square(np.linalg.svd(matrix @ inputs.T)[1][5:]).sum()
    assert np.square((matrix - second @ first) @ inputs.T).sum() == pytest.approx(least, rel=1e-4)
