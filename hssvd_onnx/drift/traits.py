"""What the graph and the data show about one output. Its name plays no part."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from scipy.special import logsumexp, softmax

from hssvd_onnx.analysis.outputs import channel_axis_of, normalises, sources
from hssvd_onnx.arrays import Array, Feed, Shape
from hssvd_onnx.data.images import channel_axis
from hssvd_onnx.drift.classes import spread_out
from hssvd_onnx.drift.events import are_probabilities
from hssvd_onnx.drift.metrics import FEW_COLUMNS, MOST_COLUMNS, as_rows
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.operators import DECIDING, LINEAR, SQUASHING

_ROWS, _VALUES = 4096, 2**22


class OutputTraits:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape], examples: Sequence[Feed], name: str) -> None:
        self.name = name
        self.values = [example[name] for example in examples if example[name].size] or [np.zeros(1, np.float32)]
        self.sources = sources(graph, name)
        first, ops = self.values[0], {node.op for node in self.sources}
        self.is_discrete = first.dtype.kind != "f" or bool(ops and ops <= DECIDING)
        self.is_linear = bool(ops) and ops <= LINEAR
        self.is_squashed = bool(ops & SQUASHING)
        self.is_normalised = bool(ops) and all(normalises(graph, node) for node in self.sources)
        self.is_bounded = not self.is_discrete and all(map(are_probabilities, self.values))
        followed = channel_axis_of(graph, shapes, name) if len(shapes.get(name, ())) == first.ndim > 2 else None
        self.axis = None if self.is_discrete else self._axis(followed)
        """Of the columns. There is none if it varies in size, or if each position has one value."""
        self.sums_to_one = (
            self.is_bounded and self.axis is not None and first.shape[self.axis] > 1 and self._sums_to_one(self.axis)
        )
        self.width = 1 if self.axis is None else first.shape[self.axis]
        self.positions = first.size // self.width // (len(first) if first.ndim > 1 and self.axis != 0 else 1)
        self.is_map = sum(size > 3 for a, size in enumerate(first.shape) if a not in (0, self.axis)) > 1

    def release(self) -> None:
        """Forget the examples."""
        self.values = []
        vars(self).pop("rows", None)

    def _axis(self, followed: int | None) -> int | None:
        first = self.values[0]
        if not first.ndim or len({value.ndim for value in self.values}) > 1:
            return None
        axes = [a % first.ndim for a in (followed, -1, 1, 0) if a is not None and a < first.ndim]
        if self.is_bounded and (summed := [a for a in axes if first.shape[a] > 1 and self._sums_to_one(a)]):
            axes = summed
        elif followed is None and first.ndim > 3:
            axes = [3 if first.shape[1] == first.shape[2] != first.shape[3] or channel_axis(first.shape) == 3 else 1]
        return axes[0] if len({value.shape[axes[0]] for value in self.values}) == 1 else None

    def _sums_to_one(self, axis: int) -> bool:
        return all(np.allclose(value.sum(axis), 1, atol=1e-2) for value in self.values[:8])

    @cached_property
    def rows(self) -> Array:
        """Some from every example: `[rows, columns]`."""
        each = max(min(_ROWS, _VALUES // self.width) // len(self.values), 1)
        return np.concatenate([spread_out(as_rows(value, self.axis), each) for value in self.values]).astype(np.float64)

    @cached_property
    def is_log_softmax(self) -> bool:
        return self.width > 1 and bool(np.allclose(logsumexp(self.rows, 1), 0, atol=1e-2))

    @cached_property
    def is_piled(self) -> bool:
        """Whether most values of every column are near 0 or 1, as decisions are and measurements aren't."""
        return bool((np.abs(self.rows - 0.5) > 0.4).mean(0).min() > 0.6)

    @cached_property
    def is_mask(self) -> bool:
        """Whether the values between the ends are few even beside the rarer end: an edge, and not a shade."""
        low = sum(int(np.count_nonzero(value < 0.1)) for value in self.values)
        high = sum(int(np.count_nonzero(value > 0.9)) for value in self.values)
        return sum(value.size for value in self.values) - low - high < min(low, high) / 2

    @cached_property
    def rare_logits(self) -> Array:
        """The columns that would be the logits of rare events: mostly far on one side of zero, but not absurdly."""
        medians = np.median(self.rows, 0)
        depth = np.abs(medians) if self.width == 1 else -medians
        return np.asarray((depth > 2.5) & (depth < np.maximum(20, 4 * self.rows.std(0))) & self.is_linear)

    @cached_property
    def _shared(self) -> float:
        """How far the columns move together: 1 if they are independent, and 0 if their sum is constant."""
        return float(self.width * self.rows.mean(1).var() / max(self.rows.var(0).mean(), 1e-30))

    @cached_property
    def _confidence(self) -> float:
        return float(softmax(self.rows, 1).max(1).mean())

    @cached_property
    def _winners(self) -> int:
        return len(np.unique(np.concatenate([np.unique(as_rows(x, self.axis).argmax(1)) for x in self.values[:64]])))

    @cached_property
    def may_be_classes(self) -> bool:
        """Whether a softmax over the columns would make sense."""
        if not self.is_linear or self.width < 2:
            return False
        is_picture = self.is_map and self._shared > 0.75 * self.width
        is_tame = self.rows.std(0).max() < 12 and self._winners > 1 and not is_picture
        return self.leans_to_classes or (is_tame and (self.positions == 1 or self._confidence > 0.5))

    @cached_property
    def leans_to_classes(self) -> bool:
        """Whether the columns behave as those that were trained through a softmax do."""
        if not self.is_linear or self.width < 2:
            return False
        if self.width > MOST_COLUMNS:  # only a vocabulary is this wide and has a clear favourite
            return self._confidence > 20 / self.width
        if self.width > FEW_COLUMNS:
            top, middle, bottom = (f(self.rows, 1) for f in (np.max, np.median, np.min))
            centred = self.rows - self.rows.mean(0) - (self.rows - self.rows.mean(0)).mean(1, keepdims=True)
            is_smooth = np.vdot(centred[:, 1:], centred[:, :-1]) > 0.7 * np.vdot(centred, centred)
            stands_out = np.median(top - middle) > 1.3 * np.median(middle - bottom)
            is_peaked = self._confidence > (0.25 if self.positions == 1 else 0.5)
            return bool(
                is_peaked and stands_out and not is_smooth and self._winners > min(FEW_COLUMNS / 2, len(self.rows) / 4)
            )
        # A softmax ignores the columns' sum, so training leaves it alone. And it lifts one column above the others.
        spreads = self.rows.std(0)
        shuffled = np.random.default_rng(0).permuted(self.rows, axis=0)
        gaps = [np.diff(np.sort(rows, 1)[:, -2:]).mean() for rows in (self.rows, shuffled)]
        return bool(spreads.max() < 5 * spreads.min() and (self._shared < 0.35 or gaps[0] > 1.3 * gaps[1]))

    @cached_property
    def may_be_features(self) -> bool:
        """Whether it is wide, and holds neither a few peaks, as a heatmap does, nor the logits of rare events."""
        if self.width < 2 * FEW_COLUMNS or self.rare_logits.mean() > 0.1:
            return False
        squares = np.square(self.rows - self.rows.mean(0))
        kurtosis = np.median(np.square(squares / (squares.mean(0) + 1e-30)).mean(0))
        return bool(kurtosis < 10 or (self.rows == 0).mean() > 0.1)

    @cached_property
    def directions(self) -> float:
        """In how many it varies, by the participation ratio of its covariance."""
        rows = spread_out(self.rows, 256)[:, :MOST_COLUMNS]
        gram = (rows - rows.mean(0)) @ (rows - rows.mean(0)).T
        return float(np.trace(gram) ** 2 / max(np.square(gram).sum(), 1e-300))

    def uneven_axes(self) -> list[int]:
        """Other short axes along which the variance differs widely, so that they may be the columns."""
        if len({value.shape for value in self.values}) > 1 or len(self.values) < 8:
            return []
        variance = np.var(self.values[:64], 0)
        short = [a for a, size in enumerate(variance.shape) if a not in (0, self.axis) and 1 < size <= 4 * FEW_COLUMNS]
        means = {axis: as_rows(variance, axis).mean(0) for axis in short if not self.is_map}
        return [axis for axis, mean in means.items() if mean.max() > 10 * mean.min()]
