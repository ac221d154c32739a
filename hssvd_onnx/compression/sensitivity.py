"""Correcting predicted drift by trying one change at a time.

Statistics treat positions as independent, and so under-predict by a factor that differs a hundredfold between layers.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.calibration.activations import ActivationCache
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.compression.allocator import Choice
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.passes.candidates import Candidates, WidthCandidates
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.system.progress import Progress, track
from hssvd_onnx.system.threads import parallel

MAX_PROBES = 96
"""In one round. A probe runs the rest of the model, so probing every layer of a deep one would be quadratic."""
_MACS, _NODES = 3e10, 1e5
"""Each probe runs on as many samples as both of these buy, within the bounds below."""
_SAMPLES = 16, 96
_FLOOR = 1e-12
_NEAR = 0.7
"""A probe speaks for options whose predicted drift is within this logarithm of its own."""


class SensitivityProbes:
    def __init__(self, calibrated: CalibratedModel, curves: Sequence[Candidates], evaluator: DriftEvaluator) -> None:
        ops = calibrated.ops.values()
        affordable = min(_MACS / max(float(sum(op.macs for op in ops)), 1), _NODES / len(ops))
        self._samples = list(calibrated.samples[-int(np.clip(affordable, *_SAMPLES)) :])
        self._calibrated, self._evaluator = calibrated, evaluator
        self._predicted = {curve: curve.drift for curve in curves if curve.drift.any()}
        self._trials: list[tuple[Candidates, float, Array]] = []
        self._points: dict[Candidates, list[tuple[float, float]]] = {}
        """The logarithms of predicted and measured drift."""
        self._place = {layer.name: place for place, layer in enumerate(calibrated.sites)}

    @cached_property
    def _originals(self) -> list[Feed]:
        """A probe measures what one change adds, so it leaves out whatever an earlier stage has lost."""
        model = self._calibrated
        return list(
            parallel(self._evaluator.open(model.graph) if model.teacher else self._evaluator.session, self._samples)
        )

    def probe(self, choices: Sequence[Choice], progress: Progress) -> None:
        """Measure the choices that earlier probes don't cover, and correct every curve."""
        wanted = sorted(filter(self._is_new, choices), key=lambda choice: self._place[choice[0].names[0]])
        if len(wanted) > MAX_PROBES:
            wanted = [
                wanted[index] for index in np.sort(np.random.default_rng(0).permutation(len(wanted))[:MAX_PROBES])
            ]
        cache = ActivationCache(self._calibrated.graph, self._samples)
        for curve, option in track(wanted, "probing", progress):
            cache.advance([curve.layers[0].input], len(self._samples))
            state = RewriteState.of(self._calibrated.graph, self._calibrated.sites)
            curve.build(state, option, None)
            outputs = cache.run(state.graph, self._evaluator.watched(state.graph))
            losses = np.maximum(list(map(self._evaluator.loss, self._samples, self._originals, outputs)), _FLOOR)
            self._trials.append((curve, float(np.log(self._predicted[curve][option])), losses))
        self._points = {}
        for (curve, level, _), loss in zip(self._trials, _pooled([trial[2] for trial in self._trials]), strict=True):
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
    table = np.array(losses)
    sensitivity = (table / table.mean(1, keepdims=True)).mean(0)
    weights = 1 / (sensitivity + 0.1)
    return list(table @ weights / (sensitivity @ weights))
