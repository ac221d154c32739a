"""What each layer reads, and how much an error in what it writes matters."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Feed, Shape
from hssvd_onnx.calibration.backward import backward_over
from hssvd_onnx.data.padding import Padding
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.moments import Moments, Weighting, by_group
from hssvd_onnx.system.progress import Progress, track
from hssvd_onnx.system.threads import parallel

_ROWS = 4096, 16384
_TEMPER, _FLOOR = 0.75, 0.2
"""A position's importance is its squared gradient to this power, with this share spread evenly."""
_FLUSH_ROWS = 768


@dataclass(frozen=True)
class LayerStatistics:
    groups: list[Weighting]
    importance: list[Array]
    """For each of the first samples, the share of its output positions in the gradient, times its emphasis."""

    @cached_property
    def usual(self) -> Array | None:
        """Their mean, where every sample has the same positions."""
        return np.mean(self.importance, 0) if len({len(weights) for weights in self.importance}) == 1 else None

    @cached_property
    def rows(self) -> float:
        """How many equally important positions the samples are worth. Where one token decides, it is their number."""
        return float(sum(x.sum() ** 2 / max(x @ x, 1e-30) for x in self.importance))

    def weights(self, index: int, feed: Feed, layer: Site, shape: Shape, padding: Padding | None) -> Array:
        """How much each output position of a sample matters. It sums to one for a sample of the usual weight."""
        if index < len(self.importance):
            return self.importance[index]
        weights = _uniform(feed, layer, shape, padding)
        if self.usual is not None and len(self.usual) == len(weights):
            weights = weights * (self.usual + 1e-12)
        return np.asarray(weights / weights.sum())


@dataclass(frozen=True)
class Statistics:
    layers: dict[str, LayerStatistics]
    no_gradients: str = ""
    """Why the graph could not be differentiated."""


