"""How far one output has moved, for each kind of output, in a way that tracks task accuracy without labels."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax, rel_entr, softmax

from hssvd_onnx.arrays import Array, Feed

TINY = 1e-6
FEW_COLUMNS = 16
NEGLIGIBLE = 0.01
"""Scores below this decide nothing. There are so many that an NPU's rounding of them would swamp the drift."""


class Measure(ABC):
    """Methods take the original's outputs for one sample, since one output may weigh another."""

    kind: str
    limit: float
    """The default limit on drift, chosen to cost under one point."""
    agreement_name: str
    summed = False
    """Whether the loss of a batch is the sum of its samples', and not their mean."""

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    def terms(self, original: Feed, value: Array) -> Array:
        """One sample's errors. The drift is the largest of their means over samples."""

    @abstractmethod
    def cotangent(self, original: Feed, noise: Array) -> Array:
        """White noise turned into a vector whose covariance is the Hessian of `loss`."""

    @abstractmethod
    def gradient(self, original: Feed, value: Array) -> Array:
        """Of `loss`."""

    @abstractmethod
    def agreement(self, original: Feed, value: Array) -> tuple[float, float]:
        """The numerator and denominator of a figure that people know."""

    def loss(self, original: Feed, value: Array) -> float:
        """What rewrites are steered by: smooth, and steadier from sample to sample than the drift."""
        return float(self.terms(original, value).mean())


class Features(Measure):
    """Squared error over variance, the channels pooled."""

    kind, limit, agreement_name = "features", 0.02, "cosine"

    def __init__(self, name: str, examples: Sequence[Array], axis: int) -> None:
        super().__init__(name)
        fixed = examples[0].ndim > 1 and len({example.shape[axis] for example in examples}) == 1
        self.axis = axis if fixed else None
        rows = np.concatenate([self.rows(example) for example in examples])
        # An output that never varies is held to a share of its size.
        power = np.square(rows, dtype=np.float64).mean(0)
        self.variance = self.pool(np.maximum(rows.var(0, dtype=np.float64), TINY * power + 1e-20)).astype(np.float32)

    def pool(self, variance: Array) -> Array:
        return np.full_like(variance, variance.mean())

    def rows(self, value: Array) -> Array:
        if self.axis is None:
            return value.reshape(-1, 1)
        return np.moveaxis(value, self.axis, -1).reshape(-1, value.shape[self.axis])

    def errors(self, original: Feed, value: Array) -> Array:
        return np.asarray(np.square(self.rows(value - original[self.name])).mean(0) / self.variance)

    def terms(self, original: Feed, value: Array) -> Array:
        return np.asarray(self.errors(original, value).mean(keepdims=True))

    def cotangent(self, original: Feed, noise: Array) -> Array:
        scale = np.sqrt(2 / noise.size / self.variance)
        return np.asarray(
            noise * scale[0] if self.axis is None else (noise.swapaxes(self.axis, -1) * scale).swapaxes(self.axis, -1)
        )

    def gradient(self, original: Feed, value: Array) -> Array:
        return self.cotangent(original, self.cotangent(original, value - original[self.name]))

    def agreement(self, original: Feed, value: Array) -> tuple[float, float]:
        a, b = (x.ravel().astype(np.float64) for x in (original[self.name], value))
        norms = float(np.linalg.norm(a) * np.linalg.norm(b))
        return float(a @ b) / norms if norms else float(np.array_equal(a, b)), 1


class Values(Features):
    """A regression: each column's squared error over its own variance, so that a small one counts as much."""

    kind, limit = "values", 0.001

    def pool(self, variance: Array) -> Array:
        return variance

    def terms(self, original: Feed, value: Array) -> Array:
        errors = self.errors(original, value)
        return errors if len(errors) <= FEW_COLUMNS else np.array([errors.mean(), errors.max() / FEW_COLUMNS])

    def loss(self, original: Feed, value: Array) -> float:
        return float(self.errors(original, value).mean())


