"""A GRU's products all from one `[x, h]·A`, although its candidate keeps the terms of `x` and `h` apart."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.steps import find_steps
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.linalg.forms import Forms
from hssvd_onnx.passes.candidates import LayerCandidates
from hssvd_onnx.passes.factorization.low_rank import MATRIX, LowRank
from hssvd_onnx.passes.lossy import Proposals, propose
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState


class JointGates(LowRank):
    """The first layer reads `[x, h]`. Each of the others reads the start of that, or its end."""

    def __init__(self, calibrated: CalibratedModel, layers: Sequence[Layer], at_start: Sequence[bool]) -> None:
        self._at_start = at_start
        weight = np.concatenate([_padded(x, layers[0], start) for x, start in zip(layers, at_start, strict=True)])
        metric = block_diag(*(calibrated.weighting(layer).metric for layer in layers))
        super().__init__(
            calibrated, layers, MATRIX, [Forms(weight, replace(calibrated.weighting(layers[0]), metric=metric))]
        )
        self.form = "joint cell"

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        joint = state.layers[self.names[0]]
        for name, at_start in zip(self.names[1:], self._at_start[1:], strict=True):
            layer = state.layers[name]
            nodes = layer.nodes[0].with_input(0, joint.input), *layer.nodes[1:]
            state.layers[name] = replace(layer, nodes=nodes, weight=_padded(layer, joint, at_start))
        super().build(state, option, refit)


def _padded(layer: Layer, joint: Layer, at_start: bool) -> Array:
    extra = joint.inputs - layer.inputs
    return np.pad(layer.weight, [(0, 0), (0, extra) if at_start else (extra, 0)])


def _offers(calibrated: CalibratedModel, layers: Sequence[Layer], at_start: Sequence[bool]) -> list[LayerCandidates]:
    return [JointGates(calibrated, layers, at_start)]


def find(calibrated: CalibratedModel) -> Proposals:
    for step in find_steps(calibrated.graph, calibrated.layers, calibrated.trace.values):
        joint = max(step.layers, key=lambda layer: layer.outputs)
        concat = calibrated.graph.producers.get(joint.input)
        if step.op == "GRU" and step.is_fused and concat and concat.op == "Concat" and len(concat.inputs) == 2:
            layers = [joint, *(layer for layer in step.layers if layer.input in concat.inputs)]
            if not any(layer.is_separate for layer in layers):
                yield propose(layers, _offers, calibrated, layers, [x.input == concat.inputs[0] for x in layers])
