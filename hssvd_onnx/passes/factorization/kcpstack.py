"""KCPStack: a k×k convolution becomes k×k to fewer channels and then 1×1, with each filter stored as two factors.

Wang, Liu, Yang and Yang, 2024, doi:10.7652/xjtuxb202403013.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.detection_heads import last_layers
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.passes.factorization.two_level import TwoLevel, TwoLevelSettings
from hssvd_onnx.passes.lossy import LossyPass, Proposals, propose

_CP_RANKS = 8, 6, 4


class KcpstackForms(LossyPass):
    """Two-level factors for the k×k convolutions that are neither first nor last."""

    name = "kcpstack"

    def __init__(self, settings: TwoLevelSettings) -> None:
        self._settings = settings

    def find(self, model: CalibratedModel) -> Proposals:
        usual = () if model.capabilities.stores_folded_weights else _CP_RANKS
        settings, inner = replace(self._settings, levels=self._settings.levels or [usual] * 2), _inner_kernels(model)

        def offers(layer: Layer) -> list[TwoLevel]:
            return [TwoLevel(model, [layer], settings, self.name, max(layer.outputs // 2, 1))]

        for layer in model.layers:
            if layer in inner:
                yield propose([layer], offers, layer)
            else:
                yield Skip(layer.name, "KCPStack takes only k×k convolutions that are neither first nor last")


class AddShortcuts(ExactPass):
    """`W ∗ x → (W − I) ∗ x + x`, so that factors stand for the difference alone."""

    name = "add_shortcuts"

    def find(self, model: ModelAnalysis) -> Edits:
        for layer in _inner_kernels(model):
            geometry = layer.geometry
            middle = tuple(taps // 2 * step for taps, step in zip(geometry.kernel, geometry.dilations, strict=True))
            centred = geometry.taps % 2 and (geometry.same or geometry.before == geometry.after == middle)
            if centred and max(geometry.strides) == 1 and layer.inputs == layer.outputs:
                yield Match([layer.name], partial(_add_shortcut, model.graph, layer))
            else:
                yield Skip(layer.name, "it doesn't keep its input's shape")


def _add_shortcut(graph: Graph, layer: Layer) -> None:
    identity = np.eye(layer.outputs, layer.weight.shape[1], layer.geometry.taps // 2 * layer.inputs, np.float32)
    ends = layer.nodes[-1].edited(outputs=[graph.fresh(f"{layer.name}/difference")])
    graph.remove(layer.nodes[0])
    moved = replace(layer, nodes=(*layer.nodes[:-1], ends), weight=layer.weight - identity)
    moved.rewrite(graph, [moved.factor])
    graph.emit("Add", [moved.output, layer.input], f"{layer.name}/shortcut", layer.output)


def _inner_kernels(model: ModelAnalysis) -> list[Layer]:
    """The k×k convolutions that have a layer before them and one after."""
    graph, layers = model.graph, [*model.layers, *model.frozen]
    last, fed = {layer.name for layer in last_layers(graph)}, {layer.output for layer in layers}
    kernels = [x for x in model.layers if x.op == "Conv" and x.geometry.taps > 1 and x.groups == 1]
    for node in graph.nodes:
        fed.update(node.outputs if fed.intersection(node.reads) else ())
    return [x for x in kernels if x.input in fed and x.name not in last]
