"""What quantization needs to know of each tensor: its values, and how much an error in them matters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.calibration.backward import backward_over
from hssvd_onnx.calibration.statistics import LayerStatistics, Statistics, importance
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.quantization import Histogram
from hssvd_onnx.system.progress import Progress, track
from hssvd_onnx.system.threads import parallel

_VALUES = 2**16
"""Of a larger tensor, about this many values of each sample go into its histogram."""
_BLIND = 20
"""Without gradients, noise as strong as a tensor's own variance is taken to cost this many drift limits."""


@dataclass(frozen=True)
class TensorStatistics:
    """Sums over the samples, each divided by their number."""

    histogram: Histogram
    """Weighted by half the squared gradient, so that its error is a drift."""
    variance: Array
    """Of each channel."""
    power: Array
    """For each channel, half the squared gradient, summed over a sample's positions."""
    squared_range: float
    """Of one sample, from its least value to its greatest."""

    def __add__(self, other: "TensorStatistics") -> "TensorStatistics":
        return TensorStatistics(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def collect_tensors(
    graph: Graph,
    axes: Mapping[str, int | None],
    layers: Sequence[Site],
    samples: Sequence[Feed],
    evaluator: DriftEvaluator,
    seed: int,
    progress: Progress,
) -> tuple[dict[str, TensorStatistics], Statistics]:
    """`axes` names the tensors, each with the axis of its channels if those matter.

    The second result has the importance of each layer's positions, which is all that a refit needs.
    """
    backward = backward_over(graph, list(axes), [], samples, evaluator)

    def observe(index: int) -> tuple[dict[str, TensorStatistics], list[Array]]:
        rng = np.random.default_rng([seed, index])
        run, padding = backward(samples[index], rng), evaluator.data.padding
        values, gradients = run.values, run.gradients | {name: np.zeros_like(run.values[name]) for name in run.idle}
        shares = [importance(x, values, gradients.get(x.output), padding, run.weight(x.output)) for x in layers]
        seen = {x: _observe(values[x], gradients.get(x), axis, 1 / len(samples), rng) for x, axis in axes.items()}
        return seen, shares

    totals: dict[str, TensorStatistics] = {}
    by_layer = {layer.name: LayerStatistics([], []) for layer in layers}
    with threadpool_limits(1):
        results = parallel(observe, range(len(samples)))
        for _, (seen, shares) in zip(track(range(len(samples)), "measuring ranges", progress), results, strict=True):
            totals = {name: totals[name] + x for name, x in seen.items()} if totals else seen
            for statistics, share in zip(by_layer.values(), shares, strict=True):
                statistics.importance.append(share)
    return totals, Statistics(by_layer, backward.failure)


def _observe(
    value: Array, gradient: Array | None, axis: int | None, share: float, rng: np.random.Generator
) -> TensorStatistics:
    def by_channel(x: Array) -> Array:
        """`[before, channels, after]`."""
        if axis is None:
            return x.reshape(1, 1, -1)
        return x.reshape(int(np.prod(x.shape[:axis])), x.shape[axis], -1)

    x = by_channel(value)
    low, high, count = float(x.min(initial=0)), float(x.max(initial=0)), max(x.size // x.shape[1], 1)
    mean = x.sum((0, 2)) / count
    variance = np.maximum(np.einsum("bca,bca->c", x, x) / count - (count > 1) * np.square(mean), 0)
    if gradient is None:
        slopes = np.full_like(x, np.sqrt(2 * _BLIND / max(count * variance.sum(), 1e-20)))
    else:
        slopes = by_channel(gradient)
    power = np.einsum("bca,bca->c", slopes, slopes) / 2
    stride = x.size // _VALUES | 1
    some = slice(int(rng.integers(stride)), None, stride)
    # One random cotangent is a noisy guide, so a tenth of the weight is spread evenly.
    weights = 0.9 * np.square(slopes.ravel()[some]) / 2 + 0.1 * power.sum() / max(x.size, 1)
    histogram = Histogram(Histogram.of(x.ravel()[some], weights).weights * (stride * share), low, high)
    return TensorStatistics(histogram, variance * share, power * share, (high - low) * (high - low) * share)