class Classes(Measure):
    """KL divergence of class scores. Where they are only guessed to be logits, their error as values counts too."""

    limit, agreement_name = 0.03, "top-1 agreement"

    def __init__(self, name: str, examples: Sequence[Array], axis: int, kind: str, guessed: bool) -> None:
        super().__init__(name)
        self.kind, self.axis = kind, axis
        self.guard = Values(name, examples, axis) if guessed else None
        logits = np.concatenate([self.logits(example)[:64] for example in examples])
        rows = len(logits) / len(examples)

        def unsure(temperature: float) -> float:
            return float(1 - softmax(logits / temperature, 1).max(1).mean())

        # An overconfident model's KL comes from a few samples. Softened, all of them steer.
        self.temperature = next((t for t in (1, 1.5, 2, 3) if rows * unsure(t) > 0.2), 4)
        # Many columns whose softmax is peaked, at a different one from row to row, are hardly anything else.
        peaked = unsure(1) < 0.75 and len(np.unique(logits.argmax(1))) > FEW_COLUMNS
        likely = logits.shape[1] > FEW_COLUMNS and (peaked or "logit" in name.lower())
        self.doubt = 0.1 if likely else 3.0
        """The weight of the error as values in the drift."""
        self.steering = 0.1 / rows if likely else 0.1
        """Its weight in the loss, where it also keeps the classes of a few rows from deciding everything."""

    def logits(self, value: Array) -> Array:
        rows = np.moveaxis(value, self.axis, -1).reshape(-1, value.shape[self.axis])
        return np.log(np.maximum(rows, 1e-30)) if self.kind == "probabilities" else rows

    def _divergence(self, original: Feed, value: Array, temperature: float) -> float:
        p, q = (log_softmax(self.logits(x).astype(np.float64) / temperature, 1) for x in (original[self.name], value))
        return max(float((np.exp(p) * (p - q)).sum(1).mean()), 0)

    def terms(self, original: Feed, value: Array) -> Array:
        guard = self.doubt * self.guard.terms(original, value) if self.guard else np.empty(0)
        return np.array([self._divergence(original, value, 1), *guard])

    def loss(self, original: Feed, value: Array) -> float:
        guard = self.steering * self.guard.loss(original, value) if self.guard else 0
        return self._divergence(original, value, self.temperature) + guard

    def cotangent(self, original: Feed, noise: Array) -> Array:
        p = softmax(self.logits(original[self.name]) / self.temperature, 1)
        white = np.sqrt(p) * noise.reshape(p.shape)
        rows = (white - p * white.sum(1, keepdims=True)) / (self.temperature * np.sqrt(len(p)))
        result = self._pulled_back(rows, original[self.name])
        if self.guard:
            independent = np.random.default_rng(int(abs(noise.flat[0]) * 1e6)).standard_normal(noise.shape)
            result = result + np.sqrt(self.steering) * self.guard.cotangent(original, independent)
        return np.asarray(result)

    def gradient(self, original: Feed, value: Array) -> Array:
        wanted = softmax(self.logits(original[self.name]) / self.temperature, 1)
        guard = self.steering * self.guard.gradient(original, value) if self.guard else 0
        return np.asarray(self.towards(wanted, value, self.temperature) + guard)

    def towards(self, wanted: Array, value: Array, temperature: float) -> Array:
        """The gradient of the mean cross-entropy with the rows of probabilities `wanted`."""
        rows = (softmax(self.logits(value) / temperature, 1) - wanted) / (temperature * len(wanted))
        return self._pulled_back(rows, value)

    def _pulled_back(self, rows: Array, value: Array) -> Array:
        """A gradient at the rows of logits as one at the output."""
        result = np.moveaxis(rows.reshape(np.moveaxis(value, self.axis, -1).shape), -1, self.axis)
        return result / np.maximum(value, 1e-30) if self.kind == "probabilities" else result

    def agreement(self, original: Feed, value: Array) -> tuple[float, float]:
        same = original[self.name].argmax(self.axis) == value.argmax(self.axis)
        return float(same.sum()), same.size


def are_probabilities(value: Array) -> bool:
    return bool(value.min(initial=0) >= -1e-5 and value.max(initial=0) <= 1 + 1e-5)


def bernoulli_divergence(p: Array, q: Array, floor: float) -> Array:
    p, q = (np.clip(x.astype(np.float64), floor, 1 - floor) for x in (p, q))
    return np.asarray(rel_entr(p, q) + rel_entr(1 - p, 1 - q))


def bernoulli_curvature(p: Array) -> Array:
    return np.asarray(1 / np.maximum(p * (1 - p), TINY))


def bernoulli_slope(p: Array, q: Array) -> Array:
    return np.asarray((q - p) * bernoulli_curvature(q))


class Scores(Measure):
    """Bernoulli KL of independent probabilities, for each expected positive, so that background doesn't dilute it."""

    kind, limit, agreement_name, summed = "scores", 0.02, "decisions kept", True

    def __init__(self, name: str, examples: Sequence[Array]) -> None:
        super().__init__(name)
        self.positives = max(
            float(np.mean([np.minimum(p, 1 - p).sum() + min((p > 0.5).sum(), (p < 0.5).sum()) for p in examples])), 1
        )

    def terms(self, original: Feed, value: Array) -> Array:
        return np.array([bernoulli_divergence(original[self.name], value, NEGLIGIBLE).sum() / self.positives])

    def loss(self, original: Feed, value: Array) -> float:
        return float(bernoulli_divergence(original[self.name], value, TINY).sum() / self.positives)

    def cotangent(self, original: Feed, noise: Array) -> Array:
        return np.asarray(noise * np.sqrt(bernoulli_curvature(original[self.name]) / self.positives))

    def gradient(self, original: Feed, value: Array) -> Array:
        return bernoulli_slope(original[self.name], value) / self.positives

    def agreement(self, original: Feed, value: Array) -> tuple[float, float]:
        before, after = original[self.name] > 0.5, value > 0.5
        return float((before & after).sum()), float((before | after).sum())


class Labels(Measure):
    """The share of integer or boolean values that changed."""

    kind, limit, agreement_name = "labels", 0.01, "agreement"

    def terms(self, original: Feed, value: Array) -> Array:
        return np.array([np.mean(original[self.name] != value)])

    def cotangent(self, original: Feed, noise: Array) -> Array:
        return np.zeros_like(noise)

    def gradient(self, original: Feed, value: Array) -> Array:
        return np.zeros_like(value)

    def agreement(self, original: Feed, value: Array) -> tuple[float, float]:
        return float(np.sum(original[self.name] == value)), value.size
