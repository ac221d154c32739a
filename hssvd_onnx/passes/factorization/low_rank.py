"""`W ≈ B · A`, in each of the forms that a layer's kernel allows, and `[W₁; W₂] ≈ [B₁; B₂] · A` for siblings."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Count, Shape
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.balance import balanced, centred
from hssvd_onnx.linalg.forms import Chain, Forms, Split, apply
from hssvd_onnx.linalg.moments import Weighting
from hssvd_onnx.linalg.selection import narrowed
from hssvd_onnx.linalg.spectra import inverse
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.candidates import LayerCandidates, Sizes
from hssvd_onnx.passes.lossy import Proposals, propose
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op


@dataclass(frozen=True)
class Form:
    name: str
    split: Callable[[Forms], Split]
    axes: Callable[[Shape], list[Shape]]
    """Given a layer's spatial axes, those that each factor acts on."""


MATRIX = Form("matrix", Forms.matrix, lambda axes: [axes, ()])
REDUCE_OUTPUTS = Form("kxk-1x1", Forms.output, lambda axes: [axes, ()])
REDUCE_INPUTS = Form("1x1-kxk", Forms.input, lambda axes: [(), axes])
SPATIAL = Form("kx1-1xk", Forms.spatial, lambda axes: [axes[:1], axes[1:]])
TUCKER = Form("tucker", Forms.tucker, lambda axes: [(), axes, ()])


def pair_form(geometry: ConvGeometry) -> Form:
    """The plain SVD of a weight."""
    return MATRIX if geometry.taps == 1 else REDUCE_OUTPUTS


def forms_of(geometry: ConvGeometry) -> list[Form]:
    if geometry.taps == 1:
        return [MATRIX]
    two_axes = 1 < geometry.kernel[0] < geometry.taps
    return [REDUCE_OUTPUTS, REDUCE_INPUTS, TUCKER, *[SPATIAL] * two_axes]


def why_not(layer: Site) -> str:
    """Why no form can shrink a layer."""
    if min(layer.inputs * layer.geometry.taps, layer.outputs) // layer.groups > 1:
        return ""
    return "it is depthwise" if layer.groups > 1 else "its rank is already one"


def factorizable(calibrated: CalibratedModel) -> list[Layer]:
    return [layer for layer in calibrated.layers if not why_not(layer)]


def chain_ops(op: Op, geometry: ConvGeometry, sizes: Shape, axes: Sequence[Shape], widths: Sequence[Count]) -> list[Op]:
    """The nodes of a chain that replaces `op`, whose input has the spatial `sizes`. `widths` has its ends too."""
    ops, positions = [], op.input_positions
    for index, along in enumerate(axes):
        part = geometry.along(along)
        after = part.output_sizes(sizes)
        written = positions * int(np.prod(after)) // int(np.prod(sizes))
        shape = replace(op, inputs=widths[index], outputs=widths[index + 1], kernel=part.kernel, tied=False)
        shape = shape if index == len(axes) - 1 else replace(shape, activation="", residual=False)
        ops.append(replace(shape, positions=positions if part.extra else written, input_positions=positions))
        sizes, positions = after, written
    return ops


