"""`W → Cast(float16(W))`: half the file, and the same graph once a runtime has folded the cast."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np
from onnx import TensorProto

from hssvd_onnx.analysis.discontinuities import before_rounding, choosing_rows
from hssvd_onnx.analysis.model import ModelAnalysis, Selection
from hssvd_onnx.analysis.outputs import normalises
from hssvd_onnx.arrays import Feed
from hssvd_onnx.drift.rounding import relative_change
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import (
    LINEAR,
    RESHAPING,
    SQUASHING,
    WEIGHT_INPUTS,
)
from hssvd_onnx.graph.runtime import Session, describe
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass, Rewritten

_log = logging.getLogger(__name__)

ROUNDING = 0.005
"""The relative change in an output that float16 weights may cause."""
_MARGIN = 5
"""Real inputs can move an output this many times further than made-up ones do."""
_SHARES = 1, 0.9, 0.6
"""Of the values to try, largest weights first: a small weight adds as much error as a large one."""
_LEAST_VALUES = 256
_AFFINE = RESHAPING | {"Add", "Sub", "Identity", "Transpose", "Concat"}
_RANGE = 2.0**-14, 65504
"""Of float16's normal numbers."""


class StoreFloat16(ExactPass):
    """Store weights as float16, as far as that leaves the outputs alone. Its results name weights, not layers."""

    name = "store_float16"

    def __init__(self, has_data: bool = False, scales: bool = True) -> None:
        """With `scales`, a weight outside float16's range gets a scale for each channel, which adds parameters."""
        self._has_data, self._scales = has_data, scales

    def find(self, model: ModelAnalysis) -> Edits:
        """The largest weights come first."""
        graph = model.graph
        rounded, first = before_rounding(graph), set() if self._has_data else reading_raw_inputs(graph)
        for name, value in sorted(graph.tensors.items(), key=lambda item: -item[1].size) if graph.opset >= 7 else ():
            is_large = value.dtype == np.float32 and value.ndim > 1 and value.size >= _LEAST_VALUES
            if not is_large or (axis := _channel_axis(graph, name, model.selection)) is None:
                continue
            if name in rounded:
                yield Skip(name, "its values reach a Ceil, Floor or Round")
            elif name in first:
                yield Skip(name, "it reads the raw inputs, and there are no samples to check that on")
            elif not np.isfinite(value).all():
                yield Skip(name, "it is not finite")
            else:
                yield Match([name], partial(_halve, graph, name, axis, self._scales))

    def apply(self, model: ModelAnalysis, before: Session, samples: Sequence[Feed]) -> Rewritten:
        """If all the weights together move the outputs too far, only the largest are tried."""
        found = list(self.find(model))
        skipped = {x.layer: x.reason for x in found if isinstance(x, Skip)}
        if not (names := [x.layers[0] for x in found if isinstance(x, Match)]):
            return Rewritten(model.graph, [], skipped, [])
        sizes = np.cumsum([model.graph.tensors[name].size for name in names])
        # One session at a time, and none that folds the casts into another copy of the weights.
        before.rest()
        # Both models pick the same rows, since the least rounding may tip a choice either way.
        chosen = choosing_rows(model.graph, model.trace, [layer.nodes[0] for layer in model.layers])
        results = list(map(Session(model.graph, [*model.graph.outputs, *chosen], optimize=False), samples))
        samples = [feed | {name: x[name] for name in chosen} for feed, x in zip(samples, results, strict=True)]
        answers = {id(feed): {x: y[x] for x in model.graph.outputs} for feed, y in zip(samples, results, strict=True)}
        given = {name: describe(name, [feed[name] for feed in samples]) for name in chosen}
        for count in dict.fromkeys(np.searchsorted(sizes, np.multiply(_SHARES, sizes[-1])) + 1):
            graph = self.convert(model, names[:count])
            change = relative_change(lambda feed: answers[id(feed)], Session(graph, None, given, False), samples)
            _log.info("%d of %d weights in float16 move the outputs by %.2g of their size", count, len(names), change)
            if change < (ROUNDING if self._has_data else ROUNDING / _MARGIN):
                return Rewritten(graph, names[:count], skipped, names[count:])
        return Rewritten(model.graph, [], skipped, names, is_undone=True)

    def convert(self, model: ModelAnalysis, names: Sequence[str]) -> Graph:
        """A copy with these weights in float16, unchecked."""
        twin = model.with_copied_graph()
        for found in list(self.find(twin)):
            if isinstance(found, Match) and found.layers[0] in names:
                found.apply()
        return twin.graph


