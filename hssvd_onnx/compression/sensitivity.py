"""Correcting predicted drift by trying one change at a time.

Statistics treat positions as independent, and so under-predict by a factor that differs a hundredfold between layers.
"""

from collections.abc import Sequence

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.calibration.trials import Trials
from hssvd_onnx.compression.allocator import Choice
from hssvd_onnx.passes.candidates import Candidates, WidthCandidates
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.system.progress import Progress, track

MAX_PROBES = 96
"""In one round. A probe runs the rest of the model, so probing every layer of a deep one would be quadratic."""
_MORE = 4
"""A probe whose loss comes from rare samples may cost this many times more."""
_FLOOR = 1e-12
_NEAR = 0.7
"""A probe speaks for options whose predicted drift is within this logarithm of its own."""


class SensitivityProbes:
    def __init__(self, calibrated: CalibratedModel, curves: Sequence[Candidates], trials: Trials) -> None:
        self._calibrated, self._runs = calibrated, trials
        self._predicted = {curve: curve.drift for curve in curves if curve.drift.any()}
        self._trials: list[tuple[Candidates, int, Array]] = []
        self._points: dict[Candidates, list[tuple[float, float]]] = {}
        """The logarithms of predicted and measured drift."""
        self._place = {layer.name: place for place, layer in enumerate(calibrated.sites)}

    def _count(self, curve: Candidates) -> int:
        """The samples for a probe.

        Pruning picks the channels that were quiet in the statistics. Where those saw fewer rows than there are
        channels, as at a class token, many are quiet by chance and fire on a rare new sample.
        """
        statistics, count = self._calibrated.statistics.layers, self._runs.usual
        readers = [x for x in curve.layers if isinstance(curve, WidthCandidates) and x.name in curve.readers]
        if any(statistics[x.name].rows < x.strip for x in readers):
            count = max(count, int(_MORE * self._runs.affordable(curve.layers[0].nodes[0])))
        return count

    def probe(self, choices: Sequence[Choice], progress: Progress) -> None:
        """Measure the choices that earlier probes don't cover, and correct every curve."""
        wanted = sorted(filter(self._is_new, choices), key=lambda choice: self._place[choice[0].names[0]])
        if len(wanted) > MAX_PROBES:
            wanted = [
                wanted[index] for index in np.sort(np.random.default_rng(0).permutation(len(wanted))[:MAX_PROBES])
            ]
        for curve, option in track(wanted, "probing", progress):
            state = RewriteState.of(self._calibrated.graph, self._calibrated.sites)
            curve.build(state, option, None)
            losses = np.maximum(self._runs.losses(state.graph, curve.layers[0].input, self._count(curve)), _FLOOR)
            self._trials.append((curve, option, losses))
        self._runs.rest()
        self._correct()

    def inherit(self, earlier: "SensitivityProbes") -> None:
        """Take over what was measured for the same options before the model was restructured."""
        own = {(curve.form, curve.names, curve.ranks.tobytes()): curve for curve in self._predicted}
        for other, option, losses in earlier._trials:
            curve = own.get((other.form, other.names, other.ranks.tobytes()))
            if curve and self._predicted[curve][option] > _FLOOR:
                self._trials.append((curve, option, losses))
        self._correct()

    def _correct(self) -> None:
        self._points = {}
        for (curve, option, _), loss in zip(self._trials, _pooled([trial[2] for trial in self._trials]), strict=True):
            level = float(np.log(self._predicted[curve][option]))
            self._points.setdefault(curve, []).append((level, float(np.log(loss))))
        for curve, predicted in self._predicted.items():
            curve.drift = predicted * np.exp(self._correction(curve, np.log(np.maximum(predicted, _FLOOR))))

    def _is_new(self, choice: Choice) -> bool:
        curve, option = choice
        if curve not in self._predicted or self._predicted[curve][option] <= _FLOOR:
            return False
        level = np.log(self._predicted[curve][option])
        return all(abs(level - known) > _NEAR for known, _ in self._points.get(curve, ()))

    def _correction(self, curve: Candidates, levels: Array) -> Array:
        """The log of measured over predicted drift: from the curve's own probes, else from those most like it."""
        if not self._points:
            return np.zeros_like(levels)
        if curve in self._points:
            predicted, measured = np.sort(self._points[curve], 0).T
            return np.asarray(np.interp(levels, predicted, measured - predicted))

        def distance(other: Candidates) -> tuple[bool, bool, bool, int]:
            gap = abs(self._place[other.names[0]] - self._place[curve.names[0]])
            unlike = len({(x.layers[0].outputs, x.layers[0].columns) for x in (other, curve)}) > 1
            return (
                isinstance(other, WidthCandidates) != isinstance(curve, WidthCandidates),
                set(other.names).isdisjoint(curve.names),
                unlike,
                gap,
            )

        return self._correction(min(self._points, key=distance), levels)


def _pooled(losses: Sequence[Array]) -> list[float]:
    """Each probe's mean loss, with every sample counted relative to how sensitive it is across all probes.

    A plain mean would rest on the two or three samples that the model is unsure of.
    """
    if not losses:
        return []
    table = np.full((len(losses), max(map(len, losses))), np.nan)
    for row, loss in zip(table, losses, strict=True):
        row[: len(loss)] = loss / loss.mean()
    sensitivity = np.nanmean(table, 0)
    weights = 1 / (sensitivity + 0.1)
    return [float(loss @ weights[: len(loss)] / (sensitivity * weights)[: len(loss)].sum()) for loss in losses]
