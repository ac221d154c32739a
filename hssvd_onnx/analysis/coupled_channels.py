"""Channels that are tied across layers by residual sums, gates, Concat, Split or a shuffle.

Every channel that a layer writes gets a number, which is followed forwards. Numbers that meet in a sum or a product are
one channel. Channels that pass through the same tensors make a group.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from hssvd_onnx.analysis.channel_groups import channel_axis, is_channelwise, spans
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import RESHAPING, SHAPE_ONLY


@dataclass(frozen=True)
class Flow:
    """Where the channels of a whole graph go."""

    axes: Mapping[str, int]
    """For each tensor that is followed, the axis of its channels, counted from the end."""
    picks: Mapping[str, tuple[str, Array]]
    """For the result of a Split, a Slice or a shuffle, the tensor that it takes channels from, and which ones."""


@dataclass(frozen=True, eq=False)
class CoupledGroup:
    places: Mapping[str, Array]
    """For each tensor, `[copies, width]`: where the channels are in it. A Concat may hold them more than once."""
    writers: Sequence[Layer]
    readers: Sequence[Layer]
    between: Sequence[Node]
    flow: Flow

    @property
    def width(self) -> int:
        return int(next(iter(self.places.values())).shape[1])


def find_coupled_groups(model: ModelAnalysis) -> Iterator[CoupledGroup]:
    walk = _Walk(model)
    ends = np.concatenate(walk.ties, 1)
    ties = coo_array((np.ones(ends.shape[1]), tuple(ends)), shape=(walk.count, walk.count))
    channel_of = connected_components(ties, directed=False)[1]
    places: dict[int, list[tuple[str, int]]] = defaultdict(list)
    for name, numbers in walk.numbers.items():
        for place, channel in enumerate(channel_of[numbers].tolist()):
            places[channel].append((name, place))
    places.pop(int(channel_of[_FIXED]), None)
    alike = defaultdict(list)
    for found in places.values():
        names, indices = zip(*found, strict=True)
        alike[names].append(indices)
    for names, rows in alike.items():
        table, tensors = np.array(rows).T, np.array(names)
        own = {name: table[tensors == name] for name in dict.fromkeys(names)}
        writers = [layer for layer in walk.plain.values() if layer.output in own and not layer.addend]
        readers = [layer for layer in walk.plain.values() if layer.input in own]
        between = [node for node in walk.between if not own.keys().isdisjoint((*node.reads, *node.outputs))]
        if readers:
            yield CoupledGroup(own, writers, readers, between, Flow(walk.axes, walk.picks))


_FIXED = 0
"""The number to which all channels that must stay are tied."""


class _Walk:
    def __init__(self, model: ModelAnalysis) -> None:
        self._graph, self._trace, self._shapes = model.graph, model.trace, model.trace.shapes
        usable = (x for x in model.layers if x.groups == 1 and not (x.is_separate or x.transposed or x.addend))
        self.plain = {layer.nodes[0]: layer for layer in usable}
        self.numbers: dict[str, Array] = {}
        self.axes: dict[str, int] = {}
        self.picks: dict[str, tuple[str, Array]] = {}
        self.between: list[Node] = []
        self.ties, self.count = [np.zeros((2, 1), int)], 1
        barred, passed = {layer.nodes[0] for layer in model.frozen}, set[Node]()
        for node in model.ops:
            followed = [name for name in node.reads if name in self.numbers]
            if layer := self.plain.get(node):
                self._write(layer)
            elif node in passed or not followed:
                continue
            elif shuffle := self._shuffle(node):
                passed.update(shuffle)
                self.between.append(shuffle[-1])
            elif node not in barred and self._follow(node, followed):
                self.between.append(node)
            elif node.op not in SHAPE_ONLY:
                self._fix(followed)
        self._fix([name for name in self._graph.outputs if name in self.numbers])

    def _write(self, layer: Layer) -> None:
        axis = channel_axis(layer, self._trace)
        if self.axes.get(layer.input, axis) != axis:
            self._fix([layer.input])
        self._set(layer.output, np.arange(self.count, self.count + layer.outputs), axis)
        self.count += layer.outputs

    def _set(self, name: str, numbers: Array, axis: int) -> None:
        self.numbers[name], self.axes[name] = numbers, axis

    def _fix(self, names: Sequence[str]) -> None:
        self.ties += [np.stack([self.numbers[x], np.full_like(self.numbers[x], _FIXED)]) for x in names]

    def _follow(self, node: Node, followed: Sequence[str]) -> bool:
        """Number a node's outputs, if it can do with fewer channels."""
        first, shapes = followed[0], self._shapes
        numbers, axis = self.numbers[first], self.axes[first]
        if any(self.axes[name] != axis for name in followed) or node.output not in shapes:
            return False
        rank = len(shapes[first])
        if node.op == "Concat":
            if node.attributes["axis"] % rank - rank != axis:
                return False
            parts = (self.numbers.get(x, np.full(shapes[x][axis], _FIXED)) for x in node.inputs)
            self._set(node.output, np.concatenate(list(parts)), axis)
        elif node.op in ("Split", "Slice"):
            return self._select(node, first)
        elif (kept := self._kept_axis(node, first)) is not None:
            self._set(node.output, numbers, kept)
        elif is_channelwise(self._graph, self._trace, node, axis, len(numbers)):
            operands = [name for name in node.reads if name in self._trace.live and spans(shapes[name], axis)]
            if operands != list(followed):
                return False
            self.ties += [np.stack([numbers, self.numbers[name]]) for name in followed[1:]]
            self._set(node.output, numbers, axis)
        else:
            return False
        return True

    def _kept_axis(self, node: Node, name: str) -> int | None:
        """Where the channels end up, if a node only resizes or pools a map, or reshapes a pooled one."""
        before, after, axis = self._shapes[name], self._shapes[node.output], self.axes[name]
        if name != node.inputs[0] or len(before) + axis != 1 or after[:2] != before[:2]:
            return None
        if node.op in RESHAPING:
            return 1 - len(after) if math.prod(before[2:]) == math.prod(after[2:]) == 1 else None
        is_scaled = node.op == "Resize" and not node.input(3)
        if node.op == "ReduceMean" and math.prod(after[2:]) == 1:
            axes = self._graph.constant(node.inputs[1]) if node.input(1) else node.attributes.get("axes", [1])
            return 1 - len(after) if axes is not None and (np.asarray(axes) % len(before)).min() > 1 else None
        return axis if is_scaled else None

    def _select(self, node: Node, name: str) -> bool:
        before, axis, start = self._shapes[name], self.axes[name], 0
        outputs = [self._shapes.get(output) for output in node.outputs]
        if name != node.inputs[0] or not self._trace.live.isdisjoint(node.reads[1:]):
            return False
        if any(not x or x[axis] == before[axis] or np.not_equal(x, before).sum() > 1 for x in outputs):
            return False
        if node.op == "Slice":
            bounds = [self._trace.values.get(x) for x in node.inputs[1:]]
            if not bounds or any(x is None or x.size > 1 for x in bounds) or (len(bounds) > 3 and bounds[3] != 1):
                return False
            start = int(np.asarray(bounds[0]).item()) % before[axis]
        for output in node.outputs:
            self._pick(output, name, np.arange(start, start := start + self._shapes[output][axis]))
        return True

    def _pick(self, output: str, source: str, places: Array) -> None:
        self.picks[output] = source, places
        self._set(output, self.numbers[source][places], self.axes[source])

    def _shuffle(self, node: Node) -> list[Node]:
        """The Reshape, Transpose and Reshape that interleave a map's groups of channels."""
        swap = self._graph.only_reader(node.output) if node.op == "Reshape" else None
        back = self._graph.only_reader(swap.output) if swap and swap.op == "Transpose" else None
        if not (swap and back and back.op == "Reshape" and self.axes.get(node.inputs[0]) == -3):
            return []
        before, grouped = self._shapes[node.inputs[0]], self._shapes[node.output]
        is_shuffle = swap.attributes.get("perm") == [0, 2, 1, 3, 4] and grouped[3:] == before[2:]
        if not is_shuffle or grouped[0] != before[0] or self._shapes[back.output] != before:
            return []
        self._pick(back.output, node.inputs[0], np.arange(before[1]).reshape(grouped[1:3]).T.ravel())
        return [node, swap, back]
