"""Building RKNN models for one original, and keeping the first that holds up on the simulator."""

import logging
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hssvd_onnx.analysis.quantized import quantized_nodes
from hssvd_onnx.arrays import is_float
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.quantization import choose_precisions, why_float
from hssvd_onnx.compression.reference import Reference
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.results import excess, over_limit, worst
from hssvd_onnx.errors import BudgetError, UsageError
from hssvd_onnx.graph.fixing import describe_fixed
from hssvd_onnx.graph.graph import Graph, declared_shape
from hssvd_onnx.graph.trace import synthetic_feeds, trace
from hssvd_onnx.passes.quantization.npu_writer import MixedPrecision
from hssvd_onnx.rknn.board import custom_string, metadata_heading, metadata_path, metadata_yaml
from hssvd_onnx.rknn.build import Build, Builder, check_samples
from hssvd_onnx.rknn.environment import find_toolkit
from hssvd_onnx.rknn.inputs import BoardInputs
from hssvd_onnx.rknn.options import ExportOptions
from hssvd_onnx.rknn.prepare import check_operators
from hssvd_onnx.rknn.report import ExportReport
from hssvd_onnx.rknn.simulation import Simulation
from hssvd_onnx.system.files import atomic, signed
from hssvd_onnx.targets import Rk3588, choose_dtype

_log = logging.getLogger(__name__)
MIN_SAMPLES = 5
_SYNTHETIC = 12
_WITHOUT_FLOAT16 = ("rv1103", "rv1106")
ROOM = 0.9
"""The share of the limits that int8 may use on onnxruntime, which leaves out float16 and the toolkit's own tensors."""


