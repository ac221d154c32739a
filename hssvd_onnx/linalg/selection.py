"""Choosing the channels from which the others are best predicted."""

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.linalg.spectra import inverse, solve


def eliminate(covariance: Array, reader: Array) -> tuple[Array, Array]:
    """The channels, most needed first, and the error `½ E|reader · (x − x̂)|²` of keeping each number of them.

    Backward elimination, as in Optimal Brain Surgeon: channel `j` costs `|reader_j|² / precision_jj`, and the reader
    then makes up for it from the rest. The updates are applied a block at a time, so that they are matrix products.
    """
    width = len(covariance)
    scale = np.sqrt(covariance.diagonal())
    precision, reader = inverse(covariance / np.outer(scale, scale)), np.ascontiguousarray(reader.T * scale[:, None])
    alive, order, costs = np.arange(width), [], []
    block = max(width // 24, 1)
    while len(alive) > 1:
        saliency = np.einsum("ij,ij->i", reader, reader) / np.maximum(precision.diagonal(), 1e-12)
        pool = np.argsort(saliency, kind="stable")[: 2 * block]
        picks, paid = _cheapest(
            precision[np.ix_(pool, pool)], reader[pool] @ reader[pool].T, min(block, len(alive) - 1)
        )
        gone = pool[picks]
        rest = np.setdiff1d(np.arange(len(alive)), gone)
        order += alive[gone].tolist()
        costs += paid
        cross = precision[gone][:, rest]
        update = solve(precision[np.ix_(gone, gone)], cross)
        reader = reader[rest] - update.T @ reader[gone]
        precision, alive = precision[rest][:, rest] - cross.T @ update, alive[rest]
    costs.append(float(np.square(reader).sum() / max(precision.item(), 1e-12)))
    return np.array([*order, alive.item()])[::-1], np.append(np.cumsum(costs)[::-1], 0) / 2


def _cheapest(precision: Array, gram: Array, count: int) -> tuple[list[int], list[float]]:
    """Eliminate one channel at a time within a pool, so that two copies of a signal never both look free."""
    picks: list[int] = []
    costs = []
    for _ in range(count):
        saliency = np.maximum(gram.diagonal(), 0) / np.maximum(precision.diagonal(), 1e-12)
        saliency[picks] = np.inf
        pick = int(saliency.argmin())
        picks.append(pick)
        costs.append(float(saliency[pick]))
        share = precision[pick] / max(precision[pick, pick], 1e-12)
        cross = np.outer(share, gram[pick] - gram[pick, pick] / 2 * share)
        gram, precision = gram - cross - cross.T, precision - np.outer(share, precision[pick])
    return picks, costs


def narrowed(matrix: Array, encode: Array) -> Array:
    """`encode · matrix`, where `encode` is a matrix, or the indices of the rows to keep."""
    return matrix[encode] if encode.ndim == 1 else np.asarray(encode @ matrix)


def predictor(covariance: Array, encode: Array) -> Array:
    """The matrix that best recovers all channels from the narrowed ones, both less their means."""
    cross = narrowed(covariance, encode)
    return solve(narrowed(cross.T, encode), cross).T