def draw(weights: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """About `count` positions, the weightier the likelier, and weights for them that keep sums unbiased."""
    chance = np.minimum(weights * count, 1) if count < np.count_nonzero(weights) else (weights > 0).astype(np.float32)
    at = np.flatnonzero(np.diff(np.floor(np.concatenate([[0], chance.cumsum(dtype=np.float64)]) + rng.random())))
    return at, (weights[at] / chance[at]).astype(np.float32)


def _uniform(feed: Feed, layer: Site, shape: Shape, padding: Padding | None) -> Array:
    real = padding.rows(feed, shape) if padding and padding.proved and len(shape) == 3 and not layer.is_conv else None
    weights = np.ones(layer.positions(shape), np.float32) if real is None else real.ravel().astype(np.float32)
    return np.asarray(weights / max(weights.sum(), 1))


def importance(layer: Site, values: Feed, gradient: Array | None, padding: Padding | None, emphasis: float) -> Array:
    """The share of each of a sample's output positions in the gradient, times the sample's emphasis."""
    shares = _uniform(values, layer, values[layer.output].shape, padding)
    if gradient is not None and (power := layer.power(gradient) ** _TEMPER).sum() > 0:
        # One random cotangent is a noisy guide, so every position that matters at all keeps some weight.
        floor = (power > 0) * shares
        shares = (1 - _FLOOR) * power / power.sum() + _FLOOR * floor / max(floor.sum(), 1e-30)
    return shares * np.float32(emphasis)


def weighted_groups(layer: Site) -> int:
    """A depthwise layer is only ever refitted, which takes no covariance."""
    return 0 if layer.is_depthwise else layer.groups


class _Rows(NamedTuple):
    patches: Array
    weights: Array
    outputs: Array
    gradients: Array


class _Accumulator:
    def __init__(self, layer: Site, samples: int, padding: Padding | None) -> None:
        self.layer, self._padding = layer, padding
        self.quota = -(-int(np.clip(8 * max(layer.strip, layer.outputs), *_ROWS)) // samples)
        self.moments = [Moments(layer.geometry.kernel) for _ in range(weighted_groups(layer))]
        width = layer.outputs // layer.groups
        self.metrics = np.zeros((len(self.moments), width, 1 if layer.is_wide else width), np.float32)
        self.importance: list[Array] = []
        self._pending: list[_Rows] = []

    def observe(
        self, values: Feed, gradient: Array | None, emphasis: float, rng: np.random.Generator
    ) -> tuple[Array, _Rows | None]:
        """One sample's importance of positions, and the rows at some of them."""
        layer, y = self.layer, values[self.layer.output]
        shares = importance(layer, values, gradient, self._padding, emphasis)
        if not self.moments:
            return shares, None
        at, weights = draw(shares, self.quota, rng)
        outputs = gradients = np.empty((0, layer.outputs), np.float32)
        if layer.geometry.taps > 1:
            outputs = layer.rows(y, at)
        if gradient is not None:
            gradients = layer.rows(gradient, at) * np.sqrt(weights / shares[at])[:, None]
        return shares, _Rows(layer.patches(values[layer.input], at), weights, outputs, gradients)

    def add(self, importance: Array, rows: _Rows | None) -> None:
        self.importance.append(importance)
        self._pending += [rows] if rows else []
        if self.layer.is_wide or sum(len(rows.weights) for rows in self._pending) >= _FLUSH_ROWS:
            self.flush()

    def flush(self) -> None:
        if not any(len(rows.weights) for rows in self._pending):
            return
        rows, layer = _Rows(*map(np.concatenate, zip(*self._pending, strict=True))), self.layer
        self._pending = []
        patches = by_group(rows.patches, layer.geometry.taps, layer.groups)
        outputs, gradients = (np.split(part, layer.groups, 1) for part in (rows.outputs, rows.gradients))
        for group, moments in enumerate(self.moments):
            moments.add(patches[group], rows.weights, outputs[group])
            part = gradients[group]
            self.metrics[group] += np.square(part).sum(0)[:, None] if layer.is_wide else part.T @ part

    def finish(self) -> LayerStatistics:
        self.flush()
        count = len(self.importance)
        groups = [m.weighting(metric / count) for m, metric in zip(self.moments, self.metrics, strict=True)]
        del self.moments, self.metrics
        return LayerStatistics(groups, self.importance)


def collect(
    graph: Graph,
    layers: Sequence[Site],
    samples: Sequence[Feed],
    evaluator: DriftEvaluator,
    gradients: bool,
    seed: int,
    provider: str,
    progress: Progress,
) -> Statistics:
    """Stream the samples through the model once. Without `gradients`, every error counts alike."""
    accumulators, failure = _accumulate(graph, layers, samples, evaluator, gradients, seed, provider, progress)
    with threadpool_limits(1):  # by now the sessions are gone, which held the weights three times over
        finished = parallel(_Accumulator.finish, accumulators)
        return Statistics({layer.name: result for layer, result in zip(layers, finished, strict=True)}, failure)


def _accumulate(
    graph: Graph,
    layers: Sequence[Site],
    samples: Sequence[Feed],
    evaluator: DriftEvaluator,
    steered: bool,
    seed: int,
    provider: str,
    progress: Progress,
) -> tuple[list[_Accumulator], str]:
    tensors, inputs = [layer.output for layer in layers], [layer.input for layer in layers]
    backward = backward_over(graph, tensors, inputs, samples, evaluator, provider, steered)
    accumulators = [_Accumulator(layer, len(samples), evaluator.data.padding) for layer in layers]

    def observe(index: int) -> list[tuple[Array, _Rows | None]]:
        rng = np.random.default_rng([seed, index])
        seen = backward(samples[index], rng)
        pairs = zip(accumulators, tensors, strict=True)
        return [x.observe(seen.values, seen.gradients.get(name), seen.weight(name), rng) for x, name in pairs]

    with threadpool_limits(1):
        results = parallel(observe, range(len(samples)))
        for _, observations in zip(track(range(len(samples)), "calibrating", progress), results, strict=True):
            for accumulator, observation in zip(accumulators, observations, strict=True):
                accumulator.add(*observation)
    return accumulators, backward.failure
