"""Writing token merging into a graph, with static shapes.

Tokens alternate between two sets, as in ToMe (Bolya et al., arXiv:2210.09461). Each source finds the most similar
destination. The sources that are most alike theirs and get least attention are averaged into them. A mean is shorter
than its parts, so it gets their mean length back, as in Token Fusion (Kim et al., arXiv:2312.01026). A token's size is
the number of original tokens that it stands for, and its logarithm is added to later attention scores.
"""

import math
from collections.abc import Sequence

import numpy as np
from onnx import helper

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.tokens import Cut, TokenRegion
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.resizing import resized


def fewest_tokens(count: int, special: int) -> int:
    """What one merge can leave. One source always stays."""
    return min(count - (count - special) // 2 + 1, count)


def merge_tokens(region: TokenRegion, counts: Sequence[int], model: ModelAnalysis) -> None:
    """`counts` has the number of tokens after each cut."""
    writer, graph = _Writer(region, model), model.graph
    sizes: list[str] = []
    for segment, (cut, before, after) in enumerate(zip(region.cuts, [region.count, *counts], counts, strict=False)):
        sizes.append(writer.merge(cut, before, after, "".join(sizes[-1:])) if after < before else "".join(sizes[-1:]))
        for node in (node for node, own in region.segments.items() if own == segment and sizes[-1]):
            graph.forget_shapes(node.outputs)
            if node.op == "Softmax":
                writer.weigh_keys(node, after, sizes[-1])
            elif node.op == "Reshape":
                writer.reshape(node, after)
    for node, name, segment in region.exits:
        if sizes[segment]:
            writer.expand(node, name, counts[segment], sizes[segment])


class _Writer:
    """Streams are `[batch, tokens, channels]`, and sizes `[batch, tokens, 1]`. Without sizes, all are 1."""

    def __init__(self, region: TokenRegion, model: ModelAnalysis) -> None:
        self._region, self._graph, self._trace = region, model.graph, model.trace
        first = region.cuts[0]
        self._dtype, self._batch = self._trace.dtypes[first.tensor], self._trace.shapes[first.tensor][-5 - first.axis]
        self._merged: dict[str, str] = {}

    def merge(self, cut: Cut, before: int, after: int, sizes: str) -> str:
        """Returns the new sizes."""
        graph, op, special = self._graph, self._op, self._region.special
        readers = [node for node in graph.readers(cut.tensor) if node.op != "Shape"]
        stream = cut.tensor if cut.axis == -2 else op("Transpose", cut.tensor, perm=[1, 0, 2])
        sizes = sizes or op("Add", op("Mul", graph.part(stream, 2, 0, 1), self._number(0)), self._number(1))
        places = np.arange(special + 1, before, 2), np.arange(special, before, 2)
        sources, destinations = (op("Gather", stream, at, axis=1) for at in places)
        source_sizes, destination_sizes = (op("Gather", sizes, at, axis=1) for at in places)

        source_lengths, destination_lengths = self._lengths(sources), self._lengths(destinations)
        directions = self._flipped(op("Div", destinations, destination_lengths))
        nearest, partners = self._top(op("MatMul", op("Div", sources, source_lengths), directions), 1)
        attention = op("Gather", self._attention(cut, before), places[0], axis=2)
        # One block's attention is a noisy guide to what later ones will want, so a token's size counts as much.
        importance = op("Sqrt", op("Mul", attention, self._flipped(source_sizes)))
        worth = op("Mul", importance, op("Sub", self._number(1), self._flipped(nearest)))
        staying = self._top(worth, after - special - len(places[1]))[1]
        kept = self._one_hot(self._flipped(staying), np.arange(len(places[0])))  # [batch, staying, sources]
        leaving = op("Sub", self._number(1), graph.reduce("ReduceSum", kept, 1))
        joined = self._one_hot(self._flipped(partners), np.arange(len(places[1]))[:, None])
        joined = op("Mul", joined, op("Mul", leaving, self._flipped(source_sizes)))  # [batch, destinations, sources]

        grown = op("Add", destination_sizes, graph.reduce("ReduceSum", joined, 2))
        own_share, shares = op("Div", destination_sizes, grown), op("Div", joined, grown)
        means, lengths = (
            op("Add", op("Mul", own, own_share), op("MatMul", shares, others))
            for own, others in ((destinations, sources), (destination_lengths, source_lengths))
        )
        means = op("Mul", means, op("Div", lengths, self._lengths(means)))
        merged, sizes = (
            op("Concat", *([graph.part(whole, 1, 0, special)] if special else []), new, op("MatMul", kept, old), axis=1)
            for whole, new, old in ((stream, means, sources), (sizes, grown, source_sizes))
        )
        self._merged[cut.tensor] = merged if cut.axis == -2 else op("Transpose", merged, perm=[1, 0, 2])
        graph.rewire(readers, cut.tensor, self._merged[cut.tensor])
        return sizes

    def weigh_keys(self, softmax: Node, count: int, sizes: str) -> None:
        op, shape = self._op, self._trace.shapes[softmax.output]
        logarithms = op("Reshape", op("Log", sizes), np.array([-1, 1, 1, count]))
        if len(shape) == 4:
            scores = op("Add", softmax.inputs[0], logarithms)
        else:  # the heads lie along the batch's axis
            by_head = op("Reshape", softmax.inputs[0], np.array([-1, self._heads(softmax), count, count]))
            scores = op("Reshape", op("Add", by_head, logarithms), np.array([-1, *shape[1:-2], count, count]))
        self._graph.add(softmax.with_input(0, scores))

    def reshape(self, node: Node, count: int) -> None:
        """Where it can, the size is left to be inferred, since the batch may share the tokens' axis."""
        shape, asked = self._trace.shapes[node.output], self._trace.values[node.inputs[1]]
        axes = [len(shape) + axis for axis in self._region.axes[node.output] if asked[axis] > 0]
        sizes = dict.fromkeys(axes, -1 if len(axes) == 1 and asked.min() >= 0 else count)
        self._graph.add(resized(self._graph, self._graph.producers[node.output], shape, asked.shape, sizes))

    def expand(self, reader: Node, name: str, count: int, sizes: str) -> None:
        """Repeat each token as often as its size says, so that a mean over the tokens weighs them rightly."""
        op, source, (axis,) = self._op, self._merged.get(name, name), self._region.axes[name]
        ends = self._flipped(op("CumSum", sizes, np.array(1)))
        places = np.arange(self._region.count, dtype=self._dtype)[:, None] + self._number(0.5)
        passed = self._graph.reduce("ReduceSum", self._as_float(op("Less", ends, places)), 2)
        repeats = self._one_hot(
            op("Cast", passed, to=helper.np_dtype_to_tensor_dtype(np.dtype(np.int64))), np.arange(count)
        )
        order = {-1: [0, 2, 1], -2: [0, 1, 2], -3: [1, 0, 2]}[axis]
        whole = op("Transpose", op("MatMul", repeats, op("Transpose", source, perm=order)), perm=order)
        self._graph.rewire([self._graph.producers[reader.output]], source, whole)

    def _attention(self, cut: Cut, count: int) -> str:
        """What each token gets from the queries that reach the output: `[batch, 1, tokens]`."""
        shares, rows, region = cut.softmax.output, count, self._region
        if region.special and not region.exits:
            rows = region.special
            shares = self._graph.part(shares, len(self._trace.shapes[shares]) - 2, 0, rows)
        by_row = self._op("Reshape", shares, np.array([-1, self._heads(cut.softmax) * rows, count]))
        return self._graph.reduce("ReduceSum", by_row, 1)

    def _heads(self, softmax: Node) -> int:
        return math.prod(self._trace.shapes[softmax.output][:-2]) // self._batch

    def _lengths(self, rows: str) -> str:
        return self._op("Add", self._graph.reduce("ReduceL2", rows, 2), self._number(1e-4))

    def _top(self, values: str, count: int) -> Sequence[str]:
        """The greatest values along the last axis, and their indices."""
        graph = self._graph
        inputs, outputs = [values, graph.store("merge/count", np.array([count]))], ("merge/top", "merge/indices")
        return graph.add(Node.make("TopK", inputs, list(map(graph.fresh, outputs)), graph.fresh("merge/TopK"))).outputs

    def _one_hot(self, indices: str, places: Array) -> str:
        return self._as_float(self._op("Equal", indices, places))

    def _as_float(self, name: str) -> str:
        return self._op("Cast", name, to=helper.np_dtype_to_tensor_dtype(self._dtype))

    def _flipped(self, name: str) -> str:
        return self._op("Transpose", name, perm=[0, 2, 1])

    def _number(self, value: float) -> Array:
        return np.array(value, self._dtype)

    def _op(self, op: str, *inputs: str | Array, **attributes: int | list[int]) -> str:
        return self._graph.emit(op, inputs, f"merge/{op}", "", **attributes)
