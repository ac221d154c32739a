"""`Transpose(Squeeze(Slice(x))) → Reshape(x)`, or one gather: the nodes that exporters leave around a cell's states."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.movement import move, moved_inputs, numbered
from hssvd_onnx.arrays import Array, Feed, Shape
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import DECIDING, PRODUCTS, SQUASHING, VIEWS
from hssvd_onnx.graph.trace import inferred_shapes
from hssvd_onnx.passes.base import Match
from hssvd_onnx.passes.exact.base import Edits, ExactPass

_NODE_PRICES = {"Slice": 7, "Split": 6, "Gather": 6, "Pad": 4, "Concat": 3, "Transpose": 3, "GatherElements": 3}
"""On onnxruntime, for a few hundred values, where a Reshape costs one."""
_MOST_GATHERED = 2048
"""Beyond this many values, copying them one by one costs more than the nodes that it replaces."""


class SimplifyLayout(ExactPass):
    """Replace runs of nodes that only move values by fewer, where all their shapes are fixed."""

    name = "simplify_layout"

    def find(self, model: ModelAnalysis) -> Edits:
        graph, trace = model.graph, model.trace
        movers = {node: inputs for node in model.ops if (inputs := _inputs(model, node))}
        names = [name for node, inputs in movers.items() for name in (*inputs, *node.outputs) if name in trace.shapes]
        inferred = inferred_shapes(graph, list(dict.fromkeys(names))) if names else {}
        movers = {x: inputs for x, inputs in movers.items() if all(inferred[i] == trace.shapes[i] for i in inputs)}
        rewriter = _Rewriter(model, movers)
        for node in movers:
            for name in node.outputs:
                if name in graph.outputs or not set(graph.readers(name)) <= movers.keys():
                    yield from rewriter.shorten(name)


def _inputs(model: ModelAnalysis, node: Node) -> tuple[str, ...]:
    """A Concat that a product reads is its layer's own, and tells pruning where each part is."""
    graph, inputs = model.graph, moved_inputs(model.trace, node)
    if node.op == "Concat" and len(inputs) > 1 and any(x.op in PRODUCTS for x in graph.readers(node.output)):
        return ()
    is_fixed = all(graph.is_constant(name) for name in node.inputs[len(inputs) :] if name)
    return inputs if is_fixed and model.allows(node.name) else ()


def _price(ops: Sequence[str]) -> int:
    return sum(1 if op in VIEWS else _NODE_PRICES.get(op, 0) for op in ops)


