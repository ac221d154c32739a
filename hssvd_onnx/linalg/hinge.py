"""Fitting `max(slope · x + offset, floor)` to a smooth activation."""

from typing import NamedTuple

import numpy as np

from hssvd_onnx.arrays import Array

_ROUNDS, _LEAST_SLOPE, _PULL = 8, 0.05, 1e-3


class Hinge(NamedTuple):
    slope: Array
    """One for each channel, like the offset. The floor is the same for all."""
    offset: Array
    floor: float


def fit_hinge(x: Array, y: Array, weights: Array) -> Hinge:
    """Least squares on `[rows, channels]`: a line for the rows above the floor, and the floor for the rest."""
    weights = (weights / weights.sum()).astype(np.float32)
    hinge = Hinge(np.ones(x.shape[1], np.float32), np.zeros(x.shape[1], np.float32), min(float(y.min()) / 2, 0))
    best, least = hinge, np.inf
    for _ in range(_ROUNDS):
        line = hinge.slope * x + hinge.offset
        if (error := float(weights @ np.square(np.maximum(line, hinge.floor) - y).sum(1))) < least:
            best, least = hinge, error
        above = (line > hinge.floor) * weights[:, None]
        below = weights[:, None] - above
        mass = above.sum(0) + 1e-12
        x_mean, y_mean = (np.einsum("rc,rc->c", above, side) / mass for side in (x, y))
        spread = above * (x - x_mean)
        variance, covariance = (np.einsum("rc,rc->c", spread, side) for side in (x, y))
        # A channel that is seldom above the floor keeps near the line that it has.
        slope = np.maximum((covariance + _PULL * hinge.slope) / (variance + _PULL), _LEAST_SLOPE)
        offset = np.where(mass > 1e-6, y_mean - slope * x_mean, hinge.offset)
        floor = float(np.vdot(below, y) / below.sum()) if below.sum() > 0 else hinge.floor
        hinge = Hinge(slope.astype(np.float32), offset.astype(np.float32), min(floor, 0))
    return best
