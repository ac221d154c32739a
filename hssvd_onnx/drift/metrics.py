"""How far one output has moved, for the kinds that are plain numbers, in a way that tracks accuracy without labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from hssvd_onnx.arrays import Array, Feed

TINY = 1e-6
FEW_COLUMNS = 16
MOST_COLUMNS = 4096
"""Beyond this, columns are no longer followed one by one."""
EVIDENCE = 5
"""Events must show in this many groups of held-out samples to be judged by themselves."""
NET_CHANGE, NET_PRIOR = 0.04, 50
"""The share by which a class's pixels or anchors may grow or shrink, counted with this many more."""
UNUSUAL = 0.7
"""A column is at its most unusual beyond the peak that this share of the samples stay under."""


class DriftMetric(ABC):
    """One reading of a tensor. Methods take all of the original's outputs for a sample, since one may weigh another."""

    kind: str
    limit: float
    """The default limit on drift, chosen to cost under one point."""
    steering = 1.0
    """The weight of its loss, in units of its limit, beside those of other metrics."""
    agreement_name: str
    counts_answers = False
    """Whether the agreement is a share of things that can be counted."""
    summed = False
    """Whether the loss of a batch is the sum of its samples', and not their mean."""
    prior: float | Array = 0.0
    """Events that are added to those seen, so that one stray event can't decide the drift."""
    least_groups: int | Array = 0
    """A term is passed over unless its events show in this many groups. One of many classes is otherwise noise."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def terms(self, original: Feed, value: Array) -> Array:
        """One sample's errors, above the events that they are counted over: `[2, terms]`.

        The drift is the largest ratio of their sums over the samples.
        """

    @abstractmethod
    def loss(self, original: Feed, value: Array) -> float:
        """What rewrites are steered by: smooth, and steadier from sample to sample than the drift."""

    @abstractmethod
    def cotangent(self, original: Feed, noise: Array) -> Array:
        """White noise turned into a vector whose covariance is the Hessian of `loss`."""

    @abstractmethod
    def gradient(self, original: Feed, value: Array) -> Array:
        """Of `loss`."""

    def agreement(self, original: Feed, value: Array) -> Array:
        """The numerators and denominators of a figure that people know: `[2, parts]`."""
        return np.zeros((2, 1))

    def figure(self, totals: Array) -> float | None:
        """That figure, from the sums over all samples. It is the worst part's."""
        shares = totals[0, totals[1] > 0] / totals[1, totals[1] > 0]
        return float(shares.min()) if len(shares) else None

    def exposure(self, original: Feed) -> float:
        """How many usual samples this one is worth in the first term, for how easily its answer can be moved."""
        return 1.0

    def emphasis(self, original: Feed) -> float:
        """How many ordinary samples this one is worth besides itself, for the rare events in it."""
        return 0.0


def means(errors: Array | Sequence[float]) -> Array:
    """Terms that are averaged over the samples."""
    return np.stack([np.asarray(errors, np.float64), np.ones(len(errors))])


def net_changes(before: Array, after: Array, limit: float) -> Array:
    """Terms for how many decisions each class gains and loses on balance.

    A class that wins by a hair can be lost whole while its probabilities hardly move.
    """
    change = (after - before) * (limit / NET_CHANGE)
    return np.array([[*change, *-change], [*before, *before]], np.float64)


def as_rows(value: Array, axis: int | None) -> Array:
    """`[rows, columns]`, with one column if there is no axis of them."""
    return value.reshape(-1, 1) if axis is None else np.moveaxis(value, axis, -1).reshape(-1, value.shape[axis])


def from_rows(rows: Array, shape: tuple[int, ...], axis: int | None) -> Array:
    if axis is None:
        return rows.reshape(shape)
    return np.moveaxis(rows.reshape(*np.delete(shape, axis), -1), -1, axis)


