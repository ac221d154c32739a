"""Quantizing a model: predict what rounding costs, then fit each layer in turn to its rounded input and round it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.calibration.statistics import Statistics
from hssvd_onnx.calibration.tensors import TensorStatistics, collect_tensors
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.quantization import STEPS, Grid, round_weight, row_scales
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.passes.quantization.precision import Noise
from hssvd_onnx.passes.quantization.writer import KernelWriter
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.system.progress import Progress, silent, track

_RANGE_MACS, _RANGE_SAMPLES = 6e10, (32, 256)
"""Ranges are measured on as many samples as the first buys, within these bounds."""
_FIT_SAMPLES = 256


@dataclass(frozen=True)
class Ranges:
    """What the samples show about a model's kernels."""

    grids: Mapping[str, Grid]
    noise: Noise
    statistics: Statistics


def measure_ranges(
    model: ModelAnalysis, kernels: Sequence[Kernel], evaluator: DriftEvaluator, seed: int, progress: Progress
) -> Ranges:
    sites = [kernel.site for kernel in kernels if kernel.site]
    static = [name for kernel in kernels for name in (*kernel.inputs, *kernel.outputs)]
    axes: dict[str, int | None] = dict.fromkeys(static, 1)
    axes |= {name: 1 if site.is_conv else -1 for site in sites for name in (site.input, site.output)}
    count = int(np.clip(_RANGE_MACS / max(sum(op.macs for op in model.ops.values()), 1), *_RANGE_SAMPLES))
    tensors, statistics = collect_tensors(
        model.graph, axes, sites, evaluator.data.fit[:count], evaluator, seed, progress
    )
    best = {name: tensors[name].histogram.best_grid() for name in static}
    noise = Noise(
        {kernel: _noise(kernel, tensors) / evaluator.allowance for kernel in kernels},
        {name: error / evaluator.allowance for name, (_, error) in best.items()},
    )
    return Ranges({name: grid for name, (grid, _) in best.items()}, noise, statistics)


def _noise(kernel: Kernel, tensors: Mapping[str, TensorStatistics]) -> float:
    """Rounding to a step `Δ` adds independent noise of variance `Δ² / 12`."""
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


def round_plainly(model: ModelAnalysis, kernels: Sequence[Kernel]) -> Graph:
    """Round each weight to the nearest step, with no data. Static kernels get made-up grids, fit only for timing."""
    grids = {name: Grid(0.02, 0) for kernel in kernels for name in (*kernel.inputs, *kernel.outputs)}
    return _write(KernelWriter(model.graph.copy(), kernels, grids), kernels, None, silent)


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
    )
    writer = KernelWriter(model.graph.copy(), kernels, ranges.grids)
    refit = Refit(calibrated, RewriteState(writer.graph, {}), seed, hurried=True) if sites else None
    return _write(writer, kernels, refit, progress)


def _write(writer: KernelWriter, kernels: Sequence[Kernel], refit: Refit | None, progress: Progress) -> Graph:
    for kernel in track([kernel for kernel in kernels if kernel.site], "quantizing", progress):
        if not isinstance(kernel.site, Layer):
            writer.write_lstm(kernel)
            continue
        layer = writer.rewired(kernel.site)
        if refit is None:
            scales = writer.scales(layer, kernel.most)
            writer.write_layer(layer, round_weight(layer.weight, scales, kernel.most), scales, layer.bias)
        else:
            writer.write_layer(layer, *(_dense if layer.groups == 1 else _grouped)(writer, layer, kernel.most, refit))
    writer.finish()
    return writer.graph


def _dense(writer: KernelWriter, layer: Layer, most: int, refit: Refit) -> tuple[Array, Array, Array]:
    (regression,) = refit.regressions([layer])
    weight, bias = regression.refine(layer.weight)
    scales = writer.scales(replace(layer, weight=weight, bias=bias), most)
    integers = round_weight(weight, scales, most, regression.covariance)
    return integers, scales, bias + (weight - integers * scales[:, None]) @ regression.mean


def _grouped(writer: KernelWriter, layer: Layer, most: int, refit: Refit) -> tuple[Array, Array, Array]:
    """There may be a thousand groups with nine weights each, so only the bias is fitted."""
    patches, targets, weights, _ = refit.rows([layer])
    patch, target = (np.average(rows, 0, weights) for rows in (patches, targets))
    means = patch.reshape(layer.geometry.taps, layer.groups, -1).swapaxes(0, 1).reshape(layer.groups, 1, -1)
    scales = writer.scales(replace(layer, bias=np.abs(target) + np.abs(0 if layer.bias is None else layer.bias)), most)
    integers = round_weight(layer.weight, scales, most)
    responses = ((integers * scales[:, None]).reshape(layer.groups, -1, layer.columns) * means).sum(2)
    return integers, scales, target - responses.ravel()
