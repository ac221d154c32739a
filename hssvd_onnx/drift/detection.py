"""Drift of detectors, whose outputs mix coordinates with probabilities and are almost all background."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import log_softmax

from hssvd_onnx.analysis.detection_heads import BINS
from hssvd_onnx.arrays import Array, Feed, Shape
from hssvd_onnx.drift.events import (
    NEGLIGIBLE,
    Events,
    Scores,
    bernoulli_curvature,
    bernoulli_divergence,
    bernoulli_slope,
    candidacy,
)
from hssvd_onnx.drift.metrics import EVIDENCE, FEW_COLUMNS, TINY, DriftMetric, Features, Values, as_rows, from_rows

_CONFIDENT = 0.25
_BOX = 5.0  # a box moved by a tenth of its size, along one axis, costs as much as a score moved from 0.5 to 0.65
_SPARSE = 0.05
LEAST_ANCHORS = 16


@dataclass(frozen=True, eq=False)
class Head:
    """Where a tensor keeps each anchor's box, scores and other values, such as keypoints or a mask's coefficients."""

    axis: int
    anchors: int
    """How many anchors share that axis, as in a raw convolution's output."""
    box: Array
    scores: Array
    others: Array

    def rows(self, value: Array) -> Array:
        return as_rows(value, self.axis).reshape(-1, value.shape[self.axis] // self.anchors)

    def tensor(self, rows: Array, shape: Shape) -> Array:
        return from_rows(rows, shape, self.axis)


def find_head(examples: Sequence[Array], axis: int) -> Head | None:
    """The layout of an output in which every anchor has both scores and other values, if it is one."""
    width = examples[0].shape[axis]
    rows = np.concatenate([as_rows(example, axis) for example in examples[:8]])
    low, high = (np.array([ends(as_rows(x, axis), 0) for x in examples if x.size]) for ends in (np.min, np.max))
    bounded, medians = (low.min(0) >= -1e-5) & (high.max(0) <= 1 + 1e-5), np.median(rows[:: -(-len(rows) // 4096)], 0)
    if examples[0].size // width < LEAST_ANCHORS:
        return None
    sparse = bounded & (medians < _SPARSE)
    for anchors in (count for count in range(9, 0, -1) if width % count == 0 and width // count > 4):
        is_bounded, is_sparse = (x.reshape(anchors, -1).all(0) for x in (bounded, sparse))
        is_dense = (~bounded | (medians > 4 * _SPARSE)).reshape(anchors, -1).all(0)
        columns = np.arange(width // anchors)
        box_first = is_bounded[4] and (not is_bounded[:4].all() or (is_sparse[4] and is_dense[:4].all()))
        if box_first and (anchors == 1 or (is_sparse[4] and is_dense[:4].all() and is_bounded[4:].all())):
            return Head(axis, anchors, columns[:4], columns[4:][is_bounded[4:]], columns[4:][~is_bounded[4:]])
    if sparse.any() and not bounded.all():
        rest = np.flatnonzero(~sparse)
        box = rest if len(rest) == 4 else rest[:0]
        return Head(axis, 1, box, np.flatnonzero(sparse), np.setdiff1d(rest, box))
    return None


class _Geometry:
    """What an error in each of an anchor's values costs, where that anchor has found something."""

    def __init__(self, head: Head, examples: Sequence[Array], limit: float) -> None:
        self._head = head
        self.columns = np.concatenate([head.box, head.others])
        boxes = np.concatenate([head.rows(example)[:, head.box] for example in examples[:8]])
        self._are_corners = bool(boxes.size and (boxes[:, 2:] > boxes[:, :2]).mean() > 0.98)
        self._are_logarithms = bool(boxes.size and (boxes[:, 2:] < 0).mean() > 0.002)
        others = [head.rows(example)[:, head.others] for example in examples]
        whole = np.concatenate(others).var(0) + 1e-20
        each = limit / max(len(whole), 1)
        self._by_column, self._in_place = each / Values.limit / whole, None
        if len(others) >= 8 and len({len(rows) for rows in others}) == 1:  # what varies there is an object's scale
            variance = np.var(others, 0)
            self._in_place = each / Features.limit / np.maximum(variance, np.median(variance, 0) / 10 + TINY * whole)

    def sizes(self, rows: Array) -> Array:
        """What each of a box's four numbers is measured against."""
        box = rows[:, self._head.box]
        if not box.shape[1]:
            return box
        if self._are_logarithms and not self._are_corners:  # then its centre is in cells, and its size is a ratio
            return np.hstack([np.exp(box[:, 2:].clip(0, 1.5)), np.ones((len(box), 2), box.dtype)])
        sides = np.abs(box[:, 2:] - box[:, :2] if self._are_corners else box[:, 2:])
        return np.tile(np.maximum(sides, 0.01 * sides.mean() + 1e-9), 2)

    def weights(self, rows: Array) -> Array:
        """For `columns`."""
        fits = self._in_place is not None and len(self._in_place) == len(rows)
        others = self._in_place if fits else np.broadcast_to(self._by_column, (len(rows), len(self._by_column)))
        return np.hstack([_BOX / np.square(self.sizes(rows)), np.asarray(others)], dtype=np.float32)

    def errors(self, before: Array, after: Array) -> Array:
        """For each anchor. A box that has left its object is lost, however far it went."""
        moved = after[:, self.columns] - before[:, self.columns]
        return np.asarray(np.minimum((self.weights(before) * np.square(moved)).sum(1), 1))

    def slopes(self, before: Array, after: Array) -> Array:
        is_near = self.errors(before, after) < 1
        return np.asarray(2 * self.weights(before) * (after - before)[:, self.columns] * is_near[:, None])

    def are_near(self, before: Array, after: Array) -> Array:
        return np.asarray((np.abs((after - before)[:, self._head.box]) < 0.25 * self.sizes(before)).all(1))


class Detections(Events):
    """Bernoulli KL of the scores plus the error of the boxes relative to their size, for each expected detection.

    The scores of the anchors that nearly fire also have a part of the limit to themselves, as does each class.
    """

    kind, limit, agreement_name, counts_answers = "detections", 0.12, "detections kept", True
    _CANDIDATES, _EACH_OF_FEW, _EACH_OF_MANY = 4, 8, 0.5
    """The weights of those terms."""

    def __init__(self, name: str, examples: Sequence[Array], head: Head) -> None:
        super().__init__(name)
        self._head, self._geometry = head, _Geometry(head, examples, self.limit)
        scores = head.rows(examples[0])[:, head.scores]
        # With objectness, class scores are conditional on it, and so stay high in the background.
        self._objectness = False
        if scores.shape[1] > 1:
            first, best, total = (np.median(x) for x in (scores[:, 0], scores[:, 1:].max(1), scores[:, 1:].sum(1)))
            self._objectness = bool(total > _SPARSE and best > 20 * first)
        self._classes = scores.shape[1] - self._objectness
        self.watched = np.ones(self._classes, bool)
        self._each = self._EACH_OF_FEW if self._classes <= FEW_COLUMNS else self._EACH_OF_MANY
        self.prior = np.repeat([1, 5], [2, self._classes])
        self.least_groups = np.repeat([0, EVIDENCE], [2, self._classes])
        masses = [self._confidence(head.rows(example)[:, head.scores]).sum() for example in examples]
        self._expected = max(float(np.mean(masses)), 2 / len(examples))

    def _confidence(self, scores: Array) -> Array:
        return np.asarray(scores[:, 0] * scores[:, 1:].max(1) if self._objectness else scores.max(1))

    def _parts(self, value: Array) -> tuple[Array, Array]:
        rows = self._head.rows(value)
        return rows, rows[:, _as_slice(self._head.scores)]

    def peaks(self, original: Feed) -> Array:
        scores = self._parts(original[self.name])[1]
        return np.asarray((scores[:, 1:] * scores[:, :1] if self._objectness else scores).max(0, initial=0))

    def terms(self, original: Feed, value: Array) -> Array:
        (before, p), (after, q) = self._parts(original[self.name]), self._parts(value)
        old, new = self._confidence(p), self._confidence(q)
        near = np.flatnonzero(np.maximum(old, new) > 0.1)
        labels = np.where(old[near, None] > 0.1, p[near], q[near])[:, self._objectness :].argmax(1)
        kept = q[near, labels + self._objectness] * (q[near, 0] if self._objectness else 1)
        errors = bernoulli_divergence(old[near], kept, NEGLIGIBLE) * candidacy(np.maximum(old[near], kept))
        moved, found = self._geometry.errors(before, after), candidacy(old[near])
        each, events = (np.bincount(labels, x, self._classes) for x in (errors + moved[near] * found, found))
        whole = old @ moved + self._divergence(p, q, NEGLIGIBLE)
        return np.array(
            [[whole, self._CANDIDATES * errors.sum(), *(self._each * each)], [old.sum(), events.sum(), *events]]
        )

    def loss(self, original: Feed, value: Array) -> float:
        (before, p), (after, q) = self._parts(original[self.name]), self._parts(value)
        moved = float(self._confidence(p) @ self._geometry.errors(before, after))
        return (moved + self._divergence(p, q, TINY)) / self._expected

    def _divergence(self, p: Array, q: Array, floor: float) -> float:
        if self._objectness:
            seen = p[:, 0] > 1e-3
            total = bernoulli_divergence(p[:, 0], q[:, 0], floor).sum()
            return float(total + p[seen, 0] @ bernoulli_divergence(p[seen, 1:], q[seen, 1:], floor).sum(1))
        seen = np.maximum(p, q) > max(floor, 1e-4)
        return float(bernoulli_divergence(p[seen], q[seen], floor).sum())

    def _joined(self, geometry: Array, scores: Array, p: Array) -> Array:
        """Rows from their two parts, with each value weighted as it is in the loss."""
        rows = np.empty((len(p), geometry.shape[1] + p.shape[1]), np.float32)
        if self._objectness:
            scores[:, 1:] *= p[:, :1]
        rows[:, self._geometry.columns] = geometry * self._confidence(p)[:, None]
        rows[:, _as_slice(self._head.scores)] = scores
        return rows / self._expected

    def cotangent(self, original: Feed, noise: Array) -> Array:
        rows, p = self._parts(original[self.name])
        curvature = self._joined(2 * self._geometry.weights(rows), bernoulli_curvature(p), p)
        return np.asarray(noise * self._head.tensor(np.sqrt(curvature.clip(0)), noise.shape))

    def gradient(self, original: Feed, value: Array) -> Array:
        (before, p), (after, q) = self._parts(original[self.name]), self._parts(value)
        return self._head.tensor(
            self._joined(self._geometry.slopes(before, after), bernoulli_slope(p, q), p), value.shape
        )

    def agreement(self, original: Feed, value: Array) -> Array:
        (before, p), (after, q) = self._parts(original[self.name]), self._parts(value)
        found = self._confidence(p) > _CONFIDENT
        if not found.any():
            return np.zeros((2, 1))
        p, q, first = p[found], q[found], int(self._objectness)
        same = (p[:, first:].argmax(1) == q[:, first:].argmax(1)) & (self._confidence(q) > 0.8 * _CONFIDENT)
        return np.array([[(same & self._geometry.are_near(before[found], after[found])).sum()], [found.sum()]])

    def found_anywhere(self, original: Feed, value: Array, zoom: float) -> Array:
        """How many detections some anchor finds again in a picture scaled by `zoom`, and how many there were."""
        (before, p), (after, q) = self._parts(original[self.name]), self._parts(value)
        old, new, first = (
            self._confidence(p) > _CONFIDENT,
            self._confidence(q) > 0.8 * _CONFIDENT,
            int(self._objectness),
        )
        gaps = np.abs(before[old][:, None, self._head.box] - after[new][:, self._head.box] / zoom)
        are_near = (gaps < 0.25 * self._geometry.sizes(before)[old, None]).all(2)
        are_same = p[old, first:].argmax(1)[:, None] == q[new, first:].argmax(1)
        return np.array([(are_near & are_same).any(1).sum(), old.sum()])

    def emphasis(self, original: Feed) -> float:
        return float(self._confidence(self._parts(original[self.name])[1]).sum() / self._expected)


def _as_slice(columns: Array) -> slice | Array:
    """Adjacent columns need no copy."""
    return slice(columns[0], columns[-1] + 1) if columns[-1] - columns[0] + 1 == len(columns) else columns


class Boxes(DriftMetric):
    """An output that describes what the scores in another output have found. Only those anchors count."""

    kind, limit, agreement_name, counts_answers, summed = "boxes", 0.012, "boxes kept", True, True

    def __init__(self, name: str, examples: Sequence[Feed], axis: int, scores: Scores) -> None:
        super().__init__(name)
        columns, self._scores = np.arange(examples[0][name].shape[axis]), scores
        box = columns if len(columns) == 4 else columns[:0]
        self._head = Head(axis, 1, box, columns[:0], np.setdiff1d(columns, box))
        self._geometry = _Geometry(self._head, [example[name] for example in examples], self.limit)
        self._expected = max(float(np.mean([self._found(example).sum() for example in examples])), 2 / len(examples))
        classes = scores.judged(examples[0][scores.name]).shape[1]
        self._each = 1 if classes <= FEW_COLUMNS else 1 / 4
        self.prior, self.least_groups = np.repeat([1, 5], [1, classes]), np.repeat([0, EVIDENCE], [1, classes])

    def _found(self, original: Feed) -> Array:
        return candidacy(self._scores.judged(original[self._scores.name]).max(1))

    def terms(self, original: Feed, value: Array) -> Array:
        errors = self._geometry.errors(self._head.rows(original[self.name]), self._head.rows(value))
        scores, found = self._scores.judged(original[self._scores.name]), self._found(original)
        each, events = (np.bincount(scores.argmax(1), x, scores.shape[1]) for x in (errors * found, found))
        return np.array([[each.sum(), *(self._each * each)], [events.sum(), *events]])

    def loss(self, original: Feed, value: Array) -> float:
        errors = self._geometry.errors(self._head.rows(original[self.name]), self._head.rows(value))
        return float(self._found(original) @ errors / self._expected)

    def cotangent(self, original: Feed, noise: Array) -> Array:
        weights = self._geometry.weights(self._head.rows(original[self.name])) * self._found(original)[:, None]
        return np.asarray(noise * self._head.tensor(np.sqrt(2 * weights / self._expected), noise.shape))

    def gradient(self, original: Feed, value: Array) -> Array:
        slopes = self._geometry.slopes(self._head.rows(original[self.name]), self._head.rows(value))
        return self._head.tensor(slopes * self._found(original)[:, None] / self._expected, value.shape)

    def agreement(self, original: Feed, value: Array) -> Array:
        errors = self._geometry.errors(self._head.rows(original[self.name]), self._head.rows(value))
        found = self._found(original) == 1
        return np.array([[(errors[found] < _BOX * 0.25**2).sum()], [found.sum()]])


class Distances(DriftMetric):
    """A YOLOv8 raw head's boxes: KL over each side's 16 bins, weighted by the class score at that cell."""

    kind, limit, agreement_name, counts_answers, summed, prior = "distances", 0.02, "box sides kept", True, True, 1.0

    def __init__(self, name: str, scores: str, examples: Sequence[Array]) -> None:
        super().__init__(name)
        self.scores = scores
        self.expected = max(float(np.mean([example.max(1).sum() for example in examples])), 2 / len(examples))

    def _weights(self, original: Feed) -> Array:
        best = original[self.scores].max(1)
        return np.asarray(best.reshape(len(best), 1, 1, -1) / (4 * self.expected))

    @staticmethod
    def _bins(value: Array) -> Array:
        return np.asarray(log_softmax(value.reshape(len(value), 4, BINS, -1), 2))

    def terms(self, original: Feed, value: Array) -> Array:
        return np.array([[self.loss(original, value) * self.expected], [original[self.scores].max(1).sum()]])

    def loss(self, original: Feed, value: Array) -> float:
        p, q = self._bins(original[self.name]), self._bins(value)
        return max(float((self._weights(original) * np.exp(p) * (p - q)).sum()), 0)

    def cotangent(self, original: Feed, noise: Array) -> Array:
        p = np.exp(self._bins(original[self.name]))
        white = np.sqrt(p * self._weights(original)) * noise.reshape(p.shape)
        return np.asarray((white - p * white.sum(2, keepdims=True)).reshape(noise.shape))

    def gradient(self, original: Feed, value: Array) -> Array:
        moved = np.exp(self._bins(value)) - np.exp(self._bins(original[self.name]))
        return np.asarray(self._weights(original) * moved).reshape(value.shape)

    def agreement(self, original: Feed, value: Array) -> Array:
        steps = np.arange(BINS)[:, None]
        before, after = ((np.exp(self._bins(x)) * steps).sum(2) for x in (original[self.name], value))
        found = (original[self.scores].max(1) > _CONFIDENT).reshape(len(value), 1, -1)
        return np.array([[((np.abs(after - before) < 0.5) & found).sum()], [4 * found.sum()]])
