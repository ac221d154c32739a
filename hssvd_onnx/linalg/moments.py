"""The second moments that weigh a layer's error.

A weight is a matrix `[outputs, across · first · channels]`: `first` taps along the first spatial axis, and `across`
along the others. The covariance of its patches is too large to hold, so it is taken as `across ⊗ strip`, where a strip
is `first · channels` wide. That is exact for matrices, and for kernels with one axis.
"""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from hssvd_onnx.arrays import Array, Shape

WIDEST = 12288
"""The side of the largest square matrix that is kept: 600 MB."""
_DAMPING = 0.1
"""For metrics, which rest on one random cotangent a sample, and for the rough model of how taps correlate."""


@dataclass(frozen=True)
class Weighting:
    """The error of `W′` is `½ tr(metric · (W − W′) · (across ⊗ strip) · (W − W′)ᵀ)`."""

    metric: Array
    """For more outputs than `WIDEST`, as in a vocabulary, only its diagonal, as a column."""
    strip: Array
    across: Array
    first: int
    mean: Array
    """Of the patches."""
    response: Array | None = None
    """The true covariance of the outputs, where the product above only approximates it."""

    @classmethod
    def plain(cls, weight: Array, kernel: Shape = ()) -> "Weighting":
        """The Frobenius norm."""
        first = (kernel or (1,))[0]
        across = math.prod(kernel) // first
        metric, strip, spread = (_identity(n, weight.dtype) for n in (len(weight), weight.shape[1] // across, across))
        return cls(metric, strip, spread, first, np.zeros(weight.shape[1], weight.dtype))

    def error(self, lost: Array) -> float:
        """The drift that is predicted for a weight which is off by `lost`."""
        pulled = (self.across @ lost.reshape(len(lost), len(self.across), -1) @ self.strip).reshape(lost.shape)
        weighted = self.metric * lost if self.metric.shape[1] == 1 else self.metric @ lost
        return float(np.vdot(weighted, pulled)) / 2

    @property
    def channels(self) -> Array:
        """The covariance of the input's channels."""
        width, middle = len(self.strip) // self.first, self.first // 2
        return self.strip[middle * width : (middle + 1) * width, middle * width : (middle + 1) * width]

    @property
    def taps(self) -> Array:
        """The correlation between all taps of the kernel."""
        width = len(self.strip) // self.first
        along = np.einsum("aibi->ab", self.strip.reshape(self.first, width, self.first, width))
        return np.kron(self.across, _correlation(along))


@lru_cache(32)
def _identity(size: int, dtype: np.dtype[np.generic]) -> Array:
    return np.eye(size, dtype=dtype) if size <= WIDEST else np.ones((size, 1), dtype)


def by_group(patches: Array, taps: int, groups: int) -> list[Array]:
    if groups == 1:
        return [patches]
    split = patches.reshape(len(patches), taps, groups, -1)
    return [split[:, :, group].reshape(len(patches), -1) for group in range(groups)]


def damped(matrix: Array, share: float) -> Array:
    """With `share` of its diagonal added, and enough of the mean diagonal that dead channels are harmless."""
    diagonal, result = matrix.diagonal(), matrix.copy()
    np.fill_diagonal(result, diagonal * (1 + share) + max(share / 20, 1e-6) * diagonal.mean() + 1e-30)
    return result


def scarcity(width: int, rows: float) -> float:
    """The damping for a covariance this wide, estimated from this many rows."""
    return 1e-3 + (width / (width + rows)) ** 3


def _correlation(covariance: Array) -> Array:
    if not covariance.trace() > 0:
        return np.eye(len(covariance), dtype=covariance.dtype)
    result = damped(covariance, _DAMPING)
    return np.asarray(result / result.diagonal()[len(result) // 2])


class Moments:
    """Accumulates weighted patches, and with them the true covariance of the outputs if it is given those."""

    def __init__(self, kernel: Shape) -> None:
        self.first = (kernel or (1,))[0]
        self.across = math.prod(kernel) // self.first
        self._total = self._squares = 0.0
        self._origin: Array | None = None
        self._sums: list[Array] = []
        self._outputs: Moments | None = None

    def add(self, patches: Array, weights: Array, outputs: Array | None = None) -> None:
        """The arrays are overwritten."""
        if self._origin is None:  # moments about a point near the mean keep their precision in float32
            self._origin = weights @ patches / weights.sum()
        roots = np.sqrt(weights)
        patches -= self._origin
        patches *= roots[:, None]
        self.add_centred(patches, roots)
        if outputs is not None and self.across > 1:
            self._outputs = self._outputs or Moments(())
            self._outputs.add(outputs, weights)

    def add_centred(self, rows: Array, roots: Array) -> None:
        """Add rows that have had the origin taken off, and been scaled by `roots`, the roots of their weights."""
        self._total += float(roots @ roots)
        self._squares += float(np.sum(roots**4))
        strips = rows.reshape(len(rows), self.across, -1)
        middle, some = strips[:, self.across // 2], strips[:: max(len(rows) // 128, 1)]
        sums = [roots @ rows, middle.T @ middle, np.einsum("nai,nbi->ab", some, some)]
        if not self._sums:
            self._sums = sums
            return
        for total, part in zip(self._sums, sums, strict=True):
            total += part

    @property
    def gram(self) -> Array:
        """Of the strips, as they were added."""
        return self._sums[1]

    @property
    def correlation(self) -> Array:
        """Between the strips of a patch."""
        return _correlation(self._sums[2])

    @property
    def rows(self) -> float:
        """The effective number of rows."""
        return self._total**2 / self._squares

    def weighting(self, metric: Array) -> Weighting:
        shift, strip = (part / np.float32(self._total) for part in self._sums[:2])
        middle = shift.reshape(self.across, -1)[self.across // 2]
        strip = damped(strip - np.outer(middle, middle), scarcity(len(strip), self.rows))
        response = self._outputs.weighting(metric).strip if self._outputs else None
        if not metric.any():
            metric = _identity(len(metric), metric.dtype)
        else:
            metric = damped(metric, _DAMPING) if len(metric) <= WIDEST else metric + _DAMPING * metric.mean()
        mean = shift if self._origin is None else self._origin + shift
        return Weighting(metric, strip, self.correlation, self.first, mean, response)
