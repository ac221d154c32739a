"""A lossy form of your own, which `docs/extending.md` explains: a convolution as a depthwise one and a 1×1."""

from dataclasses import replace

import numpy as np

from hssvd_onnx.passes import Factor, LayerCandidates, LossyPass, Skip, propose


def factors(layer, rank):
    """`rank` filters for each input channel, the 1×1 weight that mixes them, and what they lose of the kernel."""
    by_channel = layer.weight.reshape(layer.outputs, -1, layer.inputs).transpose(2, 0, 1)  # [inputs, outputs, taps]
    left, values, right = np.linalg.svd(by_channel, full_matrices=False)
    mixing, filters = left[..., :rank] * values[:, None, :rank], right[:, :rank]
    lost = (by_channel - mixing @ filters).transpose(1, 2, 0).reshape(layer.outputs, -1)
    return np.concatenate(filters), np.hstack(mixing), lost


class SeparableCandidates(LayerCandidates):
    form, rigid = "separable", True

    def __init__(self, model, layer):
        self.layers, self._op, self._weighting = (layer,), model.op(layer), model.weighting(layer)
        self.ranks = np.arange(1, min(layer.geometry.taps, layer.outputs))[:, None]
        self.drift = np.array([self._weighting.error(factors(layer, rank)[2]) for (rank,) in self.ranks])

    def ops(self, sizes):
        op, width = self._op, self._op.inputs * self.ranks[:, 0]
        depthwise = replace(op, outputs=width, groups=op.inputs, activation="", residual=False)
        return [depthwise, replace(op, inputs=width, kernel=(), input_positions=op.positions)]

    def build(self, state, option, refit):
        layer = state.layers[self.names[0]]
        if refit:  # start from the weight that best makes up for the changes to earlier layers
            weight, bias = refit.regressions([layer])[0].refine(layer.weight)
            layer = replace(layer, weight=weight, bias=bias)
        filters, mixing, lost = factors(layer, self.ranks[option, 0])
        bias = lost @ self._weighting.mean + (0 if layer.bias is None else layer.bias)
        depthwise, name = replace(layer, groups=layer.inputs), f"{layer.name}/depthwise"
        filtered = depthwise.emit(state.graph, Factor(filters, layer.geometry.axes), layer.input, name, last=False)
        layer.rewrite(state.graph, [Factor(mixing, bias=bias)], filtered)


class Separable(LossyPass):
    """`Conv(x, W) ≈ Conv1x1(DepthwiseConv(x, D), P)`."""

    name = "separable"

    def find(self, model):
        for layer in model.layers:
            if layer.op == "Conv" and layer.geometry.taps > 1 and layer.groups == 1:
                yield propose([layer], lambda x: [SeparableCandidates(model, x)], layer)
            else:
                yield Skip(layer.name, "it is not a dense k×k convolution")


separable = Separable()