def variances(examples: Sequence[Array], axis: int | None, in_place: bool) -> Array:
    """Of each column. `in_place`, what all samples share at a position, such as a grid of anchors, is no variation."""
    rows = [as_rows(example, axis) for example in examples]
    whole = np.concatenate(rows)
    variance = whole.var(0, dtype=np.float64)
    if in_place and len(rows) >= 8 and len({len(part) for part in rows}) == 1:
        variance = whole.reshape(len(rows), -1, whole.shape[1]).var(0, ddof=1).mean(0, dtype=np.float64)
    # An output that never varies is held to a share of its size.
    return np.asarray(np.maximum(variance, TINY * np.square(whole).mean(0, dtype=np.float64) + 1e-20))


class Quadratic(DriftMetric):
    """A weighted mean of squared errors."""

    axis: int | None

    @abstractmethod
    def weights(self, original: Feed) -> Array:
        """What each squared error is multiplied by: an array that broadcasts to `[rows, columns]`."""

    def squares(self, original: Feed, value: Array) -> Array:
        return np.asarray(np.square(as_rows(value - original[self.name], self.axis)))

    def loss(self, original: Feed, value: Array) -> float:
        return float((self.squares(original, value) * self.weights(original)).mean())

    def cotangent(self, original: Feed, noise: Array) -> Array:
        rows = as_rows(noise, self.axis) * np.sqrt(2 / noise.size * self.weights(original))
        return from_rows(rows, noise.shape, self.axis)

    def gradient(self, original: Feed, value: Array) -> Array:
        return self.cotangent(original, self.cotangent(original, value - original[self.name]))


class Features(Quadratic):
    """Squared error over variance, the channels pooled."""

    kind, limit, agreement_name = "features", 0.02, "cosine"

    def __init__(self, name: str, examples: Sequence[Array], axis: int | None) -> None:
        super().__init__(name)
        self.axis, self._weight = axis, np.array(1 / variances(examples, axis, in_place=False).mean(), np.float32)

    def weights(self, original: Feed) -> Array:
        return self._weight

    def terms(self, original: Feed, value: Array) -> Array:
        return means([self.loss(original, value)])

    def agreement(self, original: Feed, value: Array) -> Array:
        a, b = (x.ravel().astype(np.float64) for x in (original[self.name], value))
        norms = float(np.linalg.norm(a) * np.linalg.norm(b))
        return means([float(a @ b) / norms if norms else float(np.array_equal(a, b))])


class Picture(Quadratic):
    """Squared error over the square of the range. The limit is a PSNR of 45 dB against the original's picture."""

    kind, limit, agreement_name = "image", 3e-5, "dB PSNR"

    def __init__(self, name: str, examples: Sequence[Array]) -> None:
        super().__init__(name)
        low, high = np.median([(example.min(), example.max()) for example in examples if example.size], 0)
        self.axis, self._weight = None, np.array(1 / max(high - low, 1e-9) ** 2, np.float32)

    def weights(self, original: Feed) -> Array:
        return self._weight

    def terms(self, original: Feed, value: Array) -> Array:
        return means([self.loss(original, value)])

    def agreement(self, original: Feed, value: Array) -> Array:
        return self.terms(original, value)

    def figure(self, totals: Array) -> float | None:
        return float(-10 * np.log10(max(totals[0, 0] / totals[1, 0], 1e-14)))


