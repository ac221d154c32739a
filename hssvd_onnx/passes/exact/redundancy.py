"""What a model computes for nothing: channels that are never written or never read, and weights of low rank."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import lapack

from hssvd_onnx.analysis.channel_groups import ChannelGroup, find_channel_groups
from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array
from hssvd_onnx.linalg.balance import balanced
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.passes.factorization.low_rank import MATRIX, chain_ops
from hssvd_onnx.passes.state import RewriteState

_ROUNDING = 1e-6


class RemoveDeadChannels(ExactPass):
    """Remove the channels that are always zero, or that no weight reads."""

    name = "remove_dead_channels"

    def find(self, model: ModelAnalysis) -> Edits:
        state = RewriteState(model.graph, {layer.name: layer for layer in model.layers})
        for group in find_channel_groups(model.graph, model.trace, model.layers, model.frozen):
            dead, names = np.flatnonzero(_dead(group)), [writer.name for writer in group.writers]
            # Keep the width on the target's grid: a ragged one can be slower than the whole.
            step = model.target.rank_step(group.width)
            count = max(-(-(group.width - len(dead)) // step) * step, 2)
            if count < group.width:
                kept = np.setdiff1d(np.arange(group.width), dead[: group.width - count])
                yield Match(names, partial(_keep, state, group, kept))
            else:
                yield Skip(names[0], f"only {len(dead)} of its channels are dead, and widths go in steps of {step}")


def _keep(state: RewriteState, group: ChannelGroup, kept: Array) -> None:
    group.keep(state.graph, kept)
    for writer in group.writers:
        state.narrow_outputs(writer.name, kept)
    for reader in (state.layers[layer.name] for layer in group.readers):
        weight = reader.weight.reshape(-1, group.width)[:, kept].reshape(reader.outputs, -1)
        state.update(reader.name, weight, reader.bias)


def _dead(group: ChannelGroup) -> Array:
    unread = np.all([~layer.weight.reshape(-1, group.width).any(0) for layer in group.readers], 0)
    if len(group.writers) > 1 or {node.op for node in group.between} != {"Relu"}:
        return np.asarray(unread)
    (writer,) = group.writers
    bias = np.zeros(group.width) if writer.bias is None else writer.bias
    return np.asarray(unread | (~writer.weight.any(1) & (bias <= 0)))


class SplitLowRank(ExactPass):
    """Store a weight that really has low rank as two factors, where that is faster."""

    name = "split_low_rank"

    def find(self, model: ModelAnalysis) -> Edits:
        for layer in model.layers:
            if layer.groups > 1 or layer.shared or layer.dtype != np.float32:
                yield Skip(layer.name, "its weight is grouped, shared or not in float32")
                continue
            if not (chain := _exact_factors(layer)):
                yield Skip(layer.name, "its rank is too high")
                continue
            axes, op = MATRIX.axes(layer.geometry.axes), model.op(layer)
            sizes = model.trace.shapes[layer.input][2:] if layer.is_conv else ()
            ops = chain_ops(op, layer.geometry, sizes, axes, [layer.inputs, len(chain[0]), layer.outputs])
            if sum(map(model.target.time, ops)) < model.target.time(op):
                first, last = map(Factor, balanced(chain), axes)
                yield Match([layer.name], partial(layer.rewrite, model.graph, [first, replace(last, bias=layer.bias)]))
            else:
                yield Skip(layer.name, "its factors would be no faster on this target")


def _exact_factors(layer: Layer) -> list[Array] | None:
    """Factors that are smaller than the weight, and equal to it to rounding in every row and every column."""
    weight = layer.weight
    most = (weight.size - 1) // sum(weight.shape)
    # Most weights have full rank, which a corner of them already shows.
    corner = weight[: most + 1, : most + 1].astype(np.float64)
    if not most or _rank(corner) > most:
        return None
    rows = np.linalg.norm(weight.astype(np.float64), axis=1, keepdims=True) + 1e-100
    columns = np.linalg.norm(weight / rows, axis=0) + 1e-100
    even = weight / rows / columns
    if not 0 < (rank := _rank(even)) <= most:
        return None
    left, values, right = np.linalg.svd(even, full_matrices=False)
    chain = [right[:rank] * columns, left[:, :rank] * values[:rank] * rows]
    return [factor.astype(np.float32) for factor in chain]


def _rank(matrix: Array) -> int:
    gram = matrix @ matrix.T if len(matrix) <= matrix.shape[1] else matrix.T @ matrix
    return int(lapack.dpstrf(gram, tol=_ROUNDING**2 * gram.diagonal().max())[2])
