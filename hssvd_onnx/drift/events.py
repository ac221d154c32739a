"""Drift of things that seldom happen: an alarm, a face among anchors, a class on a few pixels. Means hide them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import expit, rel_entr, softmax

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.drift.metrics import (
    EVIDENCE,
    FEW_COLUMNS,
    NET_PRIOR,
    TINY,
    UNUSUAL,
    DriftMetric,
    as_rows,
    from_rows,
    net_changes,
)

NEGLIGIBLE = 0.01
"""Scores below this decide nothing. There are so many that an NPU's rounding of them would swamp the drift."""
FIRES = 1 / 3
"""A score above this is evidence of how an event fares."""
_CANDIDATE = 0.15, 0.5
"""Between these, a score goes from counting for nothing to counting as a whole event."""
_EACH_OF_FEW = {2: 0.5, 3: 1.5, 4: 3}
"""How strictly each of a few classes is held, by the output's rank. With one row a sample the worst class is mostly
chance. Among anchors it is real, and a region in a map is mostly edge, where the least change counts."""
_COMMON = 0.6
"""A class needs no protection of its own once it has this much of an even share."""


def are_probabilities(value: Array) -> bool:
    return bool(value.min(initial=0) >= -1e-5 and value.max(initial=0) <= 1 + 1e-5)


def bernoulli_divergence(p: Array, q: Array, floor: float) -> Array:
    p, q = (np.clip(x.astype(np.float64), floor, 1 - floor) for x in (p, q))
    return np.asarray(rel_entr(p, q) + rel_entr(1 - p, 1 - q))


def bernoulli_curvature(p: Array) -> Array:
    return np.asarray(1 / np.maximum(p * (1 - p), TINY))


def bernoulli_slope(p: Array, q: Array) -> Array:
    return np.asarray((q - p) * bernoulli_curvature(q))


def candidacy(scores: Array) -> Array:
    low, high = _CANDIDATE
    return np.asarray(np.clip((scores - low) / (high - low), 0, 1))


@dataclass(frozen=True, eq=False)
class Link:
    """How a tensor is read as probabilities: `[rows, columns]`."""

    name: str
    axis: int | None
    function: Literal["none", "sigmoid", "softmax"] = "none"

    def __call__(self, value: Array) -> Array:
        rows = as_rows(value, self.axis)
        if self.function == "none":
            return rows.clip(0, 1)
        return np.asarray(expit(rows) if self.function == "sigmoid" else softmax(rows, 1))

    def pulled_back(self, gradient: Array, p: Array, shape: tuple[int, ...]) -> Array:
        """A gradient at the probabilities `p` as one at the tensor."""
        if self.function == "sigmoid":
            gradient = gradient * p * (1 - p)
        elif self.function == "softmax":
            gradient = p * (gradient - (p * gradient).sum(1, keepdims=True))
        return from_rows(gradient, shape, self.axis)


class Events(DriftMetric):
    """A metric that is counted over events, and so says little where the held-out samples show few."""

    summed = True
    watched: Array
    """The columns in which the events are wanted."""

    @abstractmethod
    def peaks(self, original: Feed) -> Array:
        """The highest score in each column."""


