"""`export`: build an RKNN model, run it on the simulator against onnxruntime, and keep it only if it holds up."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from hssvd_onnx import budgets
from hssvd_onnx.arrays import Feed
from hssvd_onnx.calibration.data import load_data
from hssvd_onnx.calibration.drift import Judge, OutputDrift
from hssvd_onnx.calibration.kinds import is_decoded
from hssvd_onnx.calibration.sources import Calibration, takes_images
from hssvd_onnx.errors import BudgetError, DataError, UsageError, one_of
from hssvd_onnx.files import atomic, check_outputs
from hssvd_onnx.graph.heads import cut
from hssvd_onnx.graph.io import ModelSource, load_graph
from hssvd_onnx.graph.model import Graph, declared_shape
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import made_up_feed, made_up_feeds
from hssvd_onnx.options import Inputs
from hssvd_onnx.passes.scene import look
from hssvd_onnx.progress import Progress, silent
from hssvd_onnx.targets import Rk3588, choose_dtype
from hssvd_onnx.targets.rknn.board import custom_string, metadata_yaml
from hssvd_onnx.targets.rknn.environment import check_host, find_toolkit
from hssvd_onnx.targets.rknn.inputs import BoardInputs
from hssvd_onnx.targets.rknn.prepare import check_operators, decoding_tails, static_model
from hssvd_onnx.targets.rknn.toolkit import CompiledLayer, run_job, save_inputs

CHIPS = (
    "rk3588",
    "rk3576",
    "rk3568",
    "rk3566",
    "rk3562",
    "rk2118",
    "rv1126b",
    "rv1106",
    "rv1106b",
    "rv1103",
    "rv1103b",
)
ALGORITHMS = ("normal", "mmse", "kl_divergence", "gdq")
RUINED = 10
"""An export fails when an output's drift is this many times its default limit."""
MIN_SAMPLES = 5
_QUANTIZATION_SAMPLES, _CHECK_SAMPLES = 100, 32


@dataclass(frozen=True)
class ExportOptions(Inputs):
    target: str = "rk3588"
    dtype: str | None = None
    algorithm: str = "normal"
    outputs: Sequence[str] = ()
    head: str = "keep"
    meta: Mapping[str, str] = field(default_factory=dict)
    rknn_python: str | Path | None = None
    toolkit_version: str | None = None
    device: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_host()
        one_of("--target", self.target, CHIPS)
        one_of("--algorithm", self.algorithm, ALGORITHMS)
        custom_string({}, self.meta)


@dataclass(frozen=True)
class ExportReport:
    target: str
    dtype: str
    toolkit_version: str
    bytes: int
    compiler_cycles: int
    npu_cycles: int
    predicted_cycles: int | None
    predicted_npu_cycles: int | None
    estimated_us: float | None
    drift: float
    outputs: list[OutputDrift]
    held_out: int
    cpu_layers: list[str]
    layers: list[CompiledLayer]
    device_times: str | None
    notes: list[str]


def export(
    model: ModelSource,
    output: str | os.PathLike[str],
    calibration: Calibration = None,
    *,
    progress: Progress = silent,
    **options: Any,
) -> ExportReport:
    """Write `output` and a `metadata.yaml` beside it. `options` are the fields of `ExportOptions`."""
    return run(model, Path(output), calibration, ExportOptions(**options), progress)


def run(
    source: ModelSource,
    output: Path,
    calibration: Calibration,
    options: ExportOptions,
    progress: Progress = silent,
    announce: Callable[[str], None] = lambda _: None,
) -> ExportReport:
    described = metadata_path(output)
    check_outputs([output, described], [Path(x) for x in (source, calibration) if isinstance(x, str | os.PathLike)])
    graph = cut(load_graph(source), options.outputs, options.head, options.input_shapes)
    dtype = choose_dtype(options.dtype, calibration is not None and takes_images(graph))
    session = Session(graph)
    fit, checks = _samples(graph, session, calibration, dtype, options)
    judge = Judge(graph, session, fit, options.output_kinds, options.max_drift)
    scene = look(graph, checks[0], Rk3588(dtype))
    check_operators(graph, scene.trace)
    board = BoardInputs(checks[0], options.preprocessing)
    model = static_model(graph, scene.trace, board.channels_last)
    stored = {entry.key: entry.value for entry in graph.shell.metadata_props}
    text, dropped = custom_string(stored, options.meta)
    decoded = [name for name in graph.outputs if is_decoded(graph, name, scene.trace.shapes[name])]
    python, version = find_toolkit(options.rknn_python, options.toolkit_version, announce)

    progress("compiling and simulating", 0, 1)
    with tempfile.TemporaryDirectory(prefix="hssvd-rknn-") as name:
        folder = Path(name)
        onnx.save(model, folder / "model.onnx")
        listed = save_inputs(folder, "fit", [board.raw(feed) for feed in fit] if dtype == "i8" else [])
        (folder / "dataset.txt").write_text("".join(" ".join(files) + "\n" for files in listed))
        config = {
            "target_platform": options.target,
            "quantized_algorithm": options.algorithm,
            "custom_string": text or None,
        }
        job = {
            "config": config | board.normalisation,
            "quantize": dtype == "i8",
            "float_tail": decoding_tails(graph, decoded) if dtype == "i8" else [],
            "checks": save_inputs(folder, "check", [board.raw(feed) for feed in checks]),
            "device": options.device,
        }
        layers = run_job(python, folder, job)
        drifts = judge.compare([step] for step in _simulated(folder, session, checks))
        _check_drift(drifts, dtype, options, real=calibration is not None)
        deployment = {
            "target": options.target,
            "dtype": dtype,
            "toolkit_version": version,
            "inputs": board.description,
            "outputs": graph.outputs,
        }
        with atomic(output) as scratch:
            shutil.copyfile(folder / "model.rknn", scratch)
            scratch.with_name(described.name).write_text(
                _signature(output) + metadata_yaml(stored | dict(options.meta), deployment, board.image_size), "utf-8"
            )
        device_times = (folder / "device.txt").read_text("utf-8") if options.device else None
    progress("compiling and simulating", 1, 1)

    notes = [f"the metadata {dropped} is in {described.name} only: custom_string can't hold it"] * bool(dropped)
    notes += ["the drift is from made-up inputs: give --calib to check it on real ones"] * (calibration is None)
    notes += [f"this folder's metadata.yaml describes another model, so ours is {described.name}"] * (
        described.name != "metadata.yaml"
    )
    npu, ops = Rk3588(dtype), scene.ops.values()
    modelled = options.target == npu.name
    return ExportReport(
        options.target,
        dtype,
        version,
        output.stat().st_size,
        sum(layer.cycles for layer in layers),
        sum(layer.npu_cycles for layer in layers),
        int(sum(npu.cycles(op) * op.repeats for op in ops)) if modelled else None,
        int(sum(npu.npu_cycles(op) * op.repeats for op in ops)) if modelled else None,
        round(budgets.total(budgets.timer(npu), ops), 1) if modelled else None,
        max((drift.drift for drift in drifts), default=0.0),
        drifts,
        len(checks) if calibration is not None else 0,
        [f"{x.op}:{x.name}" for x in layers if x.device == "CPU" and x.op not in ("InputOperator", "OutputOperator")],
        layers,
        device_times,
        notes,
    )


