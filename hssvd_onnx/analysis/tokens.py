"""The part of a transformer that would run on any number of tokens, found by following the token axis."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hssvd_onnx.analysis.attention import Attention, find_attention
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Shape
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import ELEMENTWISE, NORMALISING, RESHAPING, SELECTING, SHAPE_ONLY

Axes = frozenset[int]
"""Counted from the end."""
_MOST_SPECIAL = 8


@dataclass(frozen=True)
class Cut:
    """The residual stream just after an attention block."""

    tensor: str
    softmax: Node
    axis: int
    """That of the tokens. The other of the first two is the batch."""


@dataclass(frozen=True)
class TokenRegion:
    """A segment is what runs between one cut and the next, and has that cut's place in `cuts`."""

    cuts: Sequence[Cut]
    count: int
    axes: Mapping[str, Axes]
    segments: Mapping[Node, int]
    exits: Sequence[tuple[Node, str, int]]
    """The nodes that need all tokens, each with the tensor that it reads and that tensor's segment."""
    special: int
    """How many leading tokens are read by their index, such as a class token."""


def find_cuts(model: ModelAnalysis) -> list[Cut]:
    blocks = find_attention(model.graph, model.trace, [*model.layers, *model.frozen])
    return [cut for attention in blocks if (cut := _cut_after(model, attention))]


def _cut_after(model: ModelAnalysis, attention: Attention) -> Cut | None:
    graph, shapes, name = model.graph, model.trace.shapes, attention.context.output
    queries, keys = shapes[attention.softmax.output][-2:]
    while len(readers := [node for node in graph.readers(name) if node.op not in SHAPE_ONLY]) == 1:
        name, live = readers[0].output, [x for x in readers[0].reads if x in model.trace.live]
        if readers[0].op == "Add" and len(live) == 2:
            shape = shapes[name]
            is_stream = queries == keys and len(shape) == 3 and keys in shape[:2] and name not in graph.outputs
            return Cut(name, attention.softmax, -2 if shape[1] == keys else -3) if is_stream else None
    return None


def token_region(model: ModelAnalysis, cuts: Sequence[Cut]) -> TokenRegion:
    """All that follows the first cut and treats its tokens alike. Cuts that it doesn't reach are left out."""
    graph, first = model.graph, cuts[0]
    by_tensor, reached = {cut.tensor: cut for cut in cuts}, [first]
    softmaxes = {x.softmax for x in find_attention(graph, model.trace, [])}
    axes, segment_of = {first.tensor: frozenset({first.axis})}, {first.tensor: 0}
    segments, exits, special = dict[Node, int](), list[tuple[Node, str, int]](), 0
    for node in model.ops:
        if not (carrying := [name for name in node.reads if name in axes]):
            continue
        segment, others = max(segment_of[name] for name in carrying), {segment_of[name] for name in carrying}
        result = _axes_after(model, node, axes, node in softmaxes) if len(others) == 1 else None
        if result is None:
            leading = _leading_tokens(model, node, axes)
            special = max(special, leading)
            if not (leading and node.op == "Gather"):  # the special tokens stay where they are
                exits += [(node, name, segment_of[name]) for name in carrying]
            continue
        segments[node] = segment
        for name in (name for name in node.outputs if name in model.trace.shapes):
            axes[name], segment_of[name] = result, segment
        cut = by_tensor.get(node.output)
        if cut and result == {cut.axis} and segments.get(cut.softmax) == segment == len(reached) - 1:
            reached.append(cut)
            segment_of[cut.tensor] = segment + 1
    return TokenRegion(reached, model.trace.shapes[first.tensor][first.axis], axes, segments, exits, special)


def _leading_tokens(model: ModelAnalysis, node: Node, axes: Mapping[str, Axes]) -> int:
    """How many tokens at the start a Gather or Slice tells apart from the rest."""
    if node.op not in ("Gather", "Slice") or node.inputs[0] not in axes:
        return 0
    count = model.trace.shapes[node.inputs[0]][min(axes[node.inputs[0]])]
    bounds = [model.graph.constant(name) for name in node.inputs[1:3]]
    if not bounds or any(x is None for x in bounds):
        return 0
    places = np.concatenate([np.ravel(np.asarray(x)) for x in bounds])
    places = places + 1 if node.op == "Gather" else places[places < count]
    return (
        int(places.max())
        if len(places) and places.min() >= (node.op == "Gather") and places.max() <= _MOST_SPECIAL
        else 0
    )


def _axes_after(model: ModelAnalysis, node: Node, axes: Mapping[str, Axes], is_attention: bool) -> Axes | None:
    """The token axes of a node's outputs, or `None` if it needs the tokens to be as they were."""
    shapes, none = model.trace.shapes, frozenset[int]()
    own, before, after = axes.get(node.inputs[0], none), shapes.get(node.inputs[0], ()), shapes.get(node.output, ())
    if node.op in ELEMENTWISE or node.op in ("Where", "Dropout"):
        result = none.union(*(axes.get(name, none) for name in node.reads))
        spans = ((name, axis) for name in node.reads for axis in result if _size(shapes[name], axis) > 1)
        return result if all(axis in axes.get(name, none) for name, axis in spans) else None
    if node.op == "MatMul":
        right = axes.get(node.inputs[1], none)
        is_paired = (-1 in own) == (-2 in right) and (own | right) <= {-1, -2}
        if not right and len(shapes[node.inputs[1]]) == 2:
            return own if -1 not in own else None
        return ((own & {-2}) | (right & {-1}) or None) if is_paired else None
    if not own or not axes.keys().isdisjoint(node.reads[1:]):
        return None
    if node.op == "Gemm":
        has_rows = _size(shapes.get(node.input(2), ()), -2) > 1
        return own if own == {-2} and not (has_rows or node.attributes.get("transA")) else None
    if node.op == "Softmax":
        return own if is_attention and own == {-1, -2} else None
    if node.op in NORMALISING:
        return own if node.attributes.get("axis", -1) in (-1, len(before) - 1) and -1 not in own else None
    if node.op == "ReduceMean":
        return own if after == (*before[:-1], 1) and -1 not in own else None
    if node.op == "Transpose":
        order = node.attributes.get("perm", list(range(len(before)))[::-1])
        return frozenset(order.index(len(before) + axis) - len(order) for axis in own)
    if node.op in RESHAPING:
        moved = [_reshaped_axis(before, after, axis) for axis in own]
        return None if None in moved else frozenset(axis for axis in moved if axis)
    if node.op in SELECTING:
        return _selected_axes(model, node, own)
    return None


def _size(shape: Shape, axis: int) -> int:
    return shape[axis] if len(shape) >= -axis else 1


def _reshaped_axis(before: Shape, after: Shape, axis: int) -> int | None:
    """The axis that has the same size and the same number of values behind it."""
    behind = math.prod(before[axis:])
    fitting = (x for x in range(-len(after), 0) if after[x] == before[axis] and math.prod(after[x:]) == behind)
    return next(fitting, None)


def _selected_axes(model: ModelAnalysis, node: Node, own: Axes) -> Axes | None:
    rank = len(model.trace.shapes[node.inputs[0]])
    along = model.graph.constant(node.input(3)) if node.op == "Slice" else np.array(node.attributes.get("axis", 0))
    if along is None or not own.isdisjoint((along.ravel() % rank - rank).tolist()):
        return None
    added = len(model.trace.shapes[node.output]) - rank  # a Gather replaces its axis by those of its indices
    return frozenset(axis - added if axis < along.ravel()[0] % rank - rank else axis for axis in own)