class Exporter:
    """Builds models that stand for one original. Making one refuses all that can be known to fail beforehand."""

    def __init__(
        self,
        reference: Reference,
        output: Path,
        options: ExportOptions,
        announce: Callable[[str], None],
    ) -> None:
        self._reference, self._output, self._options, self._progress = reference, output, options, options.progress
        graph, self._notes = reference.graph, describe_fixed(reference.graph)
        self._dtypes = self._choose_dtypes()
        evaluator = reference.evaluator or _synthetic_evaluator(reference, options)
        evaluator.data.require(MIN_SAMPLES, "an export")
        check_operators(graph, trace(graph, reference.feed))
        self._stored = {entry.key: entry.value for entry in graph.shell.metadata_props}
        text, self._dropped = custom_string(self._stored, options.meta)
        board = BoardInputs(reference.feed, reference.images, options.preprocessing)
        checks = check_samples(evaluator.data, reference.feed)
        self._simulation = Simulation(reference, evaluator.data, options) if options.simulate else None
        self._running = ExitStack()
        python, self._version = find_toolkit(options.rknn_python, options.toolkit_version, announce)
        config = {
            "target_platform": options.target,
            "quantized_algorithm": options.algorithm or "normal",
            "custom_string": text or None,
        }
        running = self._running if self._simulation else None
        self._builder = Builder(python, config, board, evaluator, reference.feed, checks, options.device, running)

    def _choose_dtypes(self) -> list[str]:
        """In the order in which they are tried."""
        evaluator, options = self._reference.evaluator, self._options
        if quantized_nodes(self._reference.graph):
            if options.dtype == "fp" or options.algorithm:
                option = "--algorithm" if options.algorithm else "--dtype fp"
                raise UsageError(f"the model is quantized already, so {option} needs its float original")
            self._notes.append("the model was quantized already, and keeps its own scales")
            return ["i8"]
        dtype = choose_dtype(options.dtype, self._reference.suits_int8)
        if dtype == "i8" and not evaluator:
            raise UsageError("--dtype i8 needs sample inputs: give --calib, or --dtype fp")
        if dtype == "fp" and options.algorithm:
            raise UsageError("--algorithm applies to int8, and this build is float16: give --dtype i8 and --calib")
        # The simulator shows only the outputs, and int8 would clip those to the range that the samples reach.
        if dtype == "i8" and evaluator and evaluator.unseen:
            cause = f"too few held-out samples show the rare events in {evaluator.unseen[0]!r} to check int8 by"
            self._notes.append(cause if options.dtype else f"this build is float16, because {cause}")
            dtype = options.dtype or "fp"
        return [dtype, "fp"] if dtype == "i8" and not options.dtype else [dtype]

    def quantizes(self, dtype: str) -> bool:
        """Whether a build in this dtype takes its precisions and ranges from us."""
        is_left_to_toolkit = self._options.algorithm or self._options.target.startswith(_WITHOUT_FLOAT16)
        return dtype == "i8" and not is_left_to_toolkit and not quantized_nodes(self._reference.graph)

    def build(self, model: Graph | MixedPrecision, dtype: str, conversion_only: bool = False) -> Build:
        self._progress("compiling and simulating", 0, 1)
        build = self._builder(model, dtype, conversion_only)
        self._progress("compiling and simulating", 1, 1)
        return build

    def quantize_and_build(
        self, context: Context, model: WorkingModel, room: float = ROOM
    ) -> tuple[WorkingModel, Build | None]:
        """Choose precisions, and again more carefully if the simulator drifts further than onnxruntime foretold.

        If no layer is worth quantizing there is no build, unless the user has asked for int8.
        """
        if not context.quantizes:
            return model, self.build(model.graph, context.dtype)
        for attempt in range(2):
            chosen = choose_precisions(context, model, room)
            if not (chosen.quantized and chosen.mixed_precision):
                if attempt or not self._options.dtype:
                    return chosen, None
                self._notes.append(
                    f"the toolkit quantized every layer, since we would keep all in float16: {why_float(chosen)}"
                )
                return model, self.build(model.graph, "i8")
            build = self.build(chosen.mixed_precision, "i8")
            foretold, used = chosen.quantized.limit_ratio, excess(build.enforced)
            _log.info("int8 uses %.3g of the limit on onnxruntime, and %.3g on the simulator", foretold, used)
            if used <= 1:
                break
            room = ROOM * foretold / used
        return chosen, build

    def deliver(self, attempt: Callable[[str], tuple[WorkingModel, Build | None]]) -> ExportReport:
        """Write the first build that is within the limits, of those that `attempt` makes for each dtype."""
        with self._running:
            for dtype in self._dtypes:
                model, build = attempt(dtype)
                if build and excess(build.enforced) <= 1:
                    return self._report(build, model.float_reasons, self._write(build))
                failure = self._failure(build) if build else f"no layer could be in int8: {why_float(model)}"
                self._notes.append(f"this build is float16, because {failure}")
        advice = "try --dtype fp or more samples" if dtype == "i8" else "--max-drift sets another"
        raise BudgetError(f"{failure}: {advice}")

    def _failure(self, build: Build) -> str:
        over = worst(build.enforced)
        return (
            f"{'int8' if build.dtype == 'i8' else 'float16'} moved {over.name!r} by a drift of up to {over.upper:.3g} "
            f"on {'held-out' if self._reference.data else 'made-up'} inputs, over the limit of {over.limit:.3g}"
        )

    def _write(self, build: Build) -> Path:
        """Returns the path of the metadata."""
        board, described = self._builder.board, metadata_path(self._output)
        deployment = {
            "target": self._options.target,
            "dtype": build.dtype,
            "toolkit_version": self._version,
            "inputs": board.description,
            "outputs": build.analysis.graph.outputs,
        }
        text = metadata_yaml(self._stored | dict(self._options.meta), deployment, board.image_size)
        if self._simulation:
            self._simulation.save(self._simulation.run(build.simulate))
        with atomic(self._output) as scratch:
            scratch.write_bytes(build.content)
            scratch.with_name(described.name).write_bytes(signed((metadata_heading(self._output) + text).encode()))
        return described

    def _report(self, build: Build, float_reasons: Mapping[str, str], described: Path) -> ExportReport:
        notes, layers, is_real = self._notes, build.layers, self._reference.data is not None
        if self._dropped:
            notes.append(f"the metadata {self._dropped} is in {described.name} only: custom_string can't hold it")
        if not is_real:
            notes.append("the drift is from made-up inputs: give --calib to check it on real ones")
        if described.name != "metadata.yaml":
            notes.append(f"this folder's metadata.yaml is not one that we wrote for it, so ours is {described.name}")
        if excess(build.drifts) > 1:
            notes.append(over_limit(build.drifts))
        npu, ops = Rk3588(build.dtype), build.analysis.ops.values()
        modelled = self._options.target == npu.name
        one_core, three_cores = (
            round(budgets.spent("latency", build.analysis, Rk3588(build.dtype, cores)), 1) for cores in (1, 3)
        )
        on_cpu = [x for x in layers if x.device == "CPU" and x.op not in ("InputOperator", "OutputOperator")]
        return ExportReport(
            target=self._options.target,
            dtype=build.dtype,
            toolkit_version=self._version,
            bytes=len(build.content),
            compiler_cycles=sum(layer.cycles for layer in layers),
            npu_cycles=sum(layer.npu_cycles for layer in layers),
            predicted_cycles=int(sum(npu.cycles(op) * op.repeats for op in ops)) if modelled else None,
            predicted_npu_cycles=int(sum(npu.npu_cycles(op) * op.repeats for op in ops)) if modelled else None,
            estimated_us=one_core if modelled else None,
            estimated_us_on_three_cores=three_cores if modelled else None,
            drift=max((drift.drift for drift in build.drifts), default=0.0),
            outputs=build.drifts,
            held_out=len(self._builder.checks) if is_real else 0,
            cpu_layers=[f"{layer.op}:{layer.name}" for layer in on_cpu],
            layers=layers,
            device_times=build.device_times,
            notes=notes,
            float_reasons=dict(float_reasons),
        )


def _synthetic_evaluator(reference: Reference, options: ExportOptions) -> DriftEvaluator:
    """Noise of one loudness gives nearly one output, against whose variance even float16's rounding would be large."""
    graph, shapes = reference.graph, options.input_shapes
    for value in graph.inputs:
        if value.name not in shapes and any(isinstance(size, str) for size in (declared_shape(value) or ())[1:]):
            raise UsageError(
                f"the input {value.name!r} has the dynamic shape {declared_shape(value)}: give --input-shape"
            )
    feeds = synthetic_feeds(graph, reference.session, shapes, _SYNTHETIC)
    for feed, gain in zip(feeds, np.linspace(1, 0.2, _SYNTHETIC), strict=True):
        for name, value in feed.items():
            if is_float(value) and len(np.unique(value)) > 2:  # noise, and not a mask or a scale
                feed[name] = np.asarray(value * gain, value.dtype)
    data = Dataset.synthetic(feeds)
    return DriftEvaluator(graph, reference.session, data, options.output_kinds, options.max_drift, reference.states)
