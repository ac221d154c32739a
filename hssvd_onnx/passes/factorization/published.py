"""Which layers HSSVD and KCPStack take, and in what form."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.detection_heads import last_layers
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.passes.candidates import Candidates, Proposal
from hssvd_onnx.passes.factorization import low_rank, recurrent
from hssvd_onnx.passes.factorization.two_level import TwoLevel

_CP_RANKS = 8, 6, 4


def _offers(
    calibrated: CalibratedModel, layers: Sequence[Layer], name: str, rank: int | None = None
) -> list[Candidates]:
    return [TwoLevel(calibrated, layers, low_rank.stacked(calibrated, layers), name, rank)]


def hssvd(calibrated: CalibratedModel) -> list[Proposal]:
    """Matrices, kernels and cells, with the weights that read one tensor also joined."""
    settings = calibrated.settings
    if settings.levels is None and not (
        settings.budget == "size" and not calibrated.capabilities.stores_folded_weights
    ):
        if settings.screens:
            return []
        # A second level would add error, and save nothing.
        calibrated = replace(calibrated, settings=replace(settings, levels=[[], []]))
    layers = [layer for layer in low_rank.candidates(calibrated) if layer.groups == 1 and not layer.geometry.extra]
    sets = [*([layer] for layer in layers), *low_rank.siblings(layers)]
    return [*(partial(_offers, calibrated, members, "hssvd") for members in sets), *recurrent.two_level(calibrated)]


def kcpstack(calibrated: CalibratedModel) -> list[Proposal]:
    levels = calibrated.settings.levels or [[] if calibrated.capabilities.stores_folded_weights else _CP_RANKS] * 2
    calibrated = replace(calibrated, settings=replace(calibrated.settings, levels=levels))
    return [
        partial(_offers, calibrated, [layer], "kcpstack", max(layer.outputs // 2, 1))
        for layer in _inner_kernels(calibrated)
    ]


def _inner_kernels(analysis: ModelAnalysis) -> list[Layer]:
    """The k×k convolutions that have a layer before them and one after."""
    graph, layers = analysis.graph, [*analysis.layers, *analysis.frozen]
    last, fed = {layer.name for layer in last_layers(graph)}, {layer.output for layer in layers}
    kernels = [x for x in analysis.layers if x.op == "Conv" and x.geometry.taps > 1 and x.groups == 1]
    for node in graph.nodes:
        fed.update(node.outputs if fed.intersection(node.reads) else ())
    return [x for x in kernels if x.input in fed and x.name not in last]


def add_shortcuts(analysis: ModelAnalysis) -> list[str]:
    """`W ∗ x → (W − I) ∗ x + x`, so that factors stand for the difference alone."""
    changed = []
    for layer in _inner_kernels(analysis):
        geometry, graph = layer.geometry, analysis.graph
        middle = tuple(taps // 2 * step for taps, step in zip(geometry.kernel, geometry.dilations, strict=True))
        centred = geometry.taps % 2 and (geometry.same or geometry.before == geometry.after == middle)
        if centred and max(geometry.strides) == 1 and layer.inputs == layer.outputs:
            identity = np.eye(layer.outputs, layer.weight.shape[1], geometry.taps // 2 * layer.inputs, np.float32)
            ends = layer.nodes[-1].edited(outputs=[graph.fresh(f"{layer.name}/difference")])
            graph.remove(layer.nodes[0])
            moved = replace(layer, nodes=(*layer.nodes[:-1], ends), weight=layer.weight - identity)
            moved.rewrite(graph, [moved.factor])
            graph.emit("Add", [moved.output, layer.input], f"{layer.name}/shortcut", layer.output)
            changed.append(layer.name)
    return changed
