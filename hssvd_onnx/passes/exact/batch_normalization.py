"""`BatchNormalization(W x + b) → (s W) x + s (b − μ) + β`, with `s = γ / √(σ² + ε)`."""

from dataclasses import replace

import numpy as np

from hssvd_onnx.analysis.layers import Factor
from hssvd_onnx.analysis.model import ModelAnalysis


def fold_batch_normalization(analysis: ModelAnalysis) -> list[str]:
    graph, trace, changed = analysis.graph, analysis.trace, []
    for layer in analysis.layers:
        norm = graph.only_reader(layer.output)
        if norm is None or norm.op != "BatchNormalization" or layer.addend or layer.shared:
            continue
        parameters = [
            value.astype(np.float64) for name in norm.inputs[1:] if (value := graph.constant(name)) is not None
        ]
        on_channels = layer.is_conv or len(trace.shapes[layer.output]) == 2
        training = norm.attributes.get("training_mode") or any(norm.outputs[1:])
        if training or not on_channels or [value.shape for value in parameters] != [(layer.outputs,)] * 4:
            continue
        gain, shift, mean, variance = parameters
        scale = gain / np.sqrt(variance + norm.attributes.get("epsilon", 1e-5))
        weight, bias = layer.weight * scale[:, None], scale * ((0 if layer.bias is None else layer.bias) - mean) + shift
        if max(np.abs(weight).max(), np.abs(bias).max()) < np.finfo(layer.dtype).max:
            moved = replace(layer, nodes=(*layer.nodes[:-1], layer.nodes[-1].edited(outputs=norm.outputs[:1])))
            moved.rewrite(graph, [Factor(weight, layer.geometry.axes, bias)])
            changed.append(layer.name)
    return changed
