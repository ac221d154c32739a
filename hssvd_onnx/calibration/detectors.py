"""Drift of detectors, whose outputs mix coordinates with probabilities and are almost all background."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.calibration.measures import (
    NEGLIGIBLE,
    TINY,
    Measure,
    are_probabilities,
    bernoulli_curvature,
    bernoulli_divergence,
    bernoulli_slope,
)
from hssvd_onnx.graph.heads import BINS

_CONFIDENT = 0.25
_BOX = 5.0  # a box moved by a tenth of its size, along one axis, costs as much as a score moved from 0.5 to 0.65


def box_layout(value: Array) -> int | None:
    """The axis of an output along which a box is followed by its scores, if there is one.

    1 or 2 for a decoded `[batch, …, …]`, and 1 for a YOLOv5 raw head, which has three anchors along it.
    """
    axes = sorted((1, 2), key=lambda axis: value.shape[axis]) if value.ndim == 3 else []
    for axis in [1] if value.ndim == 4 and value.shape[1] % 3 == 0 else axes:
        rows = by_anchor(value, axis)
        if rows.shape[-1] > 4 and are_probabilities(rows[..., 4:]):
            return axis
    return None


def by_anchor(value: Array, axis: int) -> Array:
    """A view with each anchor's box and scores along the last axis."""
    if value.ndim == 4:
        return np.moveaxis(value.reshape(len(value), 3, value.shape[1] // 3, -1), 2, -1)
    return np.moveaxis(value, axis, -1)


class Detections(Measure):
    """Bernoulli KL of the scores plus the error of the boxes relative to their size, for each expected detection."""

    kind, limit, agreement_name, summed = "detections", 0.12, "detections kept", True

    def __init__(self, name: str, examples: Sequence[Array], axis: int) -> None:
        super().__init__(name)
        self.axis = axis
        rows = by_anchor(examples[0], self.axis)
        # With objectness, class scores are conditional on it, and so stay high in the background.
        self.objectness = rows.shape[-1] > 5 and bool(np.median(rows[..., 5:].sum(-1)) > 0.05)
        self.expected = max(
            float(np.mean([self._confidence(by_anchor(example, self.axis)).sum() for example in examples])), 1
        )

    def _confidence(self, rows: Array) -> Array:
        return np.asarray(rows[..., 4] * rows[..., 5:].max(-1) if self.objectness else rows[..., 4:].max(-1))

    def _box_weights(self, rows: Array) -> Array:
        sizes = np.maximum(np.abs(rows[..., [2, 3, 2, 3]]), 0.01 * np.abs(rows[..., 2:4]).mean() + 1e-9)
        return np.asarray(_BOX * self._confidence(rows)[..., None] / np.square(sizes))

    def terms(self, original: Feed, value: Array) -> Array:
        return np.array([self._divergence(original, value, NEGLIGIBLE)])

    def loss(self, original: Feed, value: Array) -> float:
        return self._divergence(original, value, TINY)

    def _divergence(self, original: Feed, value: Array, floor: float) -> float:
        before, after = by_anchor(original[self.name], self.axis), by_anchor(value, self.axis)
        # A box that has left its object is lost, however far it went.
        errors = (self._box_weights(before) * np.square(after[..., :4] - before[..., :4])).sum(-1)
        total = np.minimum(errors, self._confidence(before)).sum()
        if self.objectness:
            total += bernoulli_divergence(before[..., 4], after[..., 4], floor).sum()
            seen = before[..., 4] > 1e-3
            total += before[seen][:, 4] @ bernoulli_divergence(before[seen][:, 5:], after[seen][:, 5:], floor).sum(1)
        else:
            seen = np.maximum(before[..., 4:], after[..., 4:]) > max(floor, 1e-4)
            total += bernoulli_divergence(before[..., 4:][seen], after[..., 4:][seen], floor).sum()
        return float(total / self.expected)

    def cotangent(self, original: Feed, noise: Array) -> Array:
        rows, curvature = by_anchor(original[self.name], self.axis), np.empty_like(noise)
        view = by_anchor(curvature, self.axis)
        view[..., :4], view[..., 4:] = 2 * self._box_weights(rows), bernoulli_curvature(rows[..., 4:])
        if self.objectness:
            view[..., 5:] *= rows[..., 4:5]
        return np.asarray(noise * np.sqrt(curvature / self.expected))

    def gradient(self, original: Feed, value: Array) -> Array:
        gradient = np.empty(value.shape, np.float32)
        before, after, view = (by_anchor(x, self.axis) for x in (original[self.name], value, gradient))
        moved, weights = after[..., :4] - before[..., :4], self._box_weights(before)
        near = (weights * np.square(moved)).sum(-1) < self._confidence(before)
        view[..., :4] = 2 * weights * moved * near[..., None]
        view[..., 4:] = bernoulli_slope(before[..., 4:], after[..., 4:])
        if self.objectness:
            view[..., 5:] *= before[..., 4:5]
        return gradient / self.expected

    def agreement(self, original: Feed, value: Array) -> tuple[float, float]:
        before, after = by_anchor(original[self.name], self.axis), by_anchor(value, self.axis)
        found = self._confidence(before) > _CONFIDENT
        before, after, first = before[found], after[found], 4 + self.objectness
        near = (np.abs(after[:, :4] - before[:, :4]) < 0.25 * np.abs(before[:, [2, 3, 2, 3]])).all(1)
        same = before[:, first:].argmax(1) == after[:, first:].argmax(1)
        return float((near & same & (self._confidence(after) > _CONFIDENT / 2)).sum()), len(before)


class Distances(Measure):
    """A YOLOv8 raw head's boxes: KL over each side's 16 bins, weighted by the class score at that cell."""

    kind, limit, agreement_name, summed = "distances", 0.02, "box sides kept", True

    def __init__(self, name: str, scores: str, examples: Sequence[Array]) -> None:
        super().__init__(name)
        self.scores = scores
        self.expected = max(float(np.mean([example.max(1).sum() for example in examples])), 1)

    def _weights(self, original: Feed) -> Array:
        best = original[self.scores].max(1)
        return np.asarray(best.reshape(len(best), 1, 1, -1) / (4 * self.expected))

    @staticmethod
    def _bins(value: Array) -> Array:
        return np.asarray(log_softmax(value.reshape(len(value), 4, BINS, -1), 2))

    def terms(self, original: Feed, value: Array) -> Array:
        p, q = self._bins(original[self.name]), self._bins(value)
        return np.array([max((self._weights(original) * np.exp(p) * (p - q)).sum(), 0)])

    def cotangent(self, original: Feed, noise: Array) -> Array:
        p = np.exp(self._bins(original[self.name]))
        white = np.sqrt(p * self._weights(original)) * noise.reshape(p.shape)
        return np.asarray((white - p * white.sum(2, keepdims=True)).reshape(noise.shape))

    def gradient(self, original: Feed, value: Array) -> Array:
        moved = np.exp(self._bins(value)) - np.exp(self._bins(original[self.name]))
        return np.asarray(self._weights(original) * moved).reshape(value.shape)

    def agreement(self, original: Feed, value: Array) -> tuple[float, float]:
        steps = np.arange(BINS)[:, None]
        before, after = ((np.exp(self._bins(x)) * steps).sum(2) for x in (original[self.name], value))
        found = (original[self.scores].max(1) > _CONFIDENT).reshape(len(value), 1, -1)
        return float(((np.abs(after - before) < 0.5) & found).sum()), 4 * float(found.sum())
