"""Smaller attention heads, with no added layer: `q·k ≈ (Eq)·(Dᵀk)`, and `Wₒ (P v) ≈ Wₒ D (P E v)`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import block_diag

from hssvd_onnx.analysis.attention import Attention, Path, find_attention
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.trace import Trace
from hssvd_onnx.linalg.forms import input_metric
from hssvd_onnx.linalg.moments import damped
from hssvd_onnx.linalg.spectra import Basis, principal, tail_errors
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.candidates import WidthCandidates
from hssvd_onnx.passes.lossy import Proposals, propose
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op


@dataclass(frozen=True)
class Pair:
    """Two paths whose heads meet in a product: queries with keys, or the output projection with values."""

    many: Path
    few: Path
    """With grouped heads, it has fewer."""
    product: Node
    size: int
    partners: Array
    """The head of `few` that each head of `many` meets."""

    def resize(self, graph: Graph, trace: Trace, width: int, paths: Sequence[Path]) -> None:
        for path in paths:
            axes = path.head_axes(self.size) or {}
            path.resize(
                graph, trace, {x: {axis: trace.shapes[x][axis] // self.size * width} for x, axis in axes.items()}
            )


def query_key(graph: Graph, attention: Attention) -> Pair | str:
    query, key = attention.query, attention.key
    if isinstance(query, str) or isinstance(key, str):
        return query if isinstance(query, str) else str(key)
    return _pair(graph, query, key, attention.scores, query.end, key.end.swapaxes(-1, -2), query.layer.outputs)


def value_output(graph: Graph, attention: Attention) -> Pair | str:
    value, output = attention.value, attention.output
    if isinstance(value, str) or isinstance(output, str):
        return value if isinstance(value, str) else str(output)
    # The path to the projection numbers the context's elements. Turn those into the projection's own channels.
    start, end = next(iter(output.channels.values())), output.end
    channel = np.full(start.max() + 1, -1)
    channel[end] = np.arange(end.shape[-1])
    if (channel[end] != np.arange(end.shape[-1])).any():
        return "its heads are laid out in an unknown way"
    return _pair(graph, output, value, attention.context, channel[start], value.end, output.layer.inputs)


def _pair(graph: Graph, many: Path, few: Path, product: Node, left: Array, right: Array, channels: int) -> Pair | str:
    """`left` and `right` hold channel numbers as `[…, tokens, head size]`."""
    size = left.shape[-1]
    if many.selects or few.selects:
        return "its projections are fused"
    if not (many.is_private(graph) and few.is_private(graph)):
        return "a cache, or another reader, fixes the size of its heads"
    heads = [side[..., :1, :1] // size for side in (left, right)]
    ordered = all(
        (side == head * size + np.arange(size)).all() for side, head in zip((left, right), heads, strict=True)
    )
    meetings = np.unique(np.stack([head.ravel() for head in np.broadcast_arrays(*heads)], 1), axis=0)
    complete = len(meetings) * size == channels and len(set(meetings[:, 1])) * size == few.layer.outputs
    if not (ordered and complete and many.head_axes(size) and few.head_axes(size)):
        return "its heads are laid out in an unknown way"
    return Pair(many, few, product, size, meetings[:, 1])


class HeadSize(WidthCandidates):
    def __init__(self, calibrated: CalibratedModel, pair: Pair, signal: Array, metric: Array) -> None:
        """`signal` and `metric` are over the channels of the side with many heads."""
        self._calibrated, self._pair = calibrated, pair
        self.layers = tuple(layer for layer in calibrated.layers if layer in (pair.many.layer, pair.few.layer))
        self._bases = [self._basis(signal, metric, pair.partners == head) for head in range(pair.partners.max() + 1)]
        widths = np.append(np.arange(step := calibrated.target.head_step, pair.size, step), pair.size)
        self.ranks, self.drift = widths[:, None], tail_errors(np.sum([b.energies for b in self._bases], 0))[widths]

    def _basis(self, signal: Array, metric: Array, members: Array) -> Basis:
        count, size = len(members), self._pair.size
        signals, metrics = (
            np.einsum("hihj->hij", x.reshape(count, size, count, size))[members] for x in (signal, metric)
        )
        basis = principal(signals.mean(0).astype(np.float64), damped(metrics.sum(0).astype(np.float64), 1e-4))
        scale = np.sqrt(np.linalg.norm(basis.decode, axis=0) / np.linalg.norm(basis.encode, axis=1))
        return Basis(
            basis.energies,
            np.asarray(basis.encode * scale[:, None], np.float32),
            np.asarray(basis.decode / scale, np.float32),
        )

    def _encoder(self, heads: Sequence[int] | Array, width: int) -> Array:
        return np.asarray(block_diag(*(self._bases[head].encode[:width] for head in heads)))

    def _shrink(self, state: RewriteState, option: int) -> int:
        width = int(self.ranks[option, 0])
        self._pair.resize(state.graph, self._calibrated.trace, width, [self._pair.many, self._pair.few])
        return width


class QueryKeySize(HeadSize):
    form = "query-key size"

    def __init__(self, calibrated: CalibratedModel, pair: Pair) -> None:
        query, key = pair.many.layer, pair.few.layer
        asked, offered = calibrated.weighting(query), calibrated.weighting(key)
        mean = query.respond(asked.mean)
        metric = asked.metric
        if calibrated.statistics.no_gradients:  # the gradient at a query is a weighted spread of the keys
            channels = (pair.partners[:, None] * pair.size + np.arange(pair.size)).ravel()
            metric = key.weight[channels] @ offered.strip @ key.weight[channels].T
        super().__init__(calibrated, pair, query.weight @ asked.strip @ query.weight.T + np.outer(mean, mean), metric)
        self.writers, self.readers = {query.name: len(pair.partners), key.name: len(self._bases)}, {}

    def ops(self, widths: Array) -> list[Op]:
        op = self._calibrated.ops[self._pair.product]
        return [replace(op, inputs=widths * op.groups)]

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        pair, width = self._pair, self._shrink(state, option)
        state.narrow_outputs(pair.many.layer.name, self._encoder(pair.partners, width))
        state.narrow_outputs(pair.few.layer.name, block_diag(*(basis.decode[:, :width].T for basis in self._bases)))


class ValueSize(HeadSize):
    form = "value size"

    def __init__(self, calibrated: CalibratedModel, pair: Pair) -> None:
        weighting = calibrated.weighting(pair.many.layer)
        super().__init__(calibrated, pair, weighting.strip, input_metric(pair.many.layer.weight, weighting))
        self.writers, self.readers = {pair.few.layer.name: len(self._bases)}, {pair.many.layer.name: len(pair.partners)}

    def ops(self, widths: Array) -> list[Op]:
        op = self._calibrated.ops[self._pair.product]
        return [replace(op, outputs=widths * op.groups)]

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        pair, width = self._pair, self._shrink(state, option)
        state.narrow_outputs(pair.few.layer.name, self._encoder(range(len(self._bases)), width))
        state.narrow_inputs(
            pair.many.layer.name, self._encoder(pair.partners, width), self._calibrated.weighting(pair.many.layer)
        )


def _offers(calibrated: CalibratedModel, kind: type[QueryKeySize | ValueSize], pair: Pair) -> list[WidthCandidates]:
    return [kind(calibrated, pair)]


def find(calibrated: CalibratedModel) -> Proposals:
    for attention in find_attention(calibrated.graph, calibrated.trace, calibrated.layers):
        for kind, match in ((QueryKeySize, query_key), (ValueSize, value_output)):
            if isinstance(pair := match(calibrated.graph, attention), str):
                yield Skip(attention.softmax.name, pair)
            else:
                yield propose([pair.many.layer, pair.few.layer], _offers, calibrated, kind, pair)