class LowRank(LayerCandidates):
    """One form of one layer, or of several that read the same tensor and so share their first factor."""

    layers: tuple[Layer, ...]

    def __init__(
        self,
        calibrated: CalibratedModel,
        layers: Sequence[Layer],
        form: Form,
        groups: Sequence[Forms],
        ranks: Sequence[Array] | None = None,
    ) -> None:
        """`ranks` are those to offer for each bottleneck, in place of the target's steps."""
        self.layers, self.form = tuple(layers), form.name if len(layers) == 1 else "shared"
        self._calibrated, self._form = calibrated, form
        self._axes = form.axes(layers[0].geometry.axes)
        self._weightings = [forms.weighting for forms in groups]
        self._splits = [form.split(forms) for forms in groups]
        errors = np.sum([split.errors for split in self._splits], 0)
        most = 48 if errors.ndim == 1 else 12
        steps = ranks or [calibrated.steps(size - 1, most) for size in errors.shape]
        grids, self.energy = np.meshgrid(*steps, indexing="ij"), float(errors.max())
        self.ranks = np.stack([grid.ravel() for grid in grids], 1)
        # Each bottleneck is one more tensor that an integer target rounds.
        self.drift = errors[tuple(self.ranks.T)] + calibrated.rounding(layers[0]) * errors.ndim * self.energy

    def ops(self, sizes: Sizes) -> list[Op]:
        ops: list[Op] = []
        for layer in self.layers:
            inputs, outputs = sizes[layer.name]
            widths = [inputs, *(self.ranks.T[: len(self._axes) - 1] * layer.groups), outputs]
            spatial = self._calibrated.trace.shapes[layer.input][2:] if layer.is_conv else ()
            ops += chain_ops(self._calibrated.op(layer), layer.geometry, spatial, self._axes, widths)[bool(ops) :]
        return ops

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        layers, ranks = [state.layers[name] for name in self.names], self.ranks[option]
        fits = list(
            self._refitted(state, layers, ranks, refit)
            if refit and not layers[0].addend
            else self._predicted(state, layers, ranks[: len(self._axes) - 1])
        )
        by_factor = zip(*(chain for chain, _ in fits), strict=True)
        matrices = [np.concatenate(groups) for groups in by_factor]
        biases = [
            None if parts[0] is None else np.concatenate(parts) for parts in zip(*(b for _, b in fits), strict=True)
        ]
        *shared, last = self._factors(state.graph, list(map(Factor, matrices, self._axes, biases)), ranks)
        if len(layers) == 1:
            layers[0].rewrite(state.graph, [*shared, replace(last, bias=None) if layers[0].addend else last])
            return
        source = layers[0].emit(state.graph, shared[0], layers[0].input, f"{layers[0].name}/shared", last=False)
        for layer, end in zip(layers, np.cumsum([layer.outputs for layer in layers]), strict=True):
            rows = slice(end - layer.outputs, end)
            stored = last.source and state.graph.part(last.source, 0, rows.start, rows.stop)
            layer.rewrite(state.graph, [Factor(last.matrix[rows], (), np.asarray(last.bias)[rows], stored)], source)

    def refit_parameters(self, option: int) -> int:
        """On an integer target, a bottleneck is centred by a bias of its own."""
        return int(self.ranks[option].max()) * self.layers[0].groups if self._calibrated.rounding(self.layers[0]) else 0

    def _project(self, weight: Array, weighting: Weighting, ranks: Array) -> Chain:
        return self._form.split(Forms(weight, weighting)).chain(*ranks[: len(self._axes) - 1])

    def _factors(self, graph: Graph, factors: list[Factor], ranks: Array) -> list[Factor]:
        """The fitted factors, as they are to be stored."""
        return factors

    def _predicted(
        self, state: RewriteState, layers: Sequence[Layer], ranks: Array
    ) -> Iterator[tuple[Chain, list[Array | None]]]:
        for group, (split, weighting) in enumerate(zip(self._splits, self._weightings, strict=True)):
            chain, mean = state.adapted(self.names, balanced(split.chain(*ranks)), weighting.mean)
            means = [np.split(layer.respond(mean), layer.groups)[group] for layer in layers]
            yield chain, [*[None] * len(ranks), np.concatenate(means) - apply(chain, mean[None])[0]]

    def _refitted(
        self, state: RewriteState, layers: Sequence[Layer], ranks: Array, refit: Refit
    ) -> Iterator[tuple[Chain, list[Array | None]]]:
        project, by_outputs = partial(self._project, ranks=ranks), self._form in (REDUCE_OUTPUTS, TUCKER)
        weights = np.split(np.concatenate([layer.weight for layer in layers]), layers[0].groups)
        for group, (regression, weight) in enumerate(zip(refit.regressions(layers), weights, strict=True)):
            metrics = [self._calibrated.weightings(layer)[group].metric for layer in layers]
            metric = block_diag(*map(_narrowed_metric, metrics, map(state.encodings.get, self.names)))
            chain, bias = regression.factorize(weight, metric, project, by_outputs, self.rigid)
            chain = balanced(chain, regression.patches[:: max(len(regression.patches) // 1024, 1)])
            inner = None
            if self._calibrated.rounding(self.layers[0]) and not layers[0].geometry.along(self._axes[-1]).pads:
                inner, bias = centred(chain, bias, regression.mean)
            yield chain, [*[None] * (len(chain) - 2), inner, bias]


def _narrowed_metric(metric: Array, encode: Array | None) -> Array:
    if encode is None:
        return metric
    if encode.ndim == 1:
        return narrowed(narrowed(metric, encode).T, encode)
    return inverse(encode @ inverse(metric) @ encode.T)


def by_groups(calibrated: CalibratedModel, layer: Layer) -> list[Forms]:
    return list(map(Forms, np.split(layer.weight, layer.groups), calibrated.weightings(layer)))


def layer_offers(calibrated: CalibratedModel, layer: Layer) -> list[LayerCandidates]:
    groups = by_groups(calibrated, layer)
    return [LowRank(calibrated, [layer], form, groups) for form in forms_of(layer.geometry)]


def siblings(layers: Sequence[Layer]) -> list[list[Layer]]:
    """Sets of pointwise layers that read one tensor in the same way."""
    sets = defaultdict(list)
    for layer in layers:
        if layer.geometry.taps == layer.groups == 1 and not (layer.addend or layer.is_separate):
            sets[layer.input, layer.op, layer.geometry, layer.transposed].append(layer)
    return [members for members in sets.values() if len(members) > 1]


def stacked(calibrated: CalibratedModel, layers: Sequence[Layer]) -> Forms:
    """The weights of layers that read one tensor, as one."""
    if len(layers) == 1:
        return by_groups(calibrated, layers[0])[0]
    weightings = [calibrated.weighting(layer) for layer in layers]
    joint = replace(
        weightings[0],
        metric=block_diag(*(w.metric for w in weightings)),
        strip=np.mean([w.strip for w in weightings], 0),
        mean=np.mean([w.mean for w in weightings], 0),
    )
    return Forms(np.concatenate([layer.weight for layer in layers]), joint)


def shared_offers(calibrated: CalibratedModel, layers: Sequence[Layer]) -> list[LayerCandidates]:
    return [LowRank(calibrated, layers, MATRIX, [stacked(calibrated, layers)])]


def find(calibrated: CalibratedModel) -> Proposals:
    for layer in calibrated.layers:
        reason = why_not(layer)
        yield Skip(layer.name, reason) if reason else propose([layer], layer_offers, calibrated, layer)
    for members in siblings(factorizable(calibrated)):
        yield propose(members, shared_offers, calibrated, members)
