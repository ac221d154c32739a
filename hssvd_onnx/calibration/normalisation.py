"""Refusing pictures that can't be what the model was trained on. A model cut down on those fails on the right ones."""

from collections.abc import Sequence

import numpy as np
from scipy.special import entr, softmax

from hssvd_onnx.arrays import Feed, is_float
from hssvd_onnx.calibration.classes import Classes
from hssvd_onnx.calibration.drift import as_tensors
from hssvd_onnx.calibration.events import FIRES, Events
from hssvd_onnx.calibration.images import Preprocessing
from hssvd_onnx.calibration.judge import Judge
from hssvd_onnx.calibration.views import picture_axis
from hssvd_onnx.errors import DataError
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.graph.runtime import Session, parallel

INSIST = "if the data is right, give --trust-data"
_SAMPLES = 32
_USUAL = {
    "from 0 to 1": ((0,), (255,)),
    "from -1 to 1": ((127.5,), (127.5,)),
    "with ImageNet's mean and deviation": ((123.675, 116.28, 103.53), (58.395, 57.12, 57.375)),
    "from 0 to 255": ((0,), (1,)),
    "less their mean": ((123.675, 116.28, 103.53), (1,)),
}
_CLEARLY = 1.3
_ABSURD = 60
"""No trained model has logits that usually lie this far apart, or activations that are usually this large."""


def check_pictures(graph: Graph, judge: Judge, how: Preprocessing) -> None:
    samples = list(judge.data.fit[:_SAMPLES])
    for name in samples[0] if not judge.data.stream else ():
        if (axis := picture_axis([feed[name] for feed in samples[:12]])) is not None:
            pictures = _Pictures(samples, name, axis)
            _check_range(pictures, how.resolved())
            _check_answers(graph, judge, pictures)


class _Pictures:
    def __init__(self, samples: Sequence[Feed], name: str, axis: int) -> None:
        self.samples, self.name, self._axis = samples, name, axis
        planes = [np.moveaxis(feed[name], axis, -1).astype(np.float32) for feed in samples]
        self.low, self.high = (
            np.min([x.min((0, 1, 2)) for x in planes], 0),
            np.max([x.max((0, 1, 2)) for x in planes], 0),
        )

    def __str__(self) -> str:
        return f"the samples of {self.name!r} run from {self.low.min():.3g} to {self.high.max():.3g}"

    def normalised(self, mean: Sequence[float], std: Sequence[float]) -> list[Feed]:
        """As they would be under another normalisation, if between them they reach from black to white."""
        centre, scale = (np.array(x if len(x) == len(self.low) else np.mean(x)) for x in (mean, std))
        feeds = []
        for feed in self.samples:
            pixels = (
                255
                * (np.moveaxis(feed[self.name], self._axis, -1) - self.low)
                / np.maximum(self.high - self.low, 1e-30)
            )
            value = np.moveaxis((pixels - centre) / scale, -1, self._axis)
            feeds.append(feed | {self.name: np.ascontiguousarray(value, feed[self.name].dtype)})
        return feeds


def _check_range(pictures: _Pictures, how: Preprocessing) -> None:
    if how.mean and how.std and {len(how.mean), len(how.std)} <= {1, len(pictures.low)}:
        mean, std = how.statistics(len(pictures.low))
        low, high = (pictures.low * std + mean).min(), (pictures.high * std + mean).max()
        if low < -255 or high > 2 * 255:
            raise DataError(
                f"{pictures}, which under --mean and --std are pixels from {low:.0f} to {high:.0f}: "
                f"arrays must be the model's inputs, already normalised; {INSIST}"
            )
    if (pictures.high - pictures.low).max() <= 0.26 and pictures.high.max() < 0.5:
        raise DataError(
            f"{pictures}, so all are nearly black: they may be 12-bit pixels in 16-bit files, "
            f"which need a --std 16 times smaller, or be scaled twice; {INSIST}"
        )


def _check_answers(graph: Graph, judge: Judge, pictures: _Pictures) -> None:
    """Confidence often rises under a wrong normalisation. How much the answers differ between samples doesn't."""
    measure = judge.readings[0].measures[0]

    def answers(feeds: Sequence[Feed]) -> list[Feed]:
        return [as_tensors(outputs) for outputs in parallel(judge.session, feeds)]

    better = ""
    if isinstance(measure, Classes):
        information, is_sane, most = _information(measure, answers(pictures.samples))
        if is_sane and _CLEARLY * information > most:
            return
        others = {way: _information(measure, answers(pictures.normalised(*_USUAL[way]))) for way in _USUAL}
        better = max(others, key=lambda way: others[way][0] * others[way][1])
        needed = max(_CLEARLY * information, most / 2) if is_sane else information / 2
        better = better if others[better][1] and others[better][0] > needed else ""
    elif pictures.low.min() >= 0 and pictures.high.max() > 16 and _activity(graph, pictures.samples[0]) > _ABSURD / 2:
        better = "from 0 to 1" if _activity(graph, pictures.normalised(*_USUAL["from 0 to 1"])[0]) < 10 else ""
    elif isinstance(measure, Events) and measure.name in judge.thin and judge.readings[0].traits.positions > 1:
        shares = {way: _firing(measure, answers(pictures.normalised(*_USUAL[way]))) for way in _USUAL}
        better = max(shares, key=shares.__getitem__)
        better = better if shares[better] > 0.5 and not _firing(measure, answers(pictures.samples)) else ""
    if better:
        mean, std = (",".join(f"{x:g}" for x in part[: len(pictures.low)]) for part in _USUAL[better])
        raise DataError(
            f"{pictures}, but the model makes far more sense of pixels {better} (--mean {mean} --std {std}), "
            f"so they are probably normalised wrongly; {INSIST}"
        )


def _information(measure: Classes, outputs: Sequence[Feed]) -> tuple[float, bool, float]:
    """The entropy of the mean prediction less the mean entropy, whether the logits are sane, and the most it can be."""
    logits = np.concatenate([measure.logits(x[measure.name])[:: -(-x[measure.name].size // 2**18)] for x in outputs])
    if not np.isfinite(logits).all():
        return 0, False, 0
    p = softmax(logits.astype(np.float64), 1)
    margin = np.median(np.diff(np.sort(logits, 1)[:, -2:]))
    return float(entr(p.mean(0)).sum() - entr(p).sum(1).mean()), bool(margin < _ABSURD), float(np.log(min(p.shape)))


def _firing(measure: Events, outputs: Sequence[Feed]) -> float:
    """The share of the samples in which something is found, but not with the certainty of a saturated model."""
    peaks = np.array([measure.peaks(x)[measure.watched].max() for x in outputs])
    return float(np.mean((peaks > FIRES) & (peaks < 1 - 1e-6)))


def _activity(graph: Graph, feed: Feed) -> float:
    """The usual size of what the model's layers read."""
    names = [node.inputs[0] for node in graph.nodes if node.op in ("Conv", "ConvTranspose", "Gemm", "MatMul")][1:]
    values = Session(graph, names)(feed).values() if names else ()
    return float(np.median([np.sqrt(np.square(x, dtype=np.float64).mean()) for x in values if is_float(x)] or [0]))
