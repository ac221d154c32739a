"""Quantizing a model: predict what rounding costs, then fit each layer in turn to its rounded input and round it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.calibration.sequences import choose_sequences
from hssvd_onnx.calibration.statistics import Statistics
from hssvd_onnx.calibration.tensors import TensorStatistics, collect_tensors
from hssvd_onnx.drift.evaluator import DriftEvaluator, Step
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.quantization import STEPS, Grid, row_scales
from hssvd_onnx.passes.quantization.cpu_writer import CpuWriter
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.passes.quantization.npu_writer import NpuWriter
from hssvd_onnx.passes.quantization.precision import Noise
from hssvd_onnx.passes.quantization.writer import KernelWriter
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.system.progress import Progress, silent, track
from hssvd_onnx.system.threads import parallel

_RANGE_VALUES, _RANGE_SAMPLES = 5e7, (32, 256)
"""Fixed ranges are measured on as many samples as give this many values, within these bounds."""
_FIT_SAMPLES = 256
_CLIPPING = 30, 0.4
"""What clipping costs, relative to scattered noise. Clipped values lie together and all err the same way, so the first
is usually right. Where steps are so coarse that rounding dominates, the second may be."""


@dataclass(frozen=True)
class Ranges:
    """What the samples show about a model's kernels."""

    grids: Mapping[str, Grid]
    noise: Noise
    statistics: Statistics


def measure_ranges(
    model: ModelAnalysis, kernels: Sequence[Kernel], evaluator: DriftEvaluator, seed: int, progress: Progress
) -> tuple[Ranges, Ranges]:
    """Wide ranges, and tight ones."""
    sites = [kernel.site for kernel in kernels if kernel.site]
    static = [name for kernel in kernels for name in (*kernel.inputs, *kernel.outputs)]
    axes: dict[str, int | None] = dict.fromkeys(static)
    axes |= {name: 1 if site.is_conv else -1 for site in sites for name in (site.input, site.output)}
    values = sum(math.prod(model.trace.shapes[name]) for name in axes)
    count = int(np.clip(_RANGE_VALUES / values if static else 0, *_RANGE_SAMPLES))
    samples = choose_sequences(model, evaluator) or evaluator.data.fit[:count]
    tensors, statistics = collect_tensors(model.graph, axes, sites, samples, evaluator, seed, progress)

    def ranges(clipping: float) -> Ranges:
        grids, errors = {}, {}
        for name in static:  # the model's own inputs are never clipped
            cost = clipping if name in model.graph.producers else np.inf
            grids[name], errors[name] = tensors[name].histogram.best_grid(cost)
        errors |= _output_errors(evaluator, {name: grids[name] for name in grids if np.isfinite(errors[name])})
        noise = Noise(
            {kernel: _noise(kernel, tensors, errors) / evaluator.allowance for kernel in kernels},
            {name: error / evaluator.allowance for name, error in errors.items()},
        )
        return Ranges(grids, noise, statistics)

    return ranges(_CLIPPING[0]), ranges(_CLIPPING[1])


def _output_errors(evaluator: DriftEvaluator, grids: Mapping[str, Grid]) -> dict[str, float]:
    """Measured, since gradients overrate an output's rounding a thousandfold where most scores are below one step."""
    if not (rounded := [x.traits.name for x in evaluator.readings if x.traits.name in grids]):
        return {}

    def step(feed: Feed) -> list[Step]:
        outputs = evaluator.session(feed)
        return [(feed, outputs, outputs | {name: grids[name].round(outputs[name]) for name in rounded})]

    drifts = evaluator.compare(parallel(step, evaluator.data.fit[: _RANGE_SAMPLES[0]]))
    return {x.name: x.drift / x.limit * evaluator.allowance for x in drifts if x.name in rounded}


