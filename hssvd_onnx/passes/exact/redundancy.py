"""What a model computes for nothing: channels that are never written or never read, and weights of low rank."""

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from hssvd_onnx.analysis.channel_groups import Hidden, find_hidden
from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.analysis.model import Scene
from hssvd_onnx.arrays import Array
from hssvd_onnx.linalg.balance import balanced
from hssvd_onnx.passes.factorization.low_rank import MATRIX, chain_ops
from hssvd_onnx.passes.state import Draft

_ROUNDING = 1e-6


def remove_dead_channels(scene: Scene) -> list[str]:
    draft, changed = Draft(scene.graph, {layer.name: layer for layer in scene.layers}), []
    for hidden in find_hidden(scene.graph, scene.trace, scene.layers, scene.frozen):
        dead = np.flatnonzero(_dead(hidden))
        # Keep the width on the target's grid: a ragged one can be slower than the whole.
        step = scene.target.rank_step(hidden.width)
        count = max(-(-(hidden.width - len(dead)) // step) * step, 2)
        if count >= hidden.width:
            continue
        kept = np.setdiff1d(np.arange(hidden.width), dead[: hidden.width - count])
        hidden.keep(scene.graph, kept)
        for writer in hidden.writers:
            draft.narrow_outputs(writer.name, kept)
        for reader in (draft.layers[layer.name] for layer in hidden.readers):
            weight = reader.weight.reshape(-1, hidden.width)[:, kept].reshape(reader.outputs, -1)
            draft.update(reader.name, weight, reader.bias)
        changed += [writer.name for writer in hidden.writers]
    return changed


def _dead(hidden: Hidden) -> Array:
    unread = np.all([~layer.weight.reshape(-1, hidden.width).any(0) for layer in hidden.readers], 0)
    if len(hidden.writers) > 1 or {node.op for node in hidden.between} != {"Relu"}:
        return np.asarray(unread)
    (writer,) = hidden.writers
    bias = np.zeros(hidden.width) if writer.bias is None else writer.bias
    return np.asarray(unread | (~writer.weight.any(1) & (bias <= 0)))


def split_low_rank(scene: Scene) -> list[str]:
    changed = []
    for layer in scene.layers:
        if layer.groups > 1 or layer.shared or layer.dtype != np.float32 or not (chain := _exact_factors(layer)):
            continue
        axes, op = MATRIX.axes(layer.window.axes), scene.op(layer)
        sizes = scene.trace.shapes[layer.input][2:] if layer.is_conv else ()
        ops = chain_ops(op, layer.window, sizes, axes, [layer.inputs, len(chain[0]), layer.outputs])
        if sum(map(scene.target.time, ops)) < scene.target.time(op):
            first, last = map(Factor, balanced(chain), axes)
            layer.rewrite(scene.graph, [first, replace(last, bias=layer.bias)])
            changed.append(layer.name)
    return changed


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