class Scores(Events):
    """Bernoulli KL of independent probabilities, for each event, so that the background doesn't dilute it.

    Each column is counted on its rarer side. With `weights`, only the columns that have one are judged, and only near
    their events: another metric then covers the rest.
    """

    kind, limit, agreement_name, counts_answers = "scores", 0.02, "decisions kept", True

    def __init__(self, link: Link, examples: Sequence[Array], weights: Array | None = None) -> None:
        super().__init__(link.name)
        self.link, self._is_broad = link, weights is None
        self._flipped = np.mean([link(example).mean(0) for example in examples if example.size], 0) > 0.5
        self._weights = np.ones(len(self._flipped)) if weights is None else weights
        self.watched = self._weights > 0.4
        is_few = len(self._weights) <= FEW_COLUMNS
        self._each = _EACH_OF_FEW[int(np.clip(examples[0].ndim, 2, 4))] if is_few else 0.25
        counts = 2, len(self._weights), 2
        self.prior = np.repeat([1, 1 if is_few else 10, NET_PRIOR], counts)
        self.least_groups = np.repeat([0, 0 if is_few else EVIDENCE, 0], counts)
        scores = [self.scores(example) for example in examples]
        events = np.mean([candidacy(p).sum(0) for p in scores], 0) * (self._weights > 0)
        floor = (2 if is_few else 20) / len(examples)
        pooled = max(events.sum(), floor)
        each = 1 / np.maximum(events, floor) / max(np.count_nonzero(events), 1)
        self._per_event = (self._weights * (1 / pooled + self._each * each) / 2).astype(np.float32)
        self._per_positive = self._is_broad / 2 / max(float(np.mean(list(map(_positives, scores)))), floor)

    def scores(self, value: Array) -> Array:
        return self._rarer(self.link(value))

    def judged(self, value: Array) -> Array:
        """The scores in the columns that count."""
        return self.scores(value)[:, self._weights > 0]

    def _rarer(self, p: Array) -> Array:
        return np.where(self._flipped, 1 - p, p) if self._flipped.any() else p

    def peaks(self, original: Feed) -> Array:
        return np.asarray(self.scores(original[self.name]).max(0, initial=0))

    def terms(self, original: Feed, value: Array) -> Array:
        p, q, width = self.scores(original[self.name]), self.scores(value), len(self._weights)
        seen = np.nonzero(np.maximum(p, q) > NEGLIGIBLE)
        before, after, columns = p[seen], q[seen], seen[1]
        errors = bernoulli_divergence(before, after, NEGLIGIBLE)
        each = np.bincount(columns, errors * candidacy(np.maximum(before, after)), width) * self._weights
        events = np.bincount(columns, candidacy(before), width) * (self._weights > 0)
        broad = errors.sum() * self._is_broad
        terms = np.array([[broad, each.sum(), *(self._each * each)], [_positives(p), events.sum(), *events]])
        has_positions = value.ndim > 2 and len(p) > 1  # a few rows' decisions change too much by chance
        is_counted = (self._weights[columns] > 0) & has_positions
        old, new = ((x[is_counted] > 0.5).sum(keepdims=True) for x in (before, after))
        return np.hstack([terms, net_changes(old, new, self.limit)])

    def _emphases(self, p: Array) -> Array:
        """The weight of each score's divergence in the loss. It reaches below the events, to where false ones rise."""
        return np.asarray(self._per_positive + self._per_event * np.square(np.minimum(p / _CANDIDATE[1], 1)))

    def loss(self, original: Feed, value: Array) -> float:
        p, q = self.scores(original[self.name]), self.scores(value)
        seen = np.maximum(p, q) > TINY
        return float(self._emphases(p)[seen] @ bernoulli_divergence(p[seen], q[seen], TINY))

    def cotangent(self, original: Feed, noise: Array) -> Array:
        p = self.link(original[self.name])
        rows = noise.reshape(p.shape) * np.sqrt(self._emphases(self._rarer(p)) * bernoulli_curvature(p))
        return self.link.pulled_back(rows, p, noise.shape)

    def gradient(self, original: Feed, value: Array) -> Array:
        p, q = self.link(original[self.name]), self.link(value)
        return self.link.pulled_back(self._emphases(self._rarer(p)) * bernoulli_slope(p, q), q, value.shape)

    def agreement(self, original: Feed, value: Array) -> Array:
        p, q = map(self.judged, (original[self.name], value))
        if self.agreement_name != Scores.agreement_name:  # a detection is kept unless it falls well under the threshold
            return np.array([[((p > 0.5) & (q > 0.4)).sum()], [(p > 0.5).sum()]])
        return np.array([[((p > 0.5) & (q > 0.5)).sum()], [((p > 0.5) | (q > 0.5)).sum()]])

    def emphasis(self, original: Feed) -> float:
        return float(candidacy(self.scores(original[self.name])).sum(0) @ self._per_event)


def _positives(p: Array) -> float:
    return float(np.minimum(p, 1 - p).sum() + (p > 0.5).sum())


