"""`W → Cast(float16(W))`: half the file, and the same graph once a runtime has folded the cast."""

import numpy as np
from onnx import TensorProto

from hssvd_onnx.analysis.discontinuities import before_rounding
from hssvd_onnx.analysis.model import Selection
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
from hssvd_onnx.graph.runtime import Session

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


def with_float16_weights(
    graph: Graph, selection: Selection, samples: list[Feed], real: bool, scales: bool = True
) -> Graph | None:
    """A copy with float16 weights, or `None` if even the largest alone move the outputs on the samples too far."""
    stepped, axes = before_rounding(graph) | (set() if real else _reading_raw_inputs(graph)), {}
    for name, value in graph.tensors.items() if graph.opset >= 7 else ():
        is_large = value.dtype == np.float32 and value.ndim > 1 and value.size >= _LEAST_VALUES and name not in stepped
        if is_large and (axis := _channel_axis(graph, name, selection)) is not None and np.isfinite(value).all():
            axes[name] = axis
    if not axes:
        return graph
    names = sorted(axes, key=lambda name: -graph.tensors[name].size)
    sizes = np.cumsum([graph.tensors[name].size for name in names])
    # One session at a time, and none that folds the casts into another copy of the weights.
    answers = dict(zip(map(id, samples), map(Session(graph, optimize=False), samples), strict=True))
    for count in dict.fromkeys(np.searchsorted(sizes, np.multiply(_SHARES, sizes[-1])) + 1):
        result = graph.copy()
        for name in names[:count]:
            _halve(result, name, axes[name], scales)
        change = relative_change(lambda feed: answers[id(feed)], Session(result, optimize=False), samples)
        if change < (ROUNDING if real else ROUNDING / _MARGIN):
            return result
    return None


def _reading_raw_inputs(graph: Graph) -> set[str]:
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