def _noise(kernel: Kernel, tensors: Mapping[str, TensorStatistics], errors: Mapping[str, float]) -> float:
    """Rounding to a step `Δ` adds independent noise of variance `Δ² / 12`."""
    if kernel.kind == "copying":  # its outputs are charged for a rounding that has been done already
        return -sum(errors[name] for name in kernel.outputs if np.isfinite(errors[name]))
    if (site := kernel.site) is None:
        return 0
    source, power = tensors[site.input], tensors[site.output].power
    input_noise = source.squared_range / STEPS**2 / 12 if kernel.kind == "dynamic" else 0
    if not isinstance(site, Layer):  # a cell also rounds its state and two weights
        return 4 * input_noise * float(power.sum())
    signal = (
        np.repeat(source.variance.reshape(site.groups, -1).sum(1), site.outputs // site.groups) * site.geometry.taps
    )
    from_weights = np.square(row_scales(site.weight, kernel.most)) / 12 * signal
    return float(power @ (from_weights + input_noise * np.square(site.weight).sum(1)))


def round_plainly(model: ModelAnalysis, kernels: Sequence[Kernel], ranges: Ranges | None = None) -> Graph:
    """Round each weight to the nearest step. Without `ranges`, static kernels get made-up ones, fit only for timing."""
    grids = (
        ranges.grids
        if ranges
        else {name: Grid(0.02, 0) for kernel in kernels for name in (*kernel.inputs, *kernel.outputs)}
    )
    return _write(_writer(model, kernels, grids), kernels, None, silent)


def round_fitted(
    model: ModelAnalysis,
    teacher: ModelAnalysis | None,
    kernels: Sequence[Kernel],
    ranges: Ranges,
    evaluator: DriftEvaluator,
    seed: int,
    progress: Progress,
) -> Graph:
    sites, data = [kernel.site for kernel in kernels if isinstance(kernel.site, Layer)], evaluator.data
    calibrated = CalibratedModel(
        **vars(model),
        sites=sites,
        statistics=ranges.statistics,
        samples=data.fit[:_FIT_SAMPLES],
        saves="latency",
        padding=data.padding,
        teacher=teacher,
        stream=data.stream,
        sequences=choose_sequences(model, evaluator),
    )
    writer = _writer(model, kernels, ranges.grids)
    refit = Refit(calibrated, RewriteState(writer.graph, {}), seed, hurried=True) if sites else None
    return _write(writer, kernels, refit, progress)


def _writer(model: ModelAnalysis, kernels: Sequence[Kernel], grids: Mapping[str, Grid]) -> KernelWriter:
    return (CpuWriter if model.capabilities.is_this_machine else NpuWriter)(model.graph.copy(), kernels, grids)


def _write(writer: KernelWriter, kernels: Sequence[Kernel], refit: Refit | None, progress: Progress) -> Graph:
    for kernel in track([kernel for kernel in kernels if kernel.site], "quantizing", progress):
        if not isinstance(kernel.site, Layer):
            writer.write_cell(kernel)
            continue
        layer = writer.rewired(kernel, kernel.site)
        if refit is None:
            writer.write_layer(layer, *writer.round(kernel, layer), layer.bias)
        else:
            writer.write_layer(layer, *(_dense if layer.groups == 1 else _grouped)(writer, kernel, layer, refit))
    writer.finish()
    return writer.graph


def _dense(writer: KernelWriter, kernel: Kernel, layer: Layer, refit: Refit) -> tuple[Array, Array, Array]:
    (regression,) = refit.regressions([layer])
    weight, bias = regression.refine(layer.weight)
    integers, scales = writer.round(kernel, replace(layer, weight=weight, bias=bias), regression.covariance)
    return integers, scales, bias + (weight - integers * scales[:, None]) @ regression.mean


def _grouped(writer: KernelWriter, kernel: Kernel, layer: Layer, refit: Refit) -> tuple[Array, Array, Array]:
    weight, means, wanted = refit.by_groups(layer)

    def bias(matrix: Array) -> Array:
        return np.asarray(wanted - (matrix * means).sum(1))

    integers, scales = writer.round(kernel, replace(layer, weight=weight, bias=bias(weight)))
    return integers, scales, bias(integers * scales[:, None])
