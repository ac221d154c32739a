"""`W ≈ [W_dense; W_tt]`: the outputs that matter most stay dense, and the rest are a tensor-train of three cores."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, TypeGuard

import numpy as np
from onnx import TensorProto

from hssvd_onnx.analysis.attention import Path, find_attention
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.analysis.tables_and_cells import Table
from hssvd_onnx.arrays import Array, Shape
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.linalg.spectra import kron_apply
from hssvd_onnx.linalg.tensors import TensorTrain, digits, train_matrix
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.candidates import Candidates, LayerCandidates, Sizes
from hssvd_onnx.passes.factorization import low_rank
from hssvd_onnx.passes.lossy import LossyPass, Proposals, propose
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op

_OPTIONS, _LEAST_SIDE = 10, 16
_STRUCTURED = 0.9
"""The `TensorTrain.concentration` from which `auto` offers a tensor-train."""


class Emit(Protocol):
    """Adds a node, and returns its output."""

    def __call__(
        self, kind: str, *inputs: str | Array | Sequence[int], output: str = "", **attributes: object
    ) -> str: ...


@dataclass(frozen=True)
class TensorTrainSettings:
    alpha: float = 0.25
    """The share of the outputs that stays dense."""
    ranks: Sequence[int] | None = None
    fixed: bool = False
    """Whether each layer gets one option."""
    screens: bool = False
    """Whether it is offered only to weights that show its structure."""


class HybridTrain(LayerCandidates):
    """Of a linear layer, or of a table, whose rows are then the inputs."""

    form, rigid = "htt", True
    layers: tuple[Layer | Table]

    def __init__(
        self, calibrated: CalibratedModel, layer: Layer | Table, settings: TensorTrainSettings, lopsided: bool
    ) -> None:
        self.layers, self._op, self._weighting = (layer,), calibrated.op(layer), calibrated.weighting(layer)
        weight = _weight(layer)
        count = min(round(settings.alpha * len(weight)), len(weight) - 1)
        order = (
            np.argsort(-self._errors(weight), kind="stable") if calibrated.samples and count else np.arange(len(weight))
        )
        self._dense, self._rest = np.sort(order[:count]), np.sort(order[count:])
        self._digits = _digits(len(self._rest), weight.shape[1], isinstance(layer, Table), lopsided)
        train = TensorTrain(weight[self._rest], *self._digits)
        self.ranks, self.drift = np.zeros((0, 2), int), np.zeros(0)
        if settings.screens and train.concentration() < _STRUCTURED:
            return
        self.energy, self.ranks = float(self._errors(weight).sum()), _ranks(train, settings.ranks)
        self.drift = np.array([self._errors(self._lost(weight, x)).sum() for x in train.cores(*self.ranks)])

    def _errors(self, lost: Array) -> Array:
        """Each output's part in the error of losing this much of the weight."""
        w = self._weighting
        pulled = lost / lost.shape[1] if isinstance(self.layers[0], Table) else lost @ w.strip
        return np.asarray(np.einsum("ij,ij->i", kron_apply([w.metric], lost), pulled) / 2)

    def _lost(self, weight: Array, cores: Sequence[Array]) -> Array:
        lost = np.zeros_like(weight)
        lost[self._rest] = weight[self._rest] - train_matrix(cores)[: len(self._rest), : weight.shape[1]]
        return lost

    def ops(self, sizes: Sizes) -> list[Op]:
        op, (rows, columns), (before, after) = self._op, self._digits, self.ranks.T
        bonds, count = [1, before, after, 1], len(self._dense)
        cores = sum(bonds[k] * rows[k] * columns[k] * bonds[k + 1] for k in range(3))
        ops = [
            replace(op, outputs=count, activation="", stored=op.inputs * count + cores + op.outputs * 2 - count),
            *[Op("layout", op.outputs, op.outputs, op.positions, op.positions, op_type="Gather")] * 2,
        ]
        for k in range(3):
            if isinstance(self.layers[0], Table):
                shape, repeats = (bonds[k], rows[k] * bonds[k + 1] * (k > 0)), math.prod(rows[:k])
            else:
                shape = columns[k] * bonds[k + 1], rows[k] * bonds[k]
                repeats = math.prod([*columns[:k], *rows[k + 1 :]])
            positions = op.positions * repeats
            ops.append(Op("product", *shape, positions, positions))
            ops.append(Op("layout", shape[1], shape[1], positions, positions, op_type="Transpose"))
        return ops

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        graph, layer = state.graph, state.layers.get(self.names[0], self.layers[0])
        if refit and not isinstance(layer, Table):
            weight, bias = refit.regressions([layer])[0].refine(layer.weight)
            layer = replace(layer, weight=weight, bias=bias)
        weight = _weight(layer)
        (cores,) = TensorTrain(weight[self._rest], *self._digits).cores(self.ranks[option])

        def op(kind: str, *inputs: str | Array | Sequence[int], output: str = "", **attributes: object) -> str:
            arrays = [x if isinstance(x, str) else np.asarray(x) for x in inputs]
            typed = [x.astype(layer.dtype) if not isinstance(x, str) and x.dtype.kind == "f" else x for x in arrays]
            return graph.emit(kind, typed, f"{layer.name}/{kind}", output, **attributes)

        dense, numbers = weight[self._dense].T, np.arange(math.prod(self._digits[0]))
        leading = op("Shape", layer.input)
        if isinstance(layer, Table):
            ids = op("Mod", op("Cast", op("Reshape", layer.input, [-1]), to=TensorProto.INT64), np.array(len(dense)))
            parts = [*([op("Gather", dense, ids)] if dense.size else []), _looked_up(op, ids, cores)]
        else:
            leading, rows = graph.part(leading, 0, 0, -1), op("Reshape", layer.input, [-1, layer.inputs])
            parts = [*([op("MatMul", rows, dense)] if dense.size else []), _contracted(op, rows, cores)]
            numbers = numbers.reshape(self._digits[0][::-1]).T.ravel()
        places = np.argsort([*self._dense, *self._rest])
        order = np.append(np.arange(len(self._dense)), len(self._dense) + numbers)[places]
        result = op("Gather", op("Concat", *parts, axis=1), order.astype(np.int32), axis=1)
        if not isinstance(layer, Table):
            shift = self._lost(weight, cores) @ self._weighting.mean
            result = op("Add", result, shift if layer.bias is None else layer.bias + shift)
        op("Reshape", result, op("Concat", leading, [len(weight)], axis=0), output=layer.output)


