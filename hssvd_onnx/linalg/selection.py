"""Choosing the channels from which the others are best predicted."""

from collections.abc import Sequence

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.linalg.spectra import inverse, solve


def eliminate(covariance: Array, reader: Array) -> tuple[Array, Array]:
    """The channels, most needed first, and the error `½ E|reader · (x − x̂)|²` of keeping each number of them."""
    return eliminate_jointly([covariance], [reader])


def eliminate_jointly(covariances: Sequence[Array], readers: Sequence[Array]) -> tuple[Array, Array]:
    """The same for several tensors that must keep the same channels, with their errors summed.

    Backward elimination, as in Optimal Brain Surgeon: channel `j` costs `|reader_j|² / precision_jj`, and the reader
    then makes up for it from the rest. The updates are applied a block at a time, so that they are matrix products.
    """
    width, scales = len(covariances[0]), [np.sqrt(x.diagonal()) for x in covariances]
    precisions = np.array([inverse(x / np.outer(s, s)) for x, s in zip(covariances, scales, strict=True)])
    rows = [np.ascontiguousarray(x.T * s[:, None]) for x, s in zip(readers, scales, strict=True)]
    alive, order, costs = np.arange(width), [], []
    block = max(width // 24, 1)
    while len(alive):
        saliency = _saliency(precisions, np.array([np.einsum("ij,ij->i", x, x) for x in rows]))
        pool = np.argsort(saliency, kind="stable")[: 2 * block]
        grams = np.array([x[pool] @ x[pool].T for x in rows])
        picks, paid = _cheapest(precisions[:, pool][:, :, pool], grams, min(block, len(alive)))
        gone = pool[picks]
        rest = np.setdiff1d(np.arange(len(alive)), gone)
        order += alive[gone].tolist()
        costs += paid
        if len(alive := alive[rest]):
            crosses = precisions[:, gone][:, :, rest]
            updates = np.array([solve(x[np.ix_(gone, gone)], y) for x, y in zip(precisions, crosses, strict=True)])
            rows = [x[rest] - update.T @ x[gone] for x, update in zip(rows, updates, strict=True)]
            precisions = precisions[:, rest[:, None], rest] - crosses.swapaxes(1, 2) @ updates
    return np.array(order)[::-1], np.append(np.cumsum(costs)[::-1], 0) / 2


def _saliency(precisions: Array, squares: Array) -> Array:
    return np.asarray((np.maximum(squares, 0) / np.maximum(precisions.diagonal(0, 1, 2), 1e-12)).sum(0))


def _cheapest(precisions: Array, grams: Array, count: int) -> tuple[list[int], list[float]]:
    """Eliminate one channel at a time within a pool, so that two copies of a signal never both look free."""
    picks: list[int] = []
    costs = []
    for _ in range(count):
        saliency = _saliency(precisions, grams.diagonal(0, 1, 2))
        saliency[picks] = np.inf
        pick = int(saliency.argmin())
        picks.append(pick)
        costs.append(float(saliency[pick]))
        share = precisions[:, pick] / np.maximum(precisions[:, pick, pick, None], 1e-12)
        cross = share[:, :, None] * (grams[:, pick] - grams[:, pick, pick, None] / 2 * share)[:, None]
        grams = grams - cross - cross.swapaxes(1, 2)
        precisions = precisions - share[:, :, None] * precisions[:, pick, None]
    return picks, costs


def given_the_rest(covariance: Array, some: Array, rest: Array) -> Array:
    """The covariance of what `rest` can't predict of some channels."""
    own, cross = covariance[np.ix_(some, some)], covariance[np.ix_(rest, some)]
    return np.asarray(own - cross.T @ solve(covariance[np.ix_(rest, rest)], cross) if len(rest) else own)


def narrowed(matrix: Array, encode: Array) -> Array:
    """`encode · matrix`, where `encode` is a matrix, or the indices of the rows to keep."""
    return matrix[encode] if encode.ndim == 1 else np.asarray(encode @ matrix)


def predictor(covariance: Array, encode: Array) -> Array:
    """The matrix that best recovers all channels from the narrowed ones, both less their means."""
    cross = narrowed(covariance, encode)
    return solve(narrowed(cross.T, encode), cross).T
