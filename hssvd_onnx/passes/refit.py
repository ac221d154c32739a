"""Refit: each layer in turn is regressed from what the compressed network feeds it to what the original produced."""

from collections.abc import Sequence

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.calibration.statistics import draw
from hssvd_onnx.data.views import FOLDS
from hssvd_onnx.linalg.moments import by_group
from hssvd_onnx.linalg.regression import Regression, refine_groups
from hssvd_onnx.linalg.selection import narrowed
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.system.threads import parallel

_MEMORY = 2**30
"""Bytes of activations in flight, and a quarter of it for one layer's patches."""
_ROWS_PER_COLUMN, _ROWS, _LEAST_SAMPLES = 24, (8192, 32768), 128
_HURRY = 4
"""A hurried refit takes this many times fewer rows and samples."""
_SPREAD = 4
"""Neighbouring positions are alike, so where there are samples enough, only one in this many is drawn."""


class Refit:
    """Runs the original and the rewritten graph side by side. Layers must be asked for in graph order."""

    def __init__(self, calibrated: CalibratedModel, state: RewriteState, seed: int, hurried: bool = False) -> None:
        samples, self._share = calibrated.sequences or calibrated.samples, _HURRY if hurried else 1
        self.calibrated, self.state, self.samples, self.seed = calibrated, state, samples, seed
        self._original = calibrated.activations(calibrated.graph, calibrated.choices)
        self._compressed = calibrated.activations(state.graph, calibrated.choices, is_edited=True)
        teacher = calibrated.teacher
        self._teacher = calibrated.activations(teacher.graph, calibrated.teachers_choices) if teacher else None
        self._counts, self._next_pruning = self._sample_counts(), 0
        self._place = {layer.name: place for place, layer in enumerate(calibrated.sites)}
        # For each tensor, the place of the last layer that it depends on.
        self._after = {layer.output: place for place, layer in enumerate(calibrated.sites)}
        for node in calibrated.graph.nodes:
            last = max((self._after.get(name, -1) for name in node.reads), default=-1)
            self._after.update({name: max(last, self._after.get(name, -1)) for name in node.outputs})

    def regressions(self, layers: Sequence[Site]) -> list[Regression]:
        """A problem for each group of a layer, or one for several layers that read the same tensor."""
        first, (patches, targets, weights, split, variances) = layers[0], self._rows(layers)
        spreads = [None] * first.groups if variances is None else np.split(variances, first.groups)
        groups = by_group(patches, first.geometry.taps, first.groups), np.split(targets, first.groups, 1), spreads
        return [
            Regression(x, y, weights, first.geometry.kernel, split, spread)
            for x, y, spread in zip(*groups, strict=True)
        ]

    def by_groups(self, layer: Layer) -> tuple[Array, Array, Array]:
        """The refitted weight of a layer with many groups, and for each output its mean patch and its mean target."""
        patches, targets, weights, _, variances = self._rows([layer])
        return refine_groups(layer.weight, patches, targets, weights, layer.geometry.taps, layer.groups, variances)

    def _rows(self, layers: Sequence[Site]) -> tuple[Array, Array, Array, int, Array | None]:
        """Patches, their targets and their weights, and the row from which they come from samples of their own.

        Where an activation follows, there are also the variances that the outputs had.
        """
        first = layers[0]
        count = self._counts[first.name]
        residuals = [self._residual(layer, first) for layer in layers]
        # Replaced nodes keep their inputs in the cache. Dropping them takes a walk of the graph, so do it seldom.
        if (place := self._place[first.name]) >= self._next_pruning:
            self.state.graph.prune()
            self._next_pruning = place + len(self._place) // 100
        wanted = [*(layer.output for layer in layers), *filter(None, residuals)]
        source = self._teacher if self._teacher and all(map(self.calibrated.is_in_teacher, wanted)) else self._original
        source.advance(wanted, count)
        self._compressed.advance([first.input, *filter(None, residuals)], count)
        quota = -(-_rows(first) // (count * self._share))
        statistics, padding = self.calibrated.statistics.layers, self.calibrated.padding

        is_activated = all(isinstance(layer, Layer) and layer.epilogue.activation for layer in layers)

        def gather(index: int) -> tuple[Array, ...]:
            original, compressed = source.states[index], self._compressed.states[index]
            feed = self.samples[index] if padding else {}
            shares = [statistics[x.name].weights(index, feed, x, original[x.output].shape, padding) for x in layers]
            at, weights = draw(np.mean(shares, 0), quota, np.random.default_rng([self.seed, index, place]))
            owns, targets = [], []
            for layer, residual in zip(layers, residuals, strict=True):
                owns.append(own := self._narrowed(layer, layer.rows(original[layer.output], at)))
                if residual:  # aim at the original sum, so that this branch makes up for the other's error
                    own = (
                        own
                        + self._narrowed(layer, layer.rows(original[residual], at))
                        - layer.rows(compressed[residual], at)
                    )
                targets.append(own)
            patches = first.patches(compressed[first.input], at)
            return patches, np.hstack(targets), weights, np.hstack(owns) if is_activated else np.empty(0)

        order = sorted(range(count), key=lambda index: index % FOLDS == FOLDS - 1)
        gathered = list(parallel(gather, order))
        split = sum(len(rows[0]) for rows in gathered[: count - count // FOLDS])
        patches, targets, weights, owns = map(np.concatenate, zip(*gathered, strict=True))
        if not is_activated:
            return patches, targets, weights, split, None
        shares = weights / weights.sum()
        return patches, targets, weights, split, shares @ np.square(owns - shares @ owns)

    def _narrowed(self, layer: Site, rows: Array) -> Array:
        return narrowed(rows.T, self.state.encodings[layer.name]).T if layer.name in self.state.encodings else rows

    def _residual(self, layer: Site, first: Site) -> str:
        """The other branch of a residual sum, if all of its layers have been fitted."""
        name, shapes = layer.epilogue.residual if isinstance(layer, Layer) else "", self.calibrated.trace.shapes
        ready = name in self.calibrated.trace.live and self._after.get(name, -1) < self._place[first.name]
        is_alike = layer.name not in self.state.encodings or name in self.state.channels
        return name if ready and shapes[name] == shapes[layer.output] and is_alike else ""

    def _sample_counts(self) -> dict[str, int]:
        """Early layers have large activations and need few samples; late ones the reverse. So samples join as we go."""
        if sequences := self.calibrated.sequences:  # these were chosen to fit
            count = max(len(sequences) // self._share, min(len(sequences), 2 * FOLDS))
            return {layer.name: count for layer in self.calibrated.sites}
        ops = [self.calibrated.op(layer) for layer in self.calibrated.sites]
        held = [8 * (op.inputs * op.input_positions + 2 * op.outputs * op.positions) for op in ops]
        # A vocabulary's logits would crowd out the samples of every layer before them, so only they go with fewer.
        usual = np.where([layer.is_wide for layer in self.calibrated.sites], 1, held)
        room = _MEMORY // np.maximum(np.maximum.accumulate(usual[::-1])[::-1], held)
        spread = [_rows(layer) * _SPREAD // op.positions for layer, op in zip(self.calibrated.sites, ops, strict=True)]
        counts = np.maximum(np.minimum(np.maximum.accumulate(np.maximum(spread, _LEAST_SAMPLES)), room), 8)
        counts = np.maximum(np.minimum(counts, 2 * len(self.samples)) / self._share, 8)
        # Joining costs a run from the start, so counts move in steps.
        stepped = np.minimum(2 ** (np.floor(2 * np.log2(counts)) / 2), len(self.samples))
        return {layer.name: int(count) for layer, count in zip(self.calibrated.sites, stepped, strict=True)}


def _rows(layer: Site) -> int:
    width = layer.outputs if layer.is_wide else layer.inputs * layer.geometry.taps
    return min(
        int(np.clip(_ROWS_PER_COLUMN * layer.strip, *_ROWS)),
        _MEMORY // 16 // width,
    )
