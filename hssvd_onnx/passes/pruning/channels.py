"""`W₂ · f(W₁ x) ≈ W₂ M · f(W₁[kept] x)`: drop hidden channels, and predict them from those that stay."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.channel_groups import ChannelGroup, find_channel_groups
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.linalg.forms import input_metric
from hssvd_onnx.linalg.selection import eliminate
from hssvd_onnx.linalg.spectra import root
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.candidates import WidthCandidates
from hssvd_onnx.passes.lossy import Proposals, propose
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op


class GroupWidth(WidthCandidates):
    def __init__(self, calibrated: CalibratedModel, group: ChannelGroup) -> None:
        self._calibrated, self._group = calibrated, group
        self.layers = tuple(layer for layer in calibrated.layers if layer in (*group.writers, *group.readers))
        self.writers = {layer.name: 1 for layer in group.writers}
        self.readers = {layer.name: 1 for layer in group.readers}
        self.ranks = np.append(calibrated.steps(group.width), group.width)[:, None]

    def ops(self, widths: Array) -> list[Op]:
        ops = [self._calibrated.ops[node] for node in self._group.between]
        return [replace(op, inputs=widths, outputs=widths, groups=widths if op.kind == "conv" else 1) for op in ops]

    def narrow(self, state: RewriteState, kept: Array, encode: Array) -> None:
        """The layers take `encode`, and the nodes between them keep the channels `kept`."""
        self._group.keep(state.graph, kept)
        state.narrow_depthwise(self._group.between, {node.output: kept for node in self._group.between})
        for name in self.writers:
            state.narrow_outputs(name, encode)
        for layer in self._group.readers:
            state.narrow_inputs(layer.name, encode, self._calibrated.weighting(layer))


class PrunedChannels(GroupWidth):
    form = "narrowed"

    def __init__(self, calibrated: CalibratedModel, group: ChannelGroup) -> None:
        super().__init__(calibrated, group)
        covariance = calibrated.weighting(group.readers[0]).channels
        self._order, errors = eliminate(covariance, reader_matrix(calibrated, group.readers))
        self.drift = errors[self.ranks[:, 0]]

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        kept = np.sort(self._order[: self.ranks[option, 0]])
        self.narrow(state, kept, kept)


def reader_matrix(calibrated: CalibratedModel, layers: Sequence[Layer]) -> Array:
    """Any matrix whose Gram is the metric on the channels that some layers read will do, so take the shorter of two."""
    return np.concatenate(
        [
            root(w.metric) @ layer.weight if layer.geometry.taps == 1 else root(input_metric(layer.weight, w))
            for layer, w in zip(layers, map(calibrated.weighting, layers), strict=True)
        ]
    )


def find_groups(calibrated: CalibratedModel, make: Callable[[ChannelGroup], GroupWidth]) -> Proposals:
    """A proposal for each group of channels, with the candidates that `make` gives it."""

    def offers(group: ChannelGroup) -> list[GroupWidth]:
        return [make(group)]

    grouped: set[Layer] = set()
    for group in find_channel_groups(calibrated.graph, calibrated.trace, calibrated.layers, calibrated.frozen):
        grouped.update(group.writers, group.readers)
        yield propose([*group.writers, *group.readers], offers, group)
    for layer in (layer for layer in calibrated.layers if layer not in grouped):
        yield Skip(layer.name, "its channels also reach an output, a residual sum or a node that mixes them")


def find(calibrated: CalibratedModel) -> Proposals:
    return find_groups(calibrated, partial(PrunedChannels, calibrated))