def rare_classes(link: Link, examples: Sequence[Array]) -> Scores | None:
    """A metric for the classes that have far less than an even share, and for all that isn't a dominant background."""
    shares = np.mean([link(example).mean(0) for example in examples if example.size], 0)
    width, rows = len(shares), examples[0].size // len(shares)
    weights = np.zeros(width)
    shares = shares + 2 / (rows * len(examples))  # a class isn't rare just because a few samples lack it
    # A few hundred samples say nothing of how common each of a thousand classes is.
    if width <= FEW_COLUMNS or (rows > 1 and width <= 16 * FEW_COLUMNS):
        weights = np.maximum(1 - shares * width / _COMMON, 0)
    if shares.max() > 0.5:
        weights = np.maximum(weights, 1 - 2 * (1 - shares.max() + 4 / (rows * len(examples))) / _COMMON)
        weights[shares.argmax()] = 0
    return Scores(link, examples, weights) if weights.any() else None


class Margins(DriftMetric):
    """What comes before a squashing function, for events that the samples hardly show.

    It is the squared error of the log-odds where each column comes nearest to its event. The limit lets the odds of
    an event move by a tenth, were it to have the same error.
    """

    kind, limit, agreement_name, summed = "log-odds", 0.01, "", True

    def __init__(self, name: str, examples: Sequence[Array], axis: int | None, competing: bool) -> None:
        super().__init__(name)
        self._axis, self._competing = axis, competing and axis is not None and examples[0].shape[axis] > 1
        odds = [self._odds(rows, rows) for example in examples if len(rows := as_rows(example, axis))]
        self._signs = np.where(np.median([np.median(x, 0) for x in odds], 0) > 0, -1, 1)
        peaks = np.array([(x * self._signs).max(0) for x in odds])
        rates = (expit(peaks) > FIRES).mean(0)
        is_rare = (rates < 0.25) & (rates < rates.mean() / 2)
        self._near = np.where(is_rare | ~is_rare.any(), np.quantile(peaks, UNUSUAL, 0), np.inf)
        self._expected = max(float(np.mean([(x * self._signs >= self._near).sum() for x in odds])), TINY)
        self.prior = TINY

    def _rivals(self, original: Array) -> Array:
        """For each class in each row, the best of the others."""
        second, first = np.argsort(original, 1)[:, -2:].T[..., None]
        return np.asarray(np.where(np.arange(original.shape[1]) == first, second, first))

    def _odds(self, rows: Array, original: Array) -> Array:
        return np.asarray(rows - np.take_along_axis(rows, self._rivals(original), 1)) if self._competing else rows

    def _watched(self, original: Feed) -> tuple[Array, Array]:
        rows = as_rows(original[self.name], self._axis)
        return rows, self._odds(rows, rows) * self._signs >= self._near

    def _errors(self, original: Feed, value: Array) -> tuple[Array, Array]:
        rows, near = self._watched(original)
        return self._odds(as_rows(value, self._axis) - rows, rows) * near, near

    def terms(self, original: Feed, value: Array) -> Array:
        errors, near = self._errors(original, value)
        terms = np.stack([np.square(errors).sum(0), near.sum(0)])
        return terms if terms.shape[1] <= FEW_COLUMNS else terms.sum(1, keepdims=True)

    def loss(self, original: Feed, value: Array) -> float:
        return float(np.square(self._errors(original, value)[0]).sum() / self._expected)

    def _pulled_back(self, gradient: Array, original: Feed) -> Array:
        if self._competing:
            rivals, gradient = self._rivals(as_rows(original[self.name], self._axis)), gradient.astype(np.float64)
            np.subtract.at(gradient, (np.arange(len(gradient))[:, None], rivals), gradient.copy())
        return from_rows(gradient, original[self.name].shape, self._axis)

    def cotangent(self, original: Feed, noise: Array) -> Array:
        near = self._watched(original)[1]
        return self._pulled_back(noise.reshape(near.shape) * near * np.sqrt(2 / self._expected), original)

    def gradient(self, original: Feed, value: Array) -> Array:
        return self._pulled_back(2 * self._errors(original, value)[0] / self._expected, original)

    def emphasis(self, original: Feed) -> float:
        return float(self._watched(original)[1].sum() / self._expected)
