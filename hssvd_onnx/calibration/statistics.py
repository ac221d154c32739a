"""What each layer reads, and how much an error in what it writes matters."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Feed, Shape, is_float
from hssvd_onnx.calibration.gradients import Gradients
from hssvd_onnx.data.padding import Padding
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.linalg.moments import Moments, Weighting, by_group
from hssvd_onnx.system.logs import Tolerating
from hssvd_onnx.system.progress import Progress, track
from hssvd_onnx.system.threads import parallel

_log = logging.getLogger(__name__)

_ROWS = 4096, 16384
_TEMPER, _FLOOR = 0.75, 0.2
"""A position's importance is its squared gradient to this power, with this share spread evenly."""
_FLUSH_ROWS = 768
_LEAST_GRADIENTS = 16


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


class _Rows(NamedTuple):
    patches: Array
    weights: Array
    outputs: Array
    gradients: Array


class _Accumulator:
    def __init__(self, layer: Site, samples: int, padding: Padding | None) -> None:
        self.layer, self._padding = layer, padding
        self.quota = -(-int(np.clip(8 * max(layer.strip, layer.outputs), *_ROWS)) // samples)
        self.moments = [Moments(layer.geometry.kernel) for _ in range(layer.groups)]
        width = layer.outputs // layer.groups
        self.metrics = np.zeros((layer.groups, width, 1 if layer.is_wide else width), np.float32)
        self.importance: list[Array] = []
        self._pending: list[_Rows] = []

    def observe(
        self, values: Feed, gradient: Array | None, emphasis: float, rng: np.random.Generator
    ) -> tuple[Array, _Rows]:
        """One sample's importance of positions, and the rows at some of them."""
        layer, y = self.layer, values[self.layer.output]
        importance = _uniform(values, layer, y.shape, self._padding)
        if gradient is not None and (power := layer.power(gradient) ** _TEMPER).sum() > 0:
            # One random cotangent is a noisy guide, so every position that matters at all keeps some weight.
            floor = (power > 0) * importance
            importance = (1 - _FLOOR) * power / power.sum() + _FLOOR * floor / max(floor.sum(), 1e-30)
        importance = importance * np.float32(emphasis)
        at, weights = draw(importance, self.quota, rng)
        outputs = gradients = np.empty((0, layer.outputs), np.float32)
        if layer.geometry.taps > 1:
            outputs = layer.rows(y, at)
        if gradient is not None:
            gradients = layer.rows(gradient, at) * np.sqrt(weights / importance[at])[:, None]
        return importance, _Rows(layer.patches(values[layer.input], at), weights, outputs, gradients)

    def add(self, importance: Array, rows: _Rows) -> None:
        self.importance.append(importance)
        self._pending.append(rows)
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
    tensors, judged = [layer.output for layer in layers], evaluator.watched(graph)
    forward = Session(graph, [*judged, *(layer.input for layer in layers), *tensors], provider=provider)
    reverse, only, failure = None, None, ""
    if steered:
        try:
            reverse, only = _differentiate(graph, tensors, judged, samples, forward, provider)
        except ModelError as error:
            failure = str(error)
            _log.info("going on without gradients: %s", failure)
    accumulators = [_Accumulator(layer, len(samples), evaluator.data.padding) for layer in layers]

    def observe(index: int) -> list[tuple[Array, _Rows]]:
        rng, feed = np.random.default_rng([seed, index]), samples[index]
        values, gradients = feed | forward(feed), {}
        outputs = {name: values[name] for name in judged}
        if reverse and only in (None, _shapes(feed)):
            # An inner size that the examples all shared may differ in this sample.
            with Tolerating(_log, f"sample {index} gets no gradients", ModelError):
                gradients = reverse(values, evaluator.cotangents(feed, outputs, rng))
        emphasis = evaluator.emphasis(feed, outputs) if steered else 1
        return [a.observe(values, gradients.get(a.layer.output), emphasis, rng) for a in accumulators]

    with threadpool_limits(1):
        results = parallel(observe, range(len(samples)))
        for _, observations in zip(track(range(len(samples)), "calibrating", progress), results, strict=True):
            for accumulator, observation in zip(accumulators, observations, strict=True):
                accumulator.add(*observation)
    return accumulators, failure


def _shapes(feed: Feed) -> Shape:
    return tuple(size for value in feed.values() for size in value.shape)


def _differentiate(
    graph: Graph,
    tensors: Sequence[str],
    judged: Sequence[str],
    samples: Sequence[Feed],
    forward: Session,
    provider: str,
) -> tuple[Gradients, Shape | None]:
    """The reverse graph, and the one shape of sample that it takes, if it can't be made to take them all."""

    def build(indices: set[int]) -> Gradients:
        examples = [samples[index] | forward(samples[index]) for index in sorted(indices)]
        seeded = [name for name in judged if is_float(examples[0][name])]
        if not seeded:
            raise ModelError("no output is a tensor of floats")
        return Gradients(graph, tensors, seeded, examples, provider)

    shapes = list(map(_shapes, samples))
    try:
        return build(
            {*range(min(len(samples), 4)), *np.argmin(shapes, 0).tolist(), *np.argmax(shapes, 0).tolist()}
        ), None
    except ModelError as error:
        _log.info("one reverse graph can't serve all shapes of sample: %s", error)
        ((commonest, count),) = Counter(shapes).most_common(1)
        if not _LEAST_GRADIENTS <= count < len(shapes):
            raise
        return build(set([index for index, shape in enumerate(shapes) if shape == commonest][:4])), commonest
