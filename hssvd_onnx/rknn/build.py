"""One build of a model, and its drift from the user's original on the simulator."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from hssvd_onnx.analysis.model import ModelAnalysis, analyze
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.data.dataset import Dataset, Samples
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.results import OutputDrift, excess
from hssvd_onnx.errors import DataError, ToolkitError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.rknn.inputs import BoardInputs
from hssvd_onnx.rknn.prepare import decoding_tails, static_model
from hssvd_onnx.rknn.toolkit import CompiledLayer, Toolkit, save_inputs
from hssvd_onnx.targets import Rk3588

_QUANTIZATION_SAMPLES, _CHECK_SAMPLES, _CHECK_STEPS = 100, 128, 4000


@dataclass(frozen=True)
class Build:
    content: bytes
    dtype: str
    analysis: ModelAnalysis
    layers: list[CompiledLayer]
    drifts: list[OutputDrift]
    """Of the simulator, from the original."""
    enforced: list[OutputDrift]
    """The same, or where the user's budget decides the loss, those from the model that was built."""
    device_times: str | None


@dataclass(frozen=True)
class Builder:
    python: str
    config: Mapping[str, str | None]
    """For the toolkit."""
    board: BoardInputs
    evaluator: DriftEvaluator
    feed: Feed
    """Of the one shape that the model is compiled for."""
    checks: Sequence[Feed]
    device: str | None

    def __call__(self, graph: Graph, dtype: str, conversion_only: bool = False) -> Build:
        analysis = analyze(graph, self.feed, Rk3588(dtype))
        model = static_model(graph, analysis.trace, self.board.channels_last)
        fit = self.evaluator.data.fit[:_QUANTIZATION_SAMPLES] if dtype == "i8" else []
        job = {
            "config": {**self.config, **self.board.normalisation},
            "quantize": dtype == "i8",
            "float_tail": decoding_tails(graph, analysis.trace) if dtype == "i8" else [],
        }
        try:
            with tempfile.TemporaryDirectory(prefix="hssvd-rknn-") as name:
                folder = Path(name)
                onnx.save(model, folder / "model.onnx")
                listed = save_inputs(folder, [self.board.raw(_shaped(x, self.feed, self.evaluator.data)) for x in fit])
                (folder / "dataset.txt").write_text("".join(" ".join(files) + "\n" for files in listed))
                with Toolkit(self.python, folder, job) as toolkit:
                    measure = partial(self.evaluator.measure, partial(self._simulate, toolkit, analysis), self.checks)
                    drifts = measure()
                    enforced = measure(self.evaluator.open(graph)) if conversion_only and _is_over(drifts) else drifts
                    times = toolkit.time_on(self.device) if self.device and not _is_over(enforced) else None
                return Build(
                    (folder / "model.rknn").read_bytes(), dtype, analysis, toolkit.layers, drifts, enforced, times
                )
        except OSError as error:
            raise ToolkitError(f"can't write the build's files in {tempfile.gettempdir()}: {error.strerror}") from error

    def _simulate(self, toolkit: Toolkit, analysis: ModelAnalysis, feed: Feed) -> Feed:
        outputs = zip(analysis.graph.outputs, toolkit.simulate(self.board.raw(feed)), strict=True)
        return {name: _like(value, analysis.trace.shapes[name], analysis.trace.dtypes[name]) for name, value in outputs}


def _is_over(drifts: Sequence[OutputDrift]) -> bool:
    return excess(drifts) > 1


def _like(value: Array, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> Array:
    return np.asarray(value.reshape(shape) if value.size == np.prod(shape) else value, dtype)


def check_samples(data: Dataset, static: Feed) -> Sequence[Feed]:
    """As many of the held-out samples as the simulator has time for. A streaming model's are whole sequences."""
    if not data.stream:
        return Samples.of(_shaped(feed, static, data) for feed in data.held_out[:_CHECK_SAMPLES])
    steps = np.cumsum([len(next(iter(sequence.values()))) for sequence in data.held_out])
    return data.held_out[: max(int(np.searchsorted(steps, _CHECK_STEPS)), 8)]


def _shaped(feed: Feed, static: Feed, data: Dataset) -> Feed:
    """Repeat a sample to fill a batch, and cut or pad tokens to length."""
    result, padding = {}, data.padding
    for name, value in feed.items():
        shape = static[name].shape
        if value.shape[1:] != shape[1:]:
            if not padding and (value.ndim != 2 or value.dtype.kind == "f"):
                raise DataError(
                    f"a sample of {name!r} has the shape {value.shape}, but the model is compiled for {shape}"
                )
            value = value[(slice(None), *map(slice, shape[1:]))]
            filler = (padding.filler if padding and name == padding.source else None) or 0
            value = np.pad(
                value, [(0, 0), *((0, n) for n in np.subtract(shape, value.shape)[1:])], constant_values=filler
            )
        result[name] = np.resize(value, shape)
    return result
