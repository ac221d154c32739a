"""One step of an LSTM or GRU that is spelled out in products and gates, however the exporter arranged those.

LSTM: `c′ = σ(f)·c + σ(i)·tanh(g)` and `h′ = σ(o)·tanh(c′)`.
GRU: `h′ = σ(z)·h + (1 − σ(z))·tanh(n + σ(r)·m)`, or with `m` computed from `σ(r)·h` and added as it is.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.constants import UFUNCS
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node

_MOST_NODES = 4
"""In a GRU's blend of its state and its candidate."""


@dataclass(frozen=True)
class Gate:
    """`activation(Σ weight · source + bias)`."""

    weights: Mapping[str, Array]
    """By the tensor that each multiplies: `[units, channels]`."""
    bias: Array
    activation: str = ""

    def __add__(self, other: "Gate") -> "Gate":
        weights = {x: self.weights.get(x, 0) + other.weights.get(x, 0) for x in {**self.weights, **other.weights}}
        return Gate({name: np.asarray(weight) for name, weight in weights.items()}, self.bias + other.bias)

    def __neg__(self) -> "Gate":
        return Gate({name: -weight for name, weight in self.weights.items()}, -self.bias, self.activation)

    def rows(self, some: slice) -> "Gate":
        return Gate({name: weight[some] for name, weight in self.weights.items()}, self.bias[some], self.activation)


@dataclass(frozen=True, eq=False)
class Step:
    op: str
    """LSTM or GRU."""
    gates: Sequence[Gate]
    """In ONNX's order: i, o, f and g, or z, r, n and m."""
    hidden: str
    """The tensor `h′`."""
    memory: tuple[str, str]
    """The tensors `c` and `c′`. A GRU has `h` and `h′` here."""
    resets_first: bool = False
    """Whether a GRU's `m` reads `σ(r)·h`. Its weight is listed under `h` all the same."""
    layers: tuple[Layer, ...] = ()
    nodes: tuple[Node, ...] = ()

    @property
    def width(self) -> int:
        return len(self.gates[0].bias)

    @property
    def sources(self) -> dict[str, int]:
        """The tensors that its gates read, each with its number of channels."""
        return {name: weight.shape[1] for gate in self.gates for name, weight in gate.weights.items()}

    @property
    def is_fused(self) -> bool:
        """Whether it has the fewest products that it can, and no other node that depends on its width."""
        products = {node for layer in self.layers for node in layer.nodes}
        others = [node for node in self.nodes if node not in products]
        has_constants = any(node.op == "Slice" or "split" in node.attributes for node in others)
        has_sizes = any(node.op == "Split" and node.input(1) for node in others)
        is_least = (len(self.layers), len(others)) == ((1, 10) if self.op == "LSTM" else (3, 8))
        return is_least and not (has_constants or has_sizes or any(layer.addend for layer in self.layers))


def find_steps(graph: Graph, layers: Sequence[Layer], values: Mapping[str, Array]) -> Iterator[Step]:
    """Those that are made of these layers, and whose inner tensors nothing else reads. `values` has computed sizes."""
    nodes = graph.nodes
    if not {"Sigmoid", "Tanh"} <= {node.op for node in nodes}:
        return
    matcher = _Matcher(graph, layers, values)
    for node in nodes:
        step = matcher.lstm(node) if node.op == "Mul" else matcher.gru(node) if node.op in ("Add", "Sub") else None
        if not step or len({len(gate.bias) for gate in step.gates}) > 1:
            continue
        inside = graph.upstream([step.hidden], {*step.sources, step.memory[0]})
        inside = [x for x in inside if not graph.is_constant(x.output) and not _counts(graph, x, inside)]
        inner = {name for x in inside for name in x.outputs} - {step.hidden, step.memory[1]}
        readers = {x for name in inner for x in graph.readers(name) if x.op != "Shape"}
        if inner.isdisjoint(graph.outputs) and readers <= set(inside):
            yield replace(step, layers=tuple(x for x in layers if x.nodes[0] in inside), nodes=tuple(inside))


