"""`(z Bq)(z Bk)ᵀ = (z · Bq Bkᵀ) zᵀ` in each head: cheaper for keys of low rank, or far more keys than queries.

The keys' bias adds the same to all of a query's scores, which the softmax ignores unless a mask multiplies them.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.attention import Path, find_attention, ignores_shifts, varying
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.trace import Trace
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.passes.pruning.heads import Pair, query_key
from hssvd_onnx.passes.state import RewriteState


class FoldQueryKey(ExactPass):
    """Multiply the keys' weight into the queries', where that is cheaper."""

    name = "fold_query_key"

    def find(self, model: ModelAnalysis) -> Edits:
        graph, trace = model.graph, model.trace
        state = RewriteState(graph, {layer.name: layer for layer in model.layers})
        for attention in list(find_attention(graph, trace, model.layers)):
            name, pair = attention.softmax.name, query_key(graph, attention)
            if isinstance(pair, str):
                yield Skip(name, pair)
            elif not _is_cheaper(model, pair):
                yield Skip(name, "it would be no cheaper")
            elif (sizes := _one_head(pair.few, pair.size)) is None:
                yield Skip(name, "its heads are grouped, or merged with the batch")
            elif _has_bias(pair.few.layer) and not ignores_shifts(graph, trace, attention):
                yield Skip(name, "its keys have a bias, and a mask multiplies its scores")
            else:
                yield Match([pair.many.layer.name, pair.few.layer.name], partial(_fold, state, trace, pair, sizes))


def _has_bias(layer: Layer) -> bool:
    return layer.bias is not None and bool(layer.bias.any())


def _fold(state: RewriteState, trace: Trace, pair: Pair, sizes: dict[str, dict[int, int]]) -> None:
    graph, query, key = state.graph, pair.many.layer, pair.few.layer
    keys = key.weight.reshape(-1, pair.size, key.inputs)[pair.partners]
    fold = np.einsum("hdr,hg->hrgd", keys, np.eye(len(keys), dtype=np.float32)).reshape(-1, query.outputs)
    pair.resize(graph, trace, key.inputs, [pair.many])
    pair.few.resize(graph, trace, sizes)
    state.narrow_outputs(query.name, fold)
    graph.emit("Identity", [key.input], key.name, key.output)


def _is_cheaper(analysis: ModelAnalysis, pair: Pair) -> bool:
    query, key, scores = analysis.op(pair.many.layer), analysis.op(pair.few.layer), analysis.ops[pair.product]
    before = [query, key, scores]
    after = [
        replace(query, outputs=len(pair.partners) * key.inputs),
        replace(scores, inputs=scores.groups * key.inputs),
    ]
    return all(sum(map(cost, after)) < sum(map(cost, before)) for cost in (analysis.target.time, lambda op: op.macs))


def _one_head(path: Path, size: int) -> dict[str, dict[int, int]] | None:
    """The sizes at which the keys' path carries one head, which the product then broadcasts."""
    sizes, axes = {}, path.head_axes(size) or {}
    for name, channels in path.channels.items():
        heads = set(varying(channels // size)) - {axes[name]}
        if 0 in heads or any(node.op == "Expand" for node in path.nodes):  # heads merged with the batch, or grouped
            return None
        sizes[name] = dict.fromkeys(heads, 1) | {axes[name]: path.layer.inputs}
    return sizes
