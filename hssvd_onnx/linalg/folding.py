"""HSSVD (He et al., 2026): `W ≈ A·B`, with each column of `A` and row of `B` folded and split again."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hssvd_onnx.arrays import Array, Count
from hssvd_onnx.linalg.balance import balanced
from hssvd_onnx.linalg.forms import Forms
from hssvd_onnx.linalg.moments import Weighting
from hssvd_onnx.linalg.spectra import kron_apply

Fold = tuple[int, int]
_PADDING_GAIN = 0.9
"""Zeros are added only for sides that sum to less than this share of those of the best exact fold."""


def fold_shape(length: int, taps: int = 1) -> Fold:
    """The sides of least sum for a vector of `length` channels, with each channel's `taps` along the second side."""
    folds = [(rows, -(-length // rows) * taps) for rows in range(1, length + 1)]
    exact, padded = (min(some, key=sum) for some in ([f for f in folds if length % f[0] == 0], folds))
    return padded if sum(padded) < _PADDING_GAIN * sum(exact) else exact


@dataclass(frozen=True)
class Folded:
    """Vectors of this `length`, each the start of a flattened product `left[i] · right[i]`."""

    left: Array
    right: Array
    length: int

    @property
    def parameters(self) -> int:
        return self.left.size + self.right.size

    def vectors(self) -> Array:
        return np.asarray(self.left @ self.right).reshape(len(self.left), -1)[:, : self.length]


class Folds:
    """The SVD of each row of a matrix, folded to `shape` with zeros at its end."""

    def __init__(self, rows: Array, shape: Fold) -> None:
        self.rows, self.shape = rows, shape

    @cached_property
    def _svd(self) -> tuple[Array, Array, Array]:
        padded = np.pad(self.rows, [(0, 0), (0, self.shape[0] * self.shape[1] - self.rows.shape[1])])
        return np.linalg.svd(padded.reshape(-1, *self.shape), full_matrices=False)

    def at(self, rank: int) -> Folded:
        left, values, right = self._svd
        roots = np.sqrt(values[:, :rank])
        return Folded(left[..., :rank] * roots[:, None], roots[..., None] * right[:, :rank], self.rows.shape[1])

    def vectors(self, rank: int) -> Array:
        """Rank 0 stands for rows that aren't folded."""
        return self.at(rank).vectors() if rank else self.rows

    def parameters(self, rank: Count) -> Count:
        """Of one row."""
        return np.where(rank > 0, rank * sum(self.shape), self.rows.shape[1])


def true_errors(weight: Array, weighting: Weighting, firsts: Sequence[Array], seconds: Sequence[Array]) -> Array:
    """`[firsts, seconds, R + 1]`: the error of `second[:, :R] · first[:R]`, whose terms need not be orthogonal."""
    inputs = [weighting.across, weighting.strip]
    pulled = kron_apply(inputs, kron_apply([weighting.metric], weight).T).T
    grams = [first @ kron_apply(inputs, first.T) for first in firsts]
    errors = np.full((len(firsts), len(seconds), len(firsts[0]) + 1), np.sum(pulled * weight, dtype=np.float64))
    for column, second in enumerate(seconds):
        others, aims = second.T @ kron_apply([weighting.metric], second), second.T @ pulled
        others = 2 * np.tril(others, -1) + np.diag(others.diagonal())
        for row, (first, gram) in enumerate(zip(firsts, grams, strict=True)):
            terms = np.einsum("ij,ij->i", gram, others) - 2 * np.einsum("ij,ij->i", aims, first)
            errors[row, column, 1:] += terms.cumsum(dtype=np.float64)
    return np.asarray(np.maximum(errors, 0) / 2)


@dataclass(frozen=True)
class Hssvd:
    """`a` holds the columns of `A`, and `b` the rows of `B`."""

    a: Folded
    b: Folded
    estimate: float
    """The mean squared error by the paper's Theorem 1, which takes the terms of `A·B` to be orthogonal."""
    error: float
    """The true mean squared error."""

    @property
    def ranks(self) -> tuple[int, int, int]:
        return len(self.a.left), self.a.left.shape[2], self.b.left.shape[2]

    @property
    def parameters(self) -> int:
        return self.a.parameters + self.b.parameters

    def matrix(self) -> Array:
        return np.asarray(self.a.vectors().T @ self.b.vectors())


def hssvd(
    matrix: Array,
    ranks: tuple[int, int, int] | None = None,
    mse: float | None = None,
    folds: tuple[Fold, Fold] | None = None,
) -> Hssvd:
    """Algorithm 1, at `ranks`; or Algorithm 2, the fewest parameters whose true mean squared error is within `mse`."""
    if (ranks is None) == (mse is None):
        raise ValueError("give either ranks or mse")
    weight = np.asarray(matrix, np.float64)
    shapes = folds or (fold_shape(len(weight)), fold_shape(weight.shape[1]))
    weighting = Weighting.plain(weight)
    split = Forms(weight, weighting).matrix()
    rows, columns = balanced(split.chain(ranks[0] if ranks else min(weight.shape)))
    a, b = Folds(columns.T, shapes[0]), Folds(rows, shapes[1])

    def at(rank: int, rank_a: int, rank_b: int) -> Hssvd:
        parts = Folds(a.rows[:rank], a.shape).at(rank_a), Folds(b.rows[:rank], b.shape).at(rank_b)
        left, right = (part.vectors() for part in parts)
        kept = np.square(left).sum(1) @ np.square(right).sum(1)
        estimate = max(float(np.square(weight).sum() - kept), 0) / weight.size
        return Hssvd(*parts, estimate, float(np.square(weight - left.T @ right).mean()))

    if ranks:
        return at(*ranks)
    ranks_a, ranks_b = (range(1, min(side.shape) + 1) for side in (a, b))
    errors = true_errors(weight, weighting, list(map(b.vectors, ranks_b)), [a.vectors(r).T for r in ranks_a])[..., 1:]
    each = b.parameters(np.array(ranks_b))[:, None] + a.parameters(np.array(ranks_a))
    sizes = each[..., None] * np.arange(1, errors.shape[2] + 1)
    # Those errors are differences of large sums, so each candidate is checked on the matrix itself.
    near = 2 * errors <= float(mse or 0) * weight.size + 1e-13 * split.errors[0]
    for index_b, index_a, rank in np.argwhere(near)[np.argsort(sizes[near], kind="stable")][:64]:
        if (result := at(rank + 1, ranks_a[index_a], ranks_b[index_b])).error <= float(mse or 0):
            return result
    raise ValueError(f"no ranks reach a mean squared error of {mse}, which is below rounding")