class _Rewriter:
    """Every value of a tensor that some mover reads has a number, which shows where it ends up."""

    def __init__(self, model: ModelAnalysis, movers: Mapping[Node, tuple[str, ...]]) -> None:
        self._graph, self._shapes = model.graph, model.trace.shapes
        self._gathers = model.capabilities.is_this_machine and model.graph.opset >= 11
        self._numbers: Feed = {}
        self._sources: dict[str, set[str]] = {}
        self._first: dict[str, str] = {}
        """For each tensor, the earliest with the same values in the same order."""
        self._flat: dict[str, str] = {}
        self._moved = {name for node in movers for name in node.outputs}
        count = 1
        for node, inputs in movers.items():
            for name in (name for name in dict.fromkeys(inputs) if name not in self._numbers):
                self._numbers[name], self._sources[name] = numbered(self._shapes[name], count), {name}
                count += self._numbers[name].size
            if count >= 2**24:  # where float32 stops counting exactly
                self._moved = set()
                return
            for name, numbers in move(self._graph, model.trace, node, {x: self._numbers[x] for x in inputs}).items():
                self._numbers[name], self._sources[name] = numbers, set().union(*(self._sources[x] for x in inputs))
                if np.array_equal(numbers.ravel(), self._numbers[inputs[0]].ravel()):
                    self._first[name] = self._first.get(inputs[0], inputs[0])

    def shorten(self, name: str) -> Edits:
        graph = self._graph
        if name not in self._moved or name not in graph.producers:
            return
        shape, first = self._shapes[name], self._first.get(name)
        ways = []
        if first and first in (*graph.producers, *(value.name for value in graph.inputs)):
            ways.append((first, ["Reshape"] * (self._shapes[first] != shape), partial(self._view, name, first)))
        if self._gathers and self._numbers[name].size <= _MOST_GATHERED and (parts := self._parts(name)):
            joins = len(parts) > 1 or not self._numbers[name].all()
            reshapes = sum(not _is_row(self._shapes[x]) and x not in self._flat for x in parts) + (not _is_row(shape))
            ways.append(
                ("", ["GatherElements", *["Concat"] * joins, *["Reshape"] * reshapes], partial(self._gather, name))
            )
        gains = [_price([x.op for x in self._freed(name, kept)]) - _price(ops) for kept, ops, _ in ways]
        if gains and max(gains) > 0:
            yield Match([graph.producers[name].name], ways[int(np.argmax(gains))][2])

    def _parts(self, name: str) -> list[str]:
        """The tensors that its values come from, as far as all of those are small."""
        numbers = self._numbers[name]
        parts = [x for x in sorted(self._sources[name]) if np.isin(self._numbers[x], numbers).any()]
        is_there = all(x in self._graph.producers or self._graph.readers(x) for x in parts)
        return parts if is_there and sum(self._numbers[x].size for x in parts) <= 4 * _MOST_GATHERED else []

    def _freed(self, name: str, kept: str) -> list[Node]:
        """The movers that only this tensor needs, back to the tensor `kept`."""
        graph = self._graph
        nodes = [x for x in graph.upstream([name], {kept, *self._sources[name]}) if x.output in self._moved]
        freed: list[Node] = []
        for node in reversed(nodes):
            others = [x for x in node.outputs if x != name]
            if all(x not in graph.outputs and set(graph.readers(x)) <= set(freed) for x in others):
                freed.append(node)
        return freed

    def _replace(self, name: str, source: str, shape: Shape) -> None:
        """Tensors that are seen from outside, or that may be judged, keep their names."""
        graph, readers = self._graph, self._graph.readers(name)
        if len(graph.producers[name].outputs) > 1:
            writer = graph.producers[name]
            graph.remove(writer)
            graph.add(writer.edited(outputs=[graph.fresh(x) if x == name else x for x in writer.outputs]))
        if shape != self._shapes[name]:
            graph.emit("Reshape", [source, np.array(self._shapes[name], np.int64)], f"{name}/reshape", name)
        else:
            graph.emit("Identity", [source], f"{name}/copy", name)
            if all(name in x.inputs and x.op not in SQUASHING | DECIDING for x in readers):
                graph.rewire(readers, name, source)
        graph.prune()

    def _view(self, name: str, first: str) -> None:
        self._replace(name, first, self._shapes[first])

    def _gather(self, name: str) -> None:
        graph, parts, wanted = self._graph, self._parts(name), self._numbers[name].ravel()
        for part in (x for x in parts if not _is_row(self._shapes[x]) and self._flat.get(x) not in graph.producers):
            self._flat[part] = graph.emit("Reshape", [part, np.array([1, -1])], f"{part}/flat")
        rows: list[str | Array] = [self._flat.get(part, part) for part in parts]
        numbers = [self._numbers[part].ravel() for part in parts]
        if not wanted.all():
            rows, numbers = [*rows, np.zeros((1, 1), np.float32)], [*numbers, np.zeros(1, np.float32)]
        source = rows[0] if len(rows) == 1 else graph.emit("Concat", rows, f"{name}/parts", axis=1)
        order = np.argsort(given := np.concatenate(numbers))
        places = order[np.searchsorted(given, wanted, sorter=order)].astype(np.int32)[None]
        self._replace(name, graph.emit("GatherElements", [source, places], f"{name}/gather", axis=1), places.shape)


def _is_row(shape: Shape) -> bool:
    return len(shape) == 2 and shape[0] == 1
