"""`W₂ (W₁ x + b₁) + b₂ → (W₂ W₁) x + (W₂ b₁ + b₂)`, where nothing comes between two layers."""

from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass


class MergeLinearLayers(ExactPass):
    """Merge a pointwise layer into the layer before it, where the result is smaller and faster than the two."""

    name = "merge_linear_layers"

    def find(self, model: ModelAnalysis) -> Edits:
        plain = [x for x in model.layers if x.groups == 1 and x.dtype == np.float32 and not (x.shared or x.addend)]
        writing = {layer.output: (layer, model.op(layer)) for layer in plain}
        for second in plain:
            if second.input not in writing or not model.graph.only_reader(second.input):
                continue
            first, op = writing[second.input]
            if first.is_conv != second.is_conv or second.transposed or second.geometry != second.geometry.along(()):
                continue
            last = model.op(second)
            joined = replace(op, outputs=second.outputs, activation=last.activation, residual=last.residual)
            is_smaller = second.outputs * first.weight.shape[1] < first.weight.size + second.weight.size
            if is_smaller and model.target.time(joined) < model.target.time(op) + model.target.time(last):
                merged = _merged(first, second)
                writing[second.output] = merged, joined
                yield Match([first.name, second.name], partial(merged.rewrite, model.graph, [merged.factor]))
            else:
                yield Skip(second.name, "it is cheaper apart from the layer before it")


def _merged(first: Layer, second: Layer) -> Layer:
    nodes = *first.nodes[:-1], first.nodes[-1].edited(outputs=[second.output])
    bias = second.bias if first.bias is None else second.respond(first.bias)
    return replace(first, nodes=nodes, weight=second.weight @ first.weight, bias=bias)
