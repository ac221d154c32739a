"""One build of a model, and its drift from the user's original on the simulator."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from hssvd_onnx.analysis.model import ModelAnalysis, analyze
from hssvd_onnx.analysis.quantized import quantized_nodes
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.data.dataset import Dataset, Samples
from hssvd_onnx.data.streaming import length
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.results import OutputDrift, excess
from hssvd_onnx.drift.rounding import Run
from hssvd_onnx.errors import DataError, ToolkitError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes.quantization.npu_writer import MixedPrecision
from hssvd_onnx.rknn.hybrid import edit_settings
from hssvd_onnx.rknn.inputs import BoardInputs
from hssvd_onnx.rknn.prepare import decoding_tails, static_model
from hssvd_onnx.rknn.toolkit import CompiledLayer, Toolkit, save_inputs
from hssvd_onnx.targets import Rk3588

_TOOLKIT_SAMPLES, _FEW_SAMPLES = 100, 24
"""The toolkit measures its ranges on the first many. Where nearly all ranges are ours, the second will do."""
_CHECK_SAMPLES, _CHECK_STEPS = 128, 4000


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
    simulate: Run
    """It works for as long as the builder keeps this build's simulator running."""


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
    running: ExitStack | None
    """If there is one, it keeps the simulator of each build that is within its limits."""

    def __call__(self, model: Graph | MixedPrecision, dtype: str, conversion_only: bool = False) -> Build:
        """A float graph is left to the toolkit's own quantizer, if `dtype` is int8."""
        graph = model if isinstance(model, Graph) else model.graph
        analysis = analyze(graph, self.feed, Rk3588(dtype))
        if isinstance(model, MixedPrecision):
            analysis = analysis.with_int8(node.name for node in analysis.ops if node.output in model.in_int8)
        try:
            with ExitStack() as stack:
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="hssvd-rknn-")))
                toolkit = stack.enter_context(self._toolkit(model, analysis, dtype, folder))
                simulate = partial(self._simulate, toolkit, analysis)
                measure = partial(self.evaluator.measure, simulate, self.checks)
                drifts = measure()
                enforced = measure(self.evaluator.open(graph)) if conversion_only and _is_over(drifts) else drifts
                times = toolkit.time_on(self.device) if self.device and not _is_over(enforced) else None
                content = (folder / "model.rknn").read_bytes()
                if self.running and not _is_over(enforced):
                    self.running.push(stack.pop_all())
        except OSError as error:
            raise ToolkitError(f"can't write the build's files in {tempfile.gettempdir()}: {error.strerror}") from error
        return Build(content, dtype, analysis, toolkit.layers, drifts, enforced, times, simulate)

    def _toolkit(self, model: Graph | MixedPrecision, analysis: ModelAnalysis, dtype: str, folder: Path) -> Toolkit:
        """Write the job's files."""
        graph, data = analysis.graph, self.evaluator.data
        quantizes = isinstance(model, Graph) and dtype == "i8" and not quantized_nodes(graph)
        fit, edit = data.fit[: _TOOLKIT_SAMPLES if quantizes else 0], None
        if isinstance(model, MixedPrecision):
            fit, edit = data.fit[:_FEW_SAMPLES], partial(edit_settings, model)
        onnx.save(static_model(graph, analysis.trace, self.board.channels_last), folder / "model.onnx")
        listed = save_inputs(folder, [self.board.raw(shaped(feed, self.feed, data)) for feed in fit])
        (folder / "dataset.txt").write_text("".join(" ".join(files) + "\n" for files in listed))
        job = {
            "config": {**self.config, **self.board.normalisation},
            "quantize": quantizes,
            "float_tail": decoding_tails(graph, analysis.trace) if quantizes else [],
        }
        return Toolkit(self.python, folder, job, edit)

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
        return Samples.of(shaped(feed, static, data) for feed in data.held_out[:_CHECK_SAMPLES])
    steps = np.cumsum(list(map(length, data.held_out)))
    return data.held_out[: max(int(np.searchsorted(steps, _CHECK_STEPS)), 8)]


def shaped(feed: Feed, static: Feed, data: Dataset) -> Feed:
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
