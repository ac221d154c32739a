"""Rounding to 8 bits: the range of an activation, and the integers of a weight."""

from dataclasses import dataclass

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.linalg.moments import damped
from hssvd_onnx.linalg.spectra import root

STEPS = 255
_SHIFT = 20
"""The bits that a float32 keeps after this shift are its sign, its exponent and three more: 8 bins to an octave."""
_CENTRES = ((np.arange(2 ** (32 - _SHIFT), dtype=np.uint32) << _SHIFT) | 1 << _SHIFT - 1).view(np.float32)
_SHRINKING = np.geomspace(1, 1 / 16, 33)
_BLOCK = 64


@dataclass(frozen=True)
class Grid:
    """The values `scale · (q − zero)`, for `q` from 0 to 255."""

    scale: float
    zero: int

    @classmethod
    def covering(cls, low: float, high: float) -> "Grid":
        scale = max((high - low) / STEPS, 1e-12)
        return cls(scale, round(-low / scale))

    def round(self, values: Array) -> Array:
        return np.asarray(np.rint(values / self.scale).clip(-self.zero, STEPS - self.zero) * self.scale, values.dtype)


@dataclass(frozen=True)
class Histogram:
    """A tensor's values, each weighted by what its squared error costs. Bins are logarithmic, so any range fits."""

    weights: Array
    low: float
    high: float

    @classmethod
    def of(cls, values: Array, weights: Array) -> "Histogram":
        bins = np.ascontiguousarray(values, np.float32).view(np.uint32).ravel() >> _SHIFT
        totals = np.bincount(bins, weights.ravel(), len(_CENTRES))
        totals[[0, len(totals) // 2]] = 0  # zero is on every grid
        return cls(totals, float(values.min(initial=0)), float(values.max(initial=0)))

    def __add__(self, other: "Histogram") -> "Histogram":
        return Histogram(self.weights + other.weights, min(self.low, other.low), max(self.high, other.high))

    def best_grid(self, clipping: float) -> tuple[Grid, float]:
        """The grid with the least weighted squared error, and that error. What is clipped counts `clipping` times."""
        if not np.isfinite([self.low, self.high]).all():
            return Grid(1, 0), np.inf
        seen = np.flatnonzero(self.weights)
        values, weights = np.clip(_CENTRES[seen], self.low, self.high).astype(np.float64), self.weights[seen]
        lows, highs = np.outer([self.low, self.high], _SHRINKING if clipping < np.inf else 1)
        below = np.square(np.minimum(values - lows[:, None], 0)) @ weights
        above = np.square(np.maximum(values - highs[:, None], 0)) @ weights
        rounding = np.square((highs - lows[:, None]) / STEPS) / 12 * weights.sum()
        errors = rounding + (clipping * (below[:, None] + above) if clipping < np.inf else 0)
        low, high = np.unravel_index(errors.argmin(), errors.shape)
        return Grid.covering(float(lows[low]), float(highs[high])), float(errors[low, high])


def row_scales(weight: Array, most: int) -> Array:
    """For each output, the step at which its largest weight is `most`."""
    return np.asarray(np.maximum(np.abs(weight).max(1) / most, 1e-20), np.float32)


def round_weight(
    weight: Array, scales: Array, low: Array | int, high: Array | int, covariance: Array | None = None
) -> Array:
    """The integers of a weight `[outputs, parts · width]`, between bounds that may differ for each output.

    With the `[width, width]` covariance of the inputs, each column's error is passed on to the columns that are still
    to be rounded, as in GPTQ (Frantar et al., arXiv:2210.17323). The columns with the most variance go first.
    """
    steps = weight / scales[:, None]
    if covariance is None:
        return np.asarray(np.clip(np.rint(steps).T, low, high).T, np.int16)
    low, high = (np.repeat(np.broadcast_to(x, len(weight)), weight.shape[1] // len(covariance)) for x in (low, high))
    order = np.argsort(covariance.diagonal(), kind="stable")
    # With the covariance as U D Uᵀ, for a unit upper triangle U, column k takes in the errors by U[:k, k].
    factor = root(damped(covariance[np.ix_(order, order)], 0.02))
    feedback, order = np.ascontiguousarray((factor / factor.diagonal()[:, None])[::-1, ::-1], np.float32), order[::-1]
    columns = np.ascontiguousarray(steps.reshape(-1, len(order)).T[order], np.float32)
    errors, rounded = np.zeros_like(columns), np.empty_like(columns)
    for start in range(0, len(order), _BLOCK):
        block = columns[start : start + _BLOCK] + feedback[start : start + _BLOCK, :start] @ errors[:start]
        for k, column in enumerate(block, start):
            rounded[order[k]] = np.clip(np.rint(column + feedback[k, start:k] @ errors[start:k]), low, high)
            errors[k] = columns[k] - rounded[order[k]]
    return rounded.T.reshape(weight.shape).astype(np.int16)