def _counts(graph: Graph, node: Node, inside: Sequence[Node]) -> bool:
    """Whether a node only works out a size, as those of PyTorch's `chunk` do."""
    makers = (graph.producers.get(name) for name in node.reads if not graph.is_constant(name))
    return node.op == "Shape" or all(x in inside and x is not None and _counts(graph, x, inside) for x in makers)


class _Matcher:
    def __init__(self, graph: Graph, layers: Sequence[Layer], values: Mapping[str, Array]) -> None:
        self._graph, self._values = graph, values
        plain = (x for x in layers if not (x.is_conv or x.transposed) and x.dtype == np.float32)
        self._layers = {layer.output: layer for layer in plain}
        self._gates: dict[str, Gate | None] = {}

    def lstm(self, product: Node) -> Step | None:
        for gate, squashed in permutations(product.inputs):
            if not ((tanh := self._operands(squashed, "Tanh")) and (o := self._gate(gate, "Sigmoid"))):
                continue
            for kept, written in _orders(self._operands(tanh[0], "Add")):
                for (forget, memory), (opened, new) in (
                    (a, b)
                    for a in _orders(self._operands(kept, "Mul"))
                    for b in _orders(self._operands(written, "Mul"))
                ):
                    f, i, g = self._gate(forget, "Sigmoid"), self._gate(opened, "Sigmoid"), self._gate(new, "Tanh")
                    if f and i and g:
                        return Step("LSTM", [i, o, f, g], product.output, (memory, tanh[0]))
        return None

    def gru(self, blend: Node) -> Step | None:
        """The blend has many spellings, so it is told by what it computes."""
        for leaves in self._leaves(list(blend.inputs), _MOST_NODES - 1):
            for update, candidate, state in permutations(leaves) if len(leaves) == 3 else ():
                if not ((z := self._gate(update, "Sigmoid")) and (tanh := self._operands(candidate, "Tanh"))):
                    continue
                a, n, h = np.random.default_rng(0).random((3, 8))
                result = self._evaluate(blend.output, {update: a, candidate: n, state: h})
                for gate, share in ((z, a), (-z, 1 - a)):
                    if np.allclose(result, share * h + (1 - share) * n) and (rest := self._candidate(tanh[0], state)):
                        return Step("GRU", [gate, *rest[0]], blend.output, (state, blend.output), rest[1])
        return None

    def _candidate(self, name: str, state: str) -> tuple[list[Gate], bool] | None:
        """The gates r, n and m, and whether the reset comes before the product."""
        for own, product in _orders(self._operands(name, "Add")):
            for reset, past in _orders(self._operands(product, "Mul")):
                r, n, m = self._gate(reset, "Sigmoid"), self._gate(own), self._gate(past)
                if r and n and m and list(m.weights) == [state]:
                    return [r, n, m], False
        whole = self._gate(name)
        for source, weight in whole.weights.items() if whole else ():
            for reset, past in _orders(self._operands(source, "Mul")):
                if whole and past == state and len(whole.weights) > 1 and (r := self._gate(reset, "Sigmoid")):
                    n = Gate({x: w for x, w in whole.weights.items() if x != source}, whole.bias)
                    return [r, n, Gate({state: weight}, np.zeros_like(whole.bias))], True
        return None

    def _leaves(self, names: list[str], nodes: int) -> Iterator[list[str]]:
        """The sets of tensors from which up to this many nodes of arithmetic compute `names`."""
        yield (names := [name for name in dict.fromkeys(names) if self._scalar(name) is None])
        for name in names if nodes else ():
            if (node := self._graph.producers.get(name)) and node.op in UFUNCS:
                yield from self._leaves([*(x for x in names if x != name), *node.inputs], nodes - 1)

    def _evaluate(self, name: str, leaves: Mapping[str, Array]) -> Array:
        if (value := leaves.get(name, self._scalar(name))) is not None:
            return value
        node = self._graph.producers[name]
        return np.asarray(UFUNCS[node.op](*(self._evaluate(x, leaves) for x in node.inputs)))

    def _scalar(self, name: str) -> Array | None:
        value = self._graph.constant(name)
        return value.ravel()[0] if value is not None and value.size and (value == value.flat[0]).all() else None

    def _operands(self, name: str, op: str) -> Sequence[str]:
        node = self._graph.producers.get(name)
        return node.inputs if node and node.op == op else ()

    def _gate(self, name: str, activation: str = "") -> Gate | None:
        if name not in self._gates:
            self._gates[name] = self._follow(name)
        return gate if (gate := self._gates[name]) and gate.activation == activation else None

    def _follow(self, name: str) -> Gate | None:
        if layer := self._layers.get(name):
            return self._of_layer(layer)
        node = self._graph.producers.get(name)
        if node and node.op in ("Sigmoid", "Tanh"):
            return replace(gate, activation=node.op) if (gate := self._gate(node.inputs[0])) else None
        if node and node.op == "Add":
            return self._sum(node)
        if node and node.op in ("Split", "Slice"):
            whole = self._gate(node.inputs[0]) or self._gate(node.inputs[0], "Sigmoid")
            return whole.rows(some) if whole and (some := self._part(node, name, len(whole.bias))) else None
        return None

    def _of_layer(self, layer: Layer) -> Gate | None:
        gate = Gate({layer.input: layer.weight}, layer.respond(np.zeros(layer.inputs, np.float32)))
        if not layer.addend:
            return gate
        other = self._gate(layer.addend) if layer.nodes[0].attributes.get("beta", 1) == 1 else None
        return gate + other if other and len(other.bias) == layer.outputs else None

    def _sum(self, node: Node) -> Gate | None:
        for first, second in _orders(node.inputs):
            if (bias := self._graph.constant(second)) is not None:
                gate = self._gate(first)
                is_bias = gate and bias.shape in ((), (1,), gate.bias.shape, (1, *gate.bias.shape))
                return replace(gate, bias=gate.bias + bias.ravel()) if gate and is_bias else None
        # A residual stream is a sum of many layers, and no gate. The second operand shows that sooner.
        last = self._gate(node.inputs[1])
        gate = last and self._gate(node.inputs[0])
        return gate + last if gate and last and len(gate.bias) == len(last.bias) else None

    def _part(self, node: Node, output: str, width: int) -> slice | None:
        """The channels that a Split or a Slice takes. Those of a matrix may go by axis 1, which a run then confirms."""

        def numbers(index: int, attribute: str, default: list[int]) -> list[int] | None:
            if not (name := node.input(index)):
                return list(node.attributes.get(attribute, default))
            value = self._values.get(name, self._graph.constant(name))
            return None if value is None else value.ravel().tolist()

        if node.op == "Split":
            sizes, place = (
                numbers(1, "split", [width // len(node.outputs)] * len(node.outputs)),
                node.outputs.index(output),
            )
            is_known = sizes and sum(sizes) == width and node.attributes.get("axis") in (1, -1)
            return slice(sum(sizes[:place]), sum(sizes[: place + 1])) if sizes and is_known else None
        starts, ends = numbers(1, "starts", []), numbers(2, "ends", [])
        axes, strides = numbers(3, "axes", [0, 1][: len(starts or ())]), numbers(4, "steps", [1])
        if not (starts and ends and axes and strides) or set(strides) != {1}:
            return None
        cuts = [(axis, a, b) for axis, a, b in zip(axes, starts, ends, strict=False) if a or b < 2**31 - 1]
        return slice(*cuts[0][1:]) if len(cuts) == 1 and cuts[0][0] in (1, -1) else None


def _orders(operands: Sequence[str]) -> list[tuple[str, str]]:
    return [(operands[0], operands[1]), (operands[1], operands[0])] if operands else []