class Values(Quadratic):
    """A regression: each column's squared error over its own variance, so that a small one counts as much.

    Where a column is at its most unusual, the error is also held against how far out it is. With a `slack`, the
    columns' mean has the limit and each one that many times more. Many columns always have some.
    """

    kind, limit, agreement_name = "values", 0.001, "R² in the worst column"

    def __init__(
        self, name: str, examples: Sequence[Array], axis: int | None, slack: float = 0, extremes: bool = True
    ) -> None:
        super().__init__(name)
        self.axis, variance = axis, variances(examples, axis, in_place=extremes)
        rows = [part for example in examples if len(part := as_rows(example, axis))]
        if len(variance) > FEW_COLUMNS:  # a channel behind a ReLU may be all but dead
            slack = slack or 8
            is_sparse = np.mean([(part == 0).mean(0) for part in rows], 0) > 0.5
            variance = np.where(is_sparse, np.maximum(variance, np.median(variance)), variance)
        self._weights, self._slack = (1 / variance).astype(np.float32), slack
        self._centre = np.mean([part.mean(0) for part in rows], 0)
        self._far = self._far_weights = np.zeros(0)
        if extremes:
            self._far = np.quantile([np.abs(part - self._centre).max(0) for part in rows], UNUSUAL, 0)
            reach = np.mean([(self._is_far(part) * np.square(part - self._centre)).mean(0) for part in rows], 0)
            self._far_weights = np.where(reach > 0, 1 / np.maximum(reach, variance / max(map(len, rows)) / 4), 0)

    def _is_far(self, rows: Array) -> Array:
        return np.asarray(np.abs(rows - self._centre) > self._far)

    def _extreme_weights(self, original: Feed) -> Array:
        return np.asarray(self._is_far(as_rows(original[self.name], self.axis)) * self._far_weights, np.float32)

    def weights(self, original: Feed) -> Array:
        return self._weights + self._extreme_weights(original) / 2 if len(self._far) else self._weights

    def terms(self, original: Feed, value: Array) -> Array:
        squares = self.squares(original, value)
        parts = [squares.mean(0) * self._weights]
        if len(self._far):
            parts.append((squares * self._extreme_weights(original)).mean(0))
        if not self._slack:
            return means(np.concatenate(parts))
        each = parts[0] / self._slack if len(parts[0]) <= MOST_COLUMNS else [parts[0].max() / (2 * self._slack)]
        return means([*(part.mean() for part in parts), *each])

    def agreement(self, original: Feed, value: Array) -> Array:
        return means(1 - self.squares(original, value).mean(0) * self._weights)


class Labels(DriftMetric):
    """The share of integer or boolean values that changed: of all of them, and of each rare label's."""

    kind, limit, agreement_name, counts_answers = "labels", 0.01, "agreement", True
    _MOST_LABELS, _RARE, _SLACK = 256, 0.05, 4

    def __init__(self, name: str, examples: Sequence[Array]) -> None:
        super().__init__(name)
        labels, counts = np.unique(np.concatenate([example.ravel() for example in examples]), return_counts=True)
        self._labels = labels if len(labels) <= self._MOST_LABELS else labels[:0]
        self._rare = counts[: len(self._labels)] < self._RARE * counts.sum()
        self.prior = np.append(0, np.full(self._rare.sum(), 20))
        self._is_map = sum(size > 3 for size in examples[0].shape) > 1 and bool(len(self._labels))
        if self._is_map:
            self.kind, self.agreement_name = "segmentation", "agreement in the worst class"

    def _by_label(self, before: Array, after: Array, labels: Array) -> Array:
        """For each label, the values on which the two agree and those that either has."""
        pairs = [(before == label, after == label) for label in labels]
        return np.array([((old & new).sum(), (old | new).sum()) for old, new in pairs], np.float64).reshape(-1, 2).T

    def terms(self, original: Feed, value: Array) -> Array:
        same, either = self._by_label(original[self.name], value, self._labels[self._rare])
        return np.hstack([means([np.mean(original[self.name] != value)]), [(either - same) / self._SLACK, either]])

    def loss(self, original: Feed, value: Array) -> float:
        return float(np.mean(original[self.name] != value))

    def cotangent(self, original: Feed, noise: Array) -> Array:
        return np.zeros_like(noise)

    def gradient(self, original: Feed, value: Array) -> Array:
        return np.zeros_like(value)

    def agreement(self, original: Feed, value: Array) -> Array:
        if self._is_map:
            return self._by_label(original[self.name], value, self._labels)
        return np.array([[np.sum(original[self.name] == value)], [value.size]])
