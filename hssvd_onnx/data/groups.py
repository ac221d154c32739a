"""Finding the samples that are nearly the same, as the frames of one scene are. Together they count as one."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.data.images import channel_axis

_SKETCH = 512
"""The most values that stand for one input."""
_TABLE_COLUMNS = 128
_NEAR = 0.3
"""Two samples are alike within this share of the distance between neighbours among independent samples."""
_STILL = 0.05
"""Two images are also alike within this share of their own contrast."""
_IN_ORDER, _DRIFTED = 0.35, 0.6
"""As shares of the usual distance: between neighbours in a recording, and from the start of a stretch to its end."""
_LEAST = 8


class Likeness:
    """Distances between samples, through a short sketch of each. `samples` are in the order in which they were read."""

    def __init__(self, samples: Sequence[Feed]) -> None:
        self._bins = {name: _bins(value) for name, value in samples[0].items()}
        parts = [np.stack(part) for part in zip(*map(self._sketches, samples), strict=True)]
        scales = [_scale(part, value) for part, value in zip(parts, samples[0].values(), strict=True)]
        self._mean, self._scale = np.hstack(parts).mean(0), np.hstack(scales)
        self.points = (np.hstack(parts) - self._mean) / self._scale
        self._radius = _NEAR * _independent_spacing(self.points)
        if len(parts) == 1 and (axis := channel_axis(bins := next(iter(self._bins.values())))):
            planes = np.moveaxis(parts[0].reshape(-1, *bins), axis + 1, 1).reshape(len(samples), bins[axis], -1)
            contrast = np.linalg.norm(planes - planes.mean(2, keepdims=True), axis=(1, 2))
            self._radius = max(self._radius, _STILL * float(np.median(contrast) / self._scale[0]))

    def groups(self) -> Array:
        """A number for each sample, the same for those that are alike."""
        count = len(self.points)
        if count < _LEAST:
            return np.arange(count)
        distances, sizes = _distances(self.points, self.points), np.linalg.norm(self.points, axis=1)
        # Quiet samples are near each other without being alike.
        room = np.minimum((sizes[:, None] + sizes) / max(2 * np.median(sizes), 1e-30), 1)
        groups = connected_components(distances < self._radius * room, directed=False)[1]
        # A chain of neighbours can run through all of the data. Its far ends are not alike.
        for group in np.flatnonzero(np.bincount(groups) > max(count / 5, 2)):
            members = np.flatnonzero(groups == group)
            tree = linkage(squareform(distances[np.ix_(members, members)], checks=False), "complete")
            groups[members] = groups.max() + fcluster(tree, self._radius, "distance")
        stretches = _stretches(distances) if self.points.shape[1] >= _TABLE_COLUMNS // 2 else groups
        return min(groups, stretches, key=lambda numbers: len(set(numbers)))

    def is_near(self, feed: Feed, points: Array) -> bool:
        point = (np.hstack(self._sketches(feed)) - self._mean) / self._scale
        return bool((_distances(point[None], points) < self._radius).any())

    def _sketches(self, feed: Feed) -> list[Array]:
        return [_pooled(feed[name], bins) if bins else _token_pairs(feed[name]) for name, bins in self._bins.items()]


def _bins(value: Array) -> tuple[int, ...]:
    """The shape that an input is averaged down to, or none for tokens."""
    if value.dtype.kind in "OSU" or (value.dtype.kind != "f" and value.ndim < 3):
        return ()
    bins = np.maximum(value.shape or (1,), 1)
    while bins.prod() > _SKETCH:
        bins[bins.argmax()] = bins.max() * 3 // 4
    return tuple(bins.tolist())


def _pooled(value: Array, bins: tuple[int, ...]) -> Array:
    if not value.size or max(value.ndim, 1) != len(bins):
        return np.zeros(np.prod(bins))
    value = np.atleast_1d(value).clip(-1e30, 1e30) if value.dtype.itemsize > 2 else np.atleast_1d(value)
    for axis, count in enumerate(bins):
        if value.shape[axis] != count:
            edges = np.arange(count + 1) * value.shape[axis] // count
            sums = np.add.reduceat(value, edges[:-1], axis, np.float64)
            value = np.moveaxis(np.moveaxis(sums, axis, -1) / np.maximum(np.diff(edges), 1), -1, axis)
    return value.ravel().astype(np.float64)


def _token_pairs(value: Array) -> Array:
    """Which pairs of tokens follow each other, wherever they stand."""
    tokens = np.frombuffer(repr(value.tolist()).encode(), np.uint8) if value.dtype.kind in "OSU" else value.ravel()
    tokens = np.append(0, tokens.astype(np.int64))
    hashes = (tokens[:-1] * 1_000_003 + tokens[1:]) * 2_654_435_761 % 4_294_967_291
    sketch = np.zeros(_SKETCH // 2)
    sketch[hashes % len(sketch)] = 1
    return np.asarray(sketch / np.sqrt(sketch.sum() or 1))


def _scale(sketches: Array, value: Array) -> Array:
    """Gives each input a share of the distance, and in a table of features each column the same."""
    spread, is_table = sketches.std(0), value.dtype.kind == "f" and value.ndim < 3 and value.size <= _TABLE_COLUMNS
    if not _bins(value):
        return np.ones(len(spread))
    scale = spread * np.sqrt(len(spread)) if is_table else np.full_like(spread, np.linalg.norm(spread))
    scale[scale <= 1e-9 * np.abs(sketches).max(0)] = np.inf  # what never varies
    return np.asarray(scale)


def _distances(rows: Array, others: Array) -> Array:
    squares = np.square(rows).sum(1)[:, None] + np.square(others).sum(1) - 2 * rows @ others.T
    return np.asarray(np.sqrt(np.maximum(squares, 0)))


def _independent_spacing(points: Array) -> float:
    """The usual distance to the nearest neighbour, once each principal component has been shuffled on its own.

    Data of few dimensions has near neighbours by chance, and so does this copy of it, which has no repeats.
    """
    components = points @ np.linalg.eigh(points.T @ points)[1]
    shuffled = np.random.default_rng(0).permuted(np.sort(components, 0), axis=0)
    distances = _distances(shuffled, shuffled)
    np.fill_diagonal(distances, np.inf)
    return float(np.median(distances.min(1))) if len(points) > 1 else 0.0


def _stretches(distances: Array) -> Array:
    """If each sample follows on from the one before, the stretches within which little has changed."""
    usual, starts = np.median(distances), np.arange(len(distances))
    if np.median(np.diagonal(distances, 1)) < _IN_ORDER * usual:
        for index in range(1, len(starts)):
            if distances[starts[index - 1], index] < _DRIFTED * usual:
                starts[index] = starts[index - 1]
    return starts
