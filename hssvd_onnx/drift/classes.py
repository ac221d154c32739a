"""Drift of class scores that compete in a softmax."""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax, softmax

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.drift.bounds import ratio_bound
from hssvd_onnx.drift.metrics import FEW_COLUMNS, NET_PRIOR, TINY, DriftMetric, as_rows, from_rows, means, net_changes

_DECIDED = np.log([16, 1000]), [0.9, 0.55]
"""For so many classes, how far the usual winner must be from an even share towards certainty for KL to reflect it."""
_SELDOM_UNSURE = 0.06
_LARGEST_SHARPENED, _MOST_TRACKED = 4096, 256


class Classes(DriftMetric):
    """KL divergence. `squashed` says that the output holds probabilities and not logits."""

    agreement_name, counts_answers = "top-1 agreement", True
    _NET_PRIOR = 10 * NET_PRIOR
    """Tokens are few beside pixels, and a class's count of them would be decided by two or three that change."""

    def __init__(self, name: str, examples: Sequence[Array], axis: int, squashed: bool) -> None:
        super().__init__(name)
        self.kind, self.axis, self.squashed = "probabilities" if squashed else "logits", axis, squashed
        logits = np.concatenate([spread_out(self.logits(example), 64) for example in examples[:64]])
        rows, width = len(logits) / len(examples[:64]), logits.shape[1]

        def unsure(temperature: float) -> float:
            return float(1 - softmax(logits / temperature, 1).max(1).mean())

        is_dense = examples[0].ndim > 2 and rows > 1
        self._tracked = width * (is_dense and width <= _MOST_TRACKED)
        self.prior = np.append(0, np.full(2 * self._tracked, self._NET_PRIOR))
        # A timid model's answers can all change while its probabilities hardly do. It is judged as if it were bolder.
        self._sharpened, decided = 1.0, np.interp(np.log(width), *_DECIDED)
        while width <= _LARGEST_SHARPENED and unsure(self._sharpened) > (1 - decided) * (1 - 1 / width):
            if (sharper := self._sharpened / 1.25) < 1e-3:
                break
            self._sharpened = sharper
        # An overconfident model's KL comes from a few samples. Softened, all of them steer.
        self.temperature = self._sharpened * next(
            (t for t in (1, 1.5, 2, 3) if rows * unsure(t * self._sharpened) > 0.2), 4
        )
        doubts = np.array([self._doubt(example) for example in examples])
        self._usual_doubt = float(ratio_bound(means(doubts).T[..., None])[1][0]) + 0.5 / len(doubts)
        # Among few classes, none of the divergence goes to runners-up that decide nothing. But the answers that change
        # go with the root of the divergence times the doubt, so a model that is seldom unsure can bear more.
        self.limit = 0.02 if is_dense else 0.03
        if width <= FEW_COLUMNS and not is_dense and self._usual_doubt > _SELDOM_UNSURE:
            self.limit = 0.015

    def _doubt(self, value: Array) -> float:
        """The chance that two draws from its probabilities differ. The divergence is in proportion to that."""
        p = softmax(self.logits(value).astype(np.float64) / self._sharpened, 1)
        return float(1 - np.square(p).sum(1).mean()) + TINY if p.size else TINY

    def exposure(self, original: Feed) -> float:
        return self._doubt(original[self.name]) / self._usual_doubt

    def logits(self, value: Array) -> Array:
        rows = as_rows(value, self.axis)
        return np.log(np.maximum(rows, 1e-30)) if self.squashed else rows

    def _divergence(self, original: Feed, value: Array, temperature: float) -> float:
        p, q = (log_softmax(self.logits(x).astype(np.float64) / temperature, 1) for x in (original[self.name], value))
        return max(float((np.exp(p) * (p - q)).sum(1).mean()), 0)

    def terms(self, original: Feed, value: Array) -> Array:
        terms = means([self._divergence(original, value, self._sharpened)])
        if not self._tracked:
            return terms
        before, after = (
            np.bincount(x.argmax(self.axis).ravel(), None, self._tracked) for x in (original[self.name], value)
        )
        return np.hstack([terms, net_changes(before, after, self.limit)])

    def loss(self, original: Feed, value: Array) -> float:
        return self._divergence(original, value, self.temperature)

    def cotangent(self, original: Feed, noise: Array) -> Array:
        p = softmax(self.logits(original[self.name]) / self.temperature, 1)
        white = np.sqrt(p) * noise.reshape(p.shape)
        rows = (white - p * white.sum(1, keepdims=True)) / (self.temperature * np.sqrt(len(p)))
        return self._pulled_back(rows, original[self.name])

    def gradient(self, original: Feed, value: Array) -> Array:
        return self.towards(softmax(self.logits(original[self.name]) / self.temperature, 1), value, self.temperature)

    def towards(self, wanted: Array, value: Array, temperature: float) -> Array:
        """The gradient of the mean cross-entropy with the rows of probabilities `wanted`."""
        rows = (softmax(self.logits(value) / temperature, 1) - wanted) / (temperature * len(wanted))
        return self._pulled_back(rows, value)

    def _pulled_back(self, rows: Array, value: Array) -> Array:
        """A gradient at the rows of logits as one at the output."""
        result = from_rows(rows, value.shape, self.axis)
        return result / np.maximum(value, 1e-30) if self.squashed else result

    def agreement(self, original: Feed, value: Array) -> Array:
        same = original[self.name].argmax(self.axis) == value.argmax(self.axis)
        return np.array([[same.sum()], [same.size]])


class Segmentation(Classes):
    """Classes at every pixel. Its agreement is the overlap of the two models' regions, for the class that has least."""

    agreement_name = "agreement in the worst class"
    _LEAST_PIXELS, _NET_PRIOR = 20, NET_PRIOR

    def __init__(self, name: str, examples: Sequence[Array], axis: int, squashed: bool) -> None:
        super().__init__(name, examples, axis, squashed)
        self.kind = "segmentation"

    def agreement(self, original: Feed, value: Array) -> Array:
        before, after = (x.argmax(self.axis).ravel() for x in (original[self.name], value))
        old, new, same = (
            np.bincount(x, minlength=value.shape[self.axis]) for x in (before, after, after[before == after])
        )
        return np.stack([same, old + new - same])

    def figure(self, totals: Array) -> float | None:
        return super().figure(totals[:, totals[1] >= min(self._LEAST_PIXELS, totals[1].max())])


def spread_out(rows: Array, count: int) -> Array:
    """At most `count` rows, from all parts of an output."""
    return rows if len(rows) <= count else rows[np.random.default_rng(len(rows)).choice(len(rows), count, False)]
