"""`BatchNormalization(W x + b) → (s W) x + s (b − μ) + β`, with `s = γ / √(σ² + ε)`."""

from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass


class FoldBatchNormalization(ExactPass):
    """Fold each BatchNormalization into the weight and the bias of the layer before it."""

    name = "fold_batch_normalization"

    def find(self, model: ModelAnalysis) -> Edits:
        for layer in model.layers:
            norm = model.graph.only_reader(layer.output)
            if norm is None or norm.op != "BatchNormalization":
                continue
            if isinstance(folded := _folded(model, layer, norm), str):
                yield Skip(layer.name, folded)
            else:
                yield Match([layer.name], partial(folded.rewrite, model.graph, [folded.factor]))


def _folded(model: ModelAnalysis, layer: Layer, norm: Node) -> Layer | str:
    """The layer that writes the normalization's output, or the reason why there is none."""
    if layer.addend or layer.shared:
        return "its weight is shared" if layer.shared else "it adds a tensor to its product"
    if norm.attributes.get("training_mode") or any(norm.outputs[1:]):
        return "the normalization is in training mode"
    parameters = [x.astype(np.float64) for name in norm.inputs[1:] if (x := model.graph.constant(name)) is not None]
    on_channels = layer.is_conv or len(model.trace.shapes[layer.output]) == 2
    if not on_channels or [value.shape for value in parameters] != [(layer.outputs,)] * 4:
        return "the normalization has no constants for each of its channels"
    gain, shift, mean, variance = parameters
    scale = gain / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
    weight, bias = layer.weight * scale[:, None], scale * ((0 if layer.bias is None else layer.bias) - mean) + shift
    if not max(np.abs(weight).max(), np.abs(bias).max()) < np.finfo(layer.dtype).max:
        return "the folded weight would overflow"
    nodes = *layer.nodes[:-1], layer.nodes[-1].edited(outputs=norm.outputs[:1])
    return replace(layer, nodes=nodes, weight=weight, bias=bias)
