"""Refusing pictures that can't be what the model was trained on. A model cut down on those fails on the right ones."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import entr, softmax

from hssvd_onnx.arrays import Feed, is_float
from hssvd_onnx.data.images import Preprocessing
from hssvd_onnx.data.views import picture_axis
from hssvd_onnx.drift.classes import Classes, spread_out
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.events import FIRES, Events
from hssvd_onnx.drift.rounding import as_tensors
from hssvd_onnx.drift.traits import OutputTraits
from hssvd_onnx.errors import DataError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.operators import LINEAR
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.system.threads import parallel

_INSIST = "if the data is right, give --trust-data"
_SAMPLES = 32
_UNIT = "from 0 to 1"
_USUAL = {
    _UNIT: ((0,), (255,)),
    "from -1 to 1": ((127.5,), (127.5,)),
    "with ImageNet's mean and deviation": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "from 0 to 255": ((0,), (1,)),
    "less their mean": ((123.675, 116.28, 103.53), (1,)),
}
_CLEARLY = 1.3
_ABSURD_MARGIN, _ABSURD_ACTIVITY = 60, 30
"""The usual gap between the two best logits, and the usual size of activations, that trained models stay under."""


def check_pictures(graph: Graph, evaluator: DriftEvaluator, how: Preprocessing) -> None:
    samples = list(evaluator.data.fit[:_SAMPLES])
    for name in samples[0] if not evaluator.data.stream else ():
        if (axis := picture_axis([feed[name] for feed in samples[:12]])) is None:
            continue
        pictures = _Pictures(evaluator, samples, name, axis)
        _check_range(pictures, how.resolved(), "images" in evaluator.data.read_from)
        if better := _better_normalisation(graph, evaluator, pictures):
            mean, std = (",".join(f"{x:g}" for x in part[: len(pictures.low)]) for part in _USUAL[better])
            raise DataError(
                f"{pictures}, but the model makes far more sense of pixels {better} (--mean {mean} --std {std}), "
                f"so they are probably normalised wrongly; {_INSIST}"
            )


class _Pictures:
    def __init__(self, evaluator: DriftEvaluator, samples: Sequence[Feed], name: str, axis: int) -> None:
        self._evaluator, self._samples, self._name, self._axis = evaluator, samples, name, axis
        pixels = [np.moveaxis(feed[name], axis, -1).reshape(-1, feed[name].shape[axis]) for feed in samples]
        self.low = np.min([x.min(0) for x in pixels], 0).astype(np.float32)
        self.high = np.max([x.max(0) for x in pixels], 0).astype(np.float32)
        self.span = float((self.high - self.low).max())
        self.has_levels = len(np.unique(np.concatenate([spread_out(x[:, 0], 1024) for x in pixels]))) <= 4096

    def __str__(self) -> str:
        return f"the samples of {self._name!r} run from {self.low.min():.3g} to {self.high.max():.3g}"

    def feeds(self, way: str = "") -> Sequence[Feed]:
        """As they are, or as they would be under a usual normalisation if between them they go from black to white."""
        if not way:
            return self._samples
        mean, std = (np.array(x if len(x) == len(self.low) else np.mean(x)) for x in _USUAL[way])
        gain, feeds = 255 / np.maximum(self.high - self.low, 1e-30), []
        for feed in self._samples:
            value = ((np.moveaxis(feed[self._name], self._axis, -1) - self.low) * gain - mean) / std
            feeds.append(feed | {self._name: np.moveaxis(value, -1, self._axis).astype(feed[self._name].dtype, "C")})
        return feeds

    def outputs(self, way: str = "") -> list[Feed]:
        return list(map(as_tensors, parallel(self._evaluator.session, self.feeds(way))))


def _check_range(pictures: _Pictures, how: Preprocessing, from_files: bool) -> None:
    if how.mean and how.std and {len(how.mean), len(how.std)} <= {1, len(pictures.low)}:
        mean, std = how.statistics(len(pictures.low))
        low, high = (pictures.low * std + mean).min(), (pictures.high * std + mean).max()
        if low < -255 or high > 2 * 255:
            raise DataError(
                f"{pictures}, which under --mean and --std are pixels from {low:.0f} to {high:.0f}: "
                f"arrays must be the model's inputs, already normalised; {_INSIST}"
            )
    if pictures.span < 0.3 and pictures.high.max() < 0.3 and (from_files or pictures.has_levels):
        raise DataError(
            f"{pictures}, so all are nearly black: they may be 12-bit pixels in 16-bit files, "
            f"which need a --std 16 times smaller, or be scaled twice; {_INSIST}"
        )


def _better_normalisation(graph: Graph, evaluator: DriftEvaluator, pictures: _Pictures) -> str:
    x, metric = evaluator.readings[0].traits, evaluator.readings[0].metrics[0]
    is_dense = x.positions > 1
    if isinstance(metric, Classes):
        return _by_answers(metric, pictures, is_dense)
    if x.is_linear and x.axis is not None and x.width > 1 and not is_dense:  # wrong data can hide that these are logits
        logits = Classes(x.name, [outputs[x.name] for outputs in pictures.outputs()], x.axis, squashed=False)
        if (way := _by_answers(logits, pictures, False)) and OutputTraits(
            graph, {}, pictures.outputs(way), x.name
        ).leans_to_classes:
            return way
    if pictures.low.min() >= 0 and pictures.span > 16:  # raw pixels, which some models do want
        given, scaled = (_activity(graph, pictures.feeds(way)[0]) for way in ("", _UNIT))
        return _UNIT if given > _ABSURD_ACTIVITY > 3 * scaled else ""
    if isinstance(metric, Events) and is_dense and evaluator.thin and not _firing(metric, pictures.outputs()):
        shares = {way: _firing(metric, pictures.outputs(way)) for way in _USUAL}
        return next((way for way in sorted(shares, key=shares.__getitem__, reverse=True) if shares[way] > 0.5), "")
    return ""


class _Answers(NamedTuple):
    """Confidence often rises under a wrong normalisation. How much the answers differ between samples doesn't."""

    information: float
    """The entropy of the mean prediction less the mean entropy, as a share of the most that it can be."""
    variety: float
    """The entropy of the winning classes, likewise. More contrast alone raises the information, and not this."""
    is_sane: bool