def reading_raw_inputs(graph: Graph) -> set[str]:
    """The weights of the first layers. One with a scaler folded in cancels large numbers, as only real inputs show.

    `raw` tensors have passed no layer, and `linear` ones nothing but layers, as between two factors.
    """
    raw, linear, weights = {value.name for value in graph.inputs}, set[str](), set[str]()
    for node in graph.nodes:
        if node.op in WEIGHT_INPUTS and node.op != "Gather":
            if node.inputs[0] in raw or node.inputs[0] in linear:
                makers = graph.upstream(filter(graph.is_constant, node.reads))
                weights.update(*(x.reads for x in (node, *makers)))
                linear.update(node.outputs if node.op in LINEAR else ())
        elif raw.intersection(node.reads[:1] if node.op == "Gather" else node.reads):
            if node.op not in (*SQUASHING, "Tanh", "Shape") and not normalises(graph, node):
                raw.update(node.outputs)
        elif node.op in _AFFINE and all(name in linear or graph.is_constant(name) for name in node.reads):
            linear.update(node.outputs if linear.intersection(node.reads) else ())
    return weights


def _halve(graph: Graph, name: str, axis: int, scales: bool) -> None:
    """With a channel outside float16's range, it gets a power of two for each channel, or without `scales` stays."""
    value = graph.tensors[name]
    peaks = np.abs(value).max(tuple(a for a in range(value.ndim) if a != axis % value.ndim), keepdims=True)
    if peaks.max() < _RANGE[1] and peaks[peaks > 0].min(initial=1) > _RANGE[0]:
        graph.emit("Cast", [value.astype(np.float16)], f"{name}.float16", name, to=TensorProto.FLOAT)
    elif scales:
        powers = np.ldexp(np.float32(1), np.frexp(peaks)[1].clip(-126, 127))
        cast = graph.emit("Cast", [(value / powers).astype(np.float16)], f"{name}.float16", to=TensorProto.FLOAT)
        graph.emit("Mul", [cast, powers], f"{name}.scale", name)


def has_float16_weights(graph: Graph) -> bool:
    """Whether most of a model's values are stored in 16 bits behind a `Cast`."""
    cast = (
        v for name, v in graph.tensors.items() if v.itemsize == 2 and {x.op for x in graph.readers(name)} == {"Cast"}
    )
    return 2 * sum(value.size for value in cast) > sum(value.size for value in graph.tensors.values())


def _channel_axis(graph: Graph, name: str, selection: Selection) -> int | None:
    """The axis of a tensor's output channels, if all its readers use it as a weight or an embedding table."""
    axes = [_use(graph, node, name, selection) for node in graph.readers(name)]
    return axes[0] if axes and None not in axes and name not in graph.outputs else None


def _use(graph: Graph, node: Node, name: str, selection: Selection) -> int | None:
    if node.op in ("Identity", "Transpose"):
        axis = _channel_axis(graph, node.output, selection)
        order = node.attributes.get("perm") or [1, 0]
        return axis if axis is None or node.op == "Identity" else int(order[axis])
    if node.op in ("MatMul", "Reshape") and graph.is_constant(node.output):  # a factor that a weight is rebuilt from
        return 0
    places = {index for index, read in enumerate(node.inputs) if read == name}
    if not places or not places <= set(WEIGHT_INPUTS.get(node.op, ())) or not selection.allows(graph, node.name):
        return None
    if node.op == "Gather":
        return 0 if not node.attributes.get("axis") and not graph.is_constant(node.inputs[1]) else None
    if node.op == "MatMul" or (node.op == "Gemm" and not node.attributes.get("transB")):
        return -1
    return 0 if node.op in ("Conv", "Gemm") else 1