def _contracted(op: Emit, x: str, cores: Sequence[Array]) -> str:
    """`x` meets the last core first, so the outputs' digits come out reversed."""
    done = 1
    for place, core in reversed(list(enumerate(cores))):
        before, row, column, after = core.shape
        matrix = core.transpose(2, 3, 1, 0).reshape(column * after, row * before)
        x, done = op("MatMul", op("Reshape", x, [-1, column * after]), matrix), done * row
        if place:
            x = op("Transpose", op("Reshape", x, [-1, cores[place - 1].shape[2], done, before]), perm=[0, 2, 1, 3])
    return op("Reshape", x, [-1, done])


def _looked_up(op: Emit, ids: str, cores: Sequence[Array]) -> str:
    """Each digit of a row's number picks a slice of one core."""
    x, done, sizes = "", 1, [core.shape[2] for core in cores]
    for place, core in enumerate(cores):
        before, row, column, after = core.shape
        digit = op("Mod", op("Div", ids, np.array(math.prod(sizes[place + 1 :]))), np.array(column))
        slices = op("Gather", core.transpose(2, 0, 1, 3).reshape(column, before, -1), digit)
        x, done = op("Reshape", op("MatMul", x, slices) if x else slices, [-1, done * row, after]), done * row
    return op("Reshape", x, [-1, done])


def _weight(layer: Layer | Table) -> Array:
    return np.asarray(layer.values.T, np.float32) if isinstance(layer, Table) else layer.weight


def _digits(outputs: int, inputs: int, is_table: bool, lopsided: bool) -> tuple[Shape, Shape]:
    """The middle core is applied once for each first input digit and last output digit. `lopsided` makes those few."""
    rows, columns = digits(outputs, padded=True), digits(inputs, padded=is_table)
    if not lopsided:
        return rows[::-1], columns
    least = next(n for n in (2, 3, 1) if inputs % n == 0)
    middle = max(n for n in range(1, math.isqrt(inputs // least // 2) + 1) if inputs // least % n == 0)
    side = max(math.isqrt(outputs // 4), 1)
    return (-(-outputs // (2 * side)), side, 2), (least, middle, inputs // least // middle)


def _ranks(train: TensorTrain, given: Sequence[int] | None) -> Array:
    first, middle, last = train.sizes
    most = np.array([min(first, middle * last), min(last, first * middle)])
    if given:
        return np.asarray(np.minimum([given], most))
    largest = min(most.max(), math.isqrt(first * last))
    ranks = np.minimum(np.unique(np.linspace(1, largest**0.75, _OPTIONS) ** (4 / 3) // 1).astype(int)[:, None], most)
    return np.asarray(np.minimum(ranks, middle * ranks[:, ::-1]))


def _takes(layer: Site, calibrated: CalibratedModel) -> TypeGuard[Layer | Table]:
    if isinstance(layer, Table):
        private = not calibrated.graph.is_shared(layer.nodes[0].inputs[0]) and calibrated.graph.opset >= 10
        return private and layer.outputs >= _LEAST_SIDE
    if not isinstance(layer, Layer) or layer.is_conv or layer.transposed or layer.addend:
        return False
    return min(layer.inputs, layer.outputs) >= _LEAST_SIDE


def _offers(calibrated: CalibratedModel, site: Layer | Table, settings: TensorTrainSettings) -> list[Candidates]:
    shapes = [False] if isinstance(site, Table) or settings.fixed or settings.screens else [False, True]
    return [HybridTrain(calibrated, site, settings, lopsided) for lopsided in shapes]


def find_structured(calibrated: CalibratedModel) -> Proposals:
    """For `auto`. Dense outputs would break up the structure that is looked for, so there are none."""
    for site in calibrated.sites:
        if _takes(site, calibrated):
            yield propose([site], _offers, calibrated, site, TensorTrainSettings(alpha=0, screens=True))


class HypoformerForms(LossyPass):
    """In a model with attention, tensor-trains for its projections and tables, and low rank for other matrices."""

    name = "htt"

    def __init__(self, settings: TensorTrainSettings) -> None:
        self._settings = settings

    def find(self, model: CalibratedModel) -> Proposals:
        blocks = list(find_attention(model.graph, model.trace, model.layers))
        paths = (path for x in blocks for path in (x.query, x.key, x.value, x.output))
        attending = {path.layer for path in paths if isinstance(path, Path)}
        for site in model.sites:
            if not _takes(site, model):
                yield Skip(site.name, f"a tensor-train needs a matrix of its own, of at least {_LEAST_SIDE} a side")
            elif isinstance(site, Table) or not attending or site in attending:
                yield propose([site], _offers, model, site, self._settings)
            elif not self._settings.fixed:
                yield propose([site], low_rank.layer_offers, model, site)
            else:
                yield Skip(site.name, "--ranks are those of attention's tensor-trains")
