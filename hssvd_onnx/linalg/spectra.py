"""The one eigenproblem behind every form: the subspace that keeps most of a signal, as a metric judges it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np
from scipy import linalg

from hssvd_onnx.arrays import Array
from hssvd_onnx.linalg.moments import damped

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Basis:
    """`y ≈ decode[:, :r] · encode[:r] · y`, with the expected error `½ Σ energies[r:]`."""

    energies: Array
    encode: Array
    decode: Array


def root(matrix: Array) -> Array:
    """The upper triangle `R` with `RᵀR = matrix`, damped further if rounding has left that indefinite."""
    share = 1e-5
    while True:
        try:
            return np.asarray(linalg.cholesky(matrix, check_finite=False))
        except linalg.LinAlgError:
            _log.debug("a matrix is not positive definite with a damping of %g", share)
            if share > 10:
                raise
            matrix, share = damped(matrix, share), share * 10


def solve(matrix: Array, right: Array) -> Array:
    """`matrix⁻¹ · right`, for a positive definite matrix."""
    return np.asarray(linalg.cho_solve((root(matrix), False), right, check_finite=False))


def inverse(matrix: Array) -> Array:
    upper = linalg.get_lapack_funcs("potri", (matrix,))(root(matrix))[0]
    return np.asarray(upper + np.triu(upper, 1).T)


def principal(covariance: Array, metric: Array) -> Basis:
    """With `RᵀR = metric` and `R · covariance · Rᵀ = V Λ Vᵀ`: encode by `VᵀR`, and decode by `R⁻¹V`."""
    upper = root(metric)
    energies, vectors = linalg.eigh(upper @ covariance @ upper.T, driver="evd", check_finite=False, overwrite_a=True)
    vectors = np.ascontiguousarray(vectors[:, ::-1])
    decode = linalg.solve_triangular(upper, vectors, check_finite=False)
    return Basis(np.maximum(energies[::-1], 0), vectors.T @ upper, decode)


def kron_apply(factors: Sequence[Array], matrix: Array) -> Array:
    """`(F₁ ⊗ F₂ ⊗ …) · matrix`, without forming the product. A column stands for a diagonal."""
    result, done = matrix, 1
    for factor in factors:
        result = result.reshape(done, len(factor), -1)
        result = factor @ result if factor.shape[1] > 1 else factor * result
        done *= len(factor)
    return result.reshape(matrix.shape)


def weighted_svd(weight: Array, left: Sequence[Array], right: Sequence[Array]) -> tuple[Array, Array, Array]:
    """`energies, B, A`, such that `B[:, :r] · A[:r]` is nearest to `weight` between two Kronecker metrics.

    The eigenproblem is solved on the smaller side, and only that side's metric is factored.
    """
    if weight.shape[0] > weight.shape[1]:
        energies, second, first = weighted_svd(weight.T, right, left)
        return energies, first.T, second.T
    basis = principal(weight @ kron_apply(right, weight.T), reduce(np.kron, left))
    return basis.energies, basis.decode, basis.encode @ weight


def tail_errors(energies: Array) -> Array:
    """The error at each rank from 0 to full."""
    return np.append(np.cumsum(energies[::-1], dtype=np.float64)[::-1] / 2, 0)
