"""Which layers HSSVD and KCPStack take, and in what form."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.detection_heads import last_layers
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import Scene
from hssvd_onnx.calibration.model import Survey
from hssvd_onnx.passes.candidates import Curve, Proposal
from hssvd_onnx.passes.factorization import low_rank, recurrent
from hssvd_onnx.passes.factorization.two_level import TwoLevel

_CP_RANKS = 8, 6, 4


def _offers(survey: Survey, layers: Sequence[Layer], name: str, rank: int | None = None) -> list[Curve]:
    return [TwoLevel(survey, layers, low_rank.stacked(survey, layers), name, rank)]


def hssvd(survey: Survey) -> list[Proposal]:
    """Matrices, kernels and cells, with the weights that read one tensor also joined."""
    settings = survey.settings
    if settings.levels is None and not (settings.budget == "size" and survey.target.name == "cpu"):
        if settings.screens:
            return []
        # A second level would add error, and save nothing.
        survey = replace(survey, settings=replace(settings, levels=[[], []]))
    layers = [layer for layer in low_rank.candidates(survey) if layer.groups == 1 and not layer.window.extra]
    sets = [*([layer] for layer in layers), *low_rank.siblings(layers)]
    return [*(partial(_offers, survey, members, "hssvd") for members in sets), *recurrent.two_level(survey)]


def kcpstack(survey: Survey) -> list[Proposal]:
    levels = survey.settings.levels or [_CP_RANKS if survey.target.name == "cpu" else []] * 2
    survey = replace(survey, settings=replace(survey.settings, levels=levels))
    return [
        partial(_offers, survey, [layer], "kcpstack", max(layer.outputs // 2, 1)) for layer in _inner_kernels(survey)
    ]


def _inner_kernels(scene: Scene) -> list[Layer]:
    """The k×k convolutions that have a layer before them and one after."""
    graph, layers = scene.graph, [*scene.layers, *scene.frozen]
    last, fed = {layer.name for layer in last_layers(graph)}, {layer.output for layer in layers}
    kernels = [x for x in scene.layers if x.op == "Conv" and x.window.taps > 1 and x.groups == 1]
    for node in graph.nodes:
        fed.update(node.outputs if fed.intersection(node.reads) else ())
    return [x for x in kernels if x.input in fed and x.name not in last]


def add_shortcuts(scene: Scene) -> list[str]:
    """`W ∗ x → (W − I) ∗ x + x`, so that factors stand for the difference alone."""
    changed = []
    for layer in _inner_kernels(scene):
        window, graph = layer.window, scene.graph
        middle = tuple(taps // 2 * step for taps, step in zip(window.kernel, window.dilations, strict=True))
        centred = window.taps % 2 and (window.same or window.before == window.after == middle)
        if centred and max(window.strides) == 1 and layer.inputs == layer.outputs:
            identity = np.eye(layer.outputs, layer.weight.shape[1], window.taps // 2 * layer.inputs, np.float32)
            ends = layer.nodes[-1].edited(outputs=[graph.fresh(f"{layer.name}/difference")])
            graph.remove(layer.nodes[0])
            moved = replace(layer, nodes=(*layer.nodes[:-1], ends), weight=layer.weight - identity)
            moved.rewrite(graph, [moved.factor])
            graph.emit("Add", [moved.output, layer.input], f"{layer.name}/shortcut", layer.output)
            changed.append(layer.name)
    return changed