def metadata_path(output: Path) -> Path:
    """Ultralytics reads `metadata.yaml`, but one that we didn't write for this same file is not ours to replace."""
    usual = output.with_name("metadata.yaml")
    if usual.exists() and not (usual.is_file() and usual.read_bytes().startswith(_signature(output).encode())):
        return output.with_name(f"{output.stem}.metadata.yaml")
    return usual


def _signature(output: Path) -> str:
    return f"# Written by hssvd-onnx for {output.name!a}\n"


def _samples(
    graph: Graph, session: Session, calibration: Calibration, dtype: str, options: ExportOptions
) -> tuple[list[Feed], list[Feed]]:
    """Feeds to quantize on and feeds to check on, all of the one shape that the model is compiled for."""
    shapes = dict(options.input_shapes)
    if calibration is None:
        if dtype == "i8":
            raise UsageError("--dtype i8 needs sample inputs: give --calib, or --dtype fp")
        for value in graph.inputs:
            if value.name not in shapes and any(isinstance(size, str) for size in (declared_shape(value) or ())[1:]):
                raise UsageError(
                    f"the input {value.name!r} has the dynamic shape {declared_shape(value)}: give --input-shape"
                )
        feeds = made_up_feeds(graph, session, shapes, 4)
        return feeds, feeds[:2]
    data = load_data(graph, session, calibration, options, trim=False)
    data.require(MIN_SAMPLES, "an export")
    static = made_up_feed(graph, shapes, like=data.first)
    held_out = data.held_out
    if data.stream:
        held_out = [feed for sequence in held_out[:4] for feed, _ in data.stream.roll(session, sequence)]
    parts = ((data.fit, _QUANTIZATION_SAMPLES), (held_out, _CHECK_SAMPLES))
    fit, checks = ([_shaped(feed, static) for feed in islice(feeds, most)] for feeds, most in parts)
    return fit, checks


def _shaped(feed: Feed, static: Feed) -> Feed:
    """Repeat a sample to fill a batch, and cut or pad tokens to length."""
    result = {}
    for name, value in feed.items():
        shape = static[name].shape
        if value.shape[1:] != shape[1:]:
            if value.ndim != 2 or value.dtype.kind == "f":
                raise DataError(
                    f"a sample of {name!r} has the shape {value.shape}, but the model is compiled for {shape}"
                )
            value = np.pad(value[:, : shape[1]], [(0, 0), (0, max(shape[1] - value.shape[1], 0))])
        result[name] = np.resize(value, shape)
    return result


def _simulated(folder: Path, session: Session, checks: Sequence[Feed]) -> Iterator[tuple[Feed, Feed, Feed]]:
    for index, feed in enumerate(checks):
        original = session(feed)
        with np.load(folder / f"outputs{index}.npz") as outputs:
            pairs = zip(original.items(), outputs.values(), strict=True)
            yield (
                feed,
                original,
                {name: new.reshape(old.shape) if new.size == old.size else new for (name, old), new in pairs},
            )


def _check_drift(drifts: Sequence[OutputDrift], dtype: str, options: ExportOptions, real: bool) -> None:
    for drift in drifts:
        value, limit = (drift.upper, drift.limit) if options.max_drift else (drift.drift, RUINED * drift.limit)
        if value > limit:
            advice = (
                "try --dtype fp, --algorithm mmse or more samples"
                if dtype == "i8"
                else "its values may overflow float16"
            )
            raise BudgetError(
                f"{'int8' if dtype == 'i8' else 'float16'} moved {drift.name!r} by a drift of {value:.3g} on "
                f"{'held-out' if real else 'made-up'} inputs, over the limit of {limit:.3g}: {advice}"
            )