def _by_answers(metric: Classes, pictures: _Pictures, is_dense: bool) -> str:
    given = _answers(metric, pictures.outputs())
    is_saturated = not given.is_sane and pictures.span > 16
    # A dense output is mostly background even when all is well.
    if not is_saturated and (_CLEARLY * given.information > 1 or (is_dense and given.variety > 0.005)):
        return ""
    others = {way: _answers(metric, pictures.outputs(way)) for way in _USUAL}

    def is_better(way: str) -> bool:
        if is_saturated:
            return others[way].is_sane and 2 * others[way].information > given.information
        has_more_contrast = 255 / max(_USUAL[way][1]) > 1.2 * pictures.span
        variety = given.variety * (_CLEARLY if has_more_contrast else 0.9)
        return bool(np.greater_equal(others[way], (max(_CLEARLY * given.information, 0.5), variety, True)).all())

    return max(filter(is_better, others), key=others.__getitem__, default="")


def _answers(metric: Classes, outputs: Sequence[Feed]) -> _Answers:
    logits = np.concatenate([spread_out(metric.logits(x[metric.name]), 4096) for x in outputs])
    if not np.isfinite(logits).all():
        return _Answers(0, 0, False)
    p, most = softmax(logits.astype(np.float64), 1), np.log(max(min(logits.shape), 2))
    return _Answers(
        information=float((entr(p.mean(0)).sum() - entr(p).sum(1).mean()) / most),
        variety=float(entr(np.bincount(p.argmax(1)) / len(p)).sum() / most),
        is_sane=bool(np.median(np.diff(np.sort(logits, 1)[:, -2:])) < _ABSURD_MARGIN),
    )


def _firing(metric: Events, outputs: Sequence[Feed]) -> float:
    """The share of the samples in which something is found, but not with the certainty of a saturated model."""
    peaks = np.array([metric.peaks(x)[metric.watched].max(initial=0) for x in outputs])
    return float(np.mean((peaks > FIRES) & (peaks < 1 - 1e-6)))


def _activity(graph: Graph, feed: Feed) -> float:
    """The usual size of what the model's layers read, after the first."""
    names = [node.inputs[0] for node in graph.nodes if node.op in LINEAR][1:]
    values = Session(graph, names)(feed).values() if names else ()
    return float(np.median([np.sqrt(np.square(x, dtype=np.float64).mean()) for x in values if is_float(x)] or [0]))
