"""Drop channels from all the tensors that a residual sum, a gate or a Concat ties together.

Each layer that reads one of those tensors predicts the lost channels from what is left of it.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hssvd_onnx.analysis.channel_groups import find_channel_groups, keep_constants
from hssvd_onnx.analysis.coupled_channels import CoupledGroup, find_coupled_groups
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.resizing import hide_resize, resized
from hssvd_onnx.linalg.selection import eliminate_jointly, given_the_rest
from hssvd_onnx.passes.candidates import WidthCandidates
from hssvd_onnx.passes.lossy import Proposals, propose
from hssvd_onnx.passes.pruning.channels import reader_matrix
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op


class CoupledChannels(WidthCandidates):
    form = "narrowed"

    def __init__(self, calibrated: CalibratedModel, group: CoupledGroup) -> None:
        self._calibrated, self._group = calibrated, group
        self.layers = tuple(layer for layer in calibrated.layers if layer in (*group.writers, *group.readers))
        self.writers = {layer.name: len(group.places[layer.output]) for layer in group.writers}
        self.readers = {layer.name: len(group.places[layer.input]) for layer in group.readers}
        self.ranks = np.append(calibrated.steps(group.width), group.width)[:, None]
        by_tensor: dict[str, list[Layer]] = {}
        for layer in group.readers:
            by_tensor.setdefault(layer.input, []).append(layer)
        covariances, readers = [], []
        for name, layers in by_tensor.items():
            covariance, reader = calibrated.weighting(layers[0]).channels, reader_matrix(calibrated, layers)
            rest = np.setdiff1d(np.arange(len(covariance)), group.places[name])
            covariances += [given_the_rest(covariance, places, rest) for places in group.places[name]]
            readers += [reader[:, places] for places in group.places[name]]
        self._order, errors = eliminate_jointly(covariances, readers)
        self.drift = errors[self.ranks[:, 0]]

    def ops(self, widths: Array) -> list[Op]:
        """This group's part of each node, which other groups may pass through too."""
        places, ops = self._group.places, []
        for node in self._group.between:
            op, part = self._calibrated.ops[node], widths * max(len(places.get(x, ())) for x in node.outputs)
            ops.append(replace(op, inputs=part, outputs=part, groups=part if op.kind == "conv" else 1))
        return ops

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        group, shapes, lost = self._group, self._calibrated.trace.shapes, self._order[self.ranks[option, 0] :]
        kept = {}
        for name, places in group.places.items():
            axis, before = group.flow.axes[name], self._channels(state, name)
            kept[name] = np.flatnonzero(~np.isin(before, places[:, lost]))
            state.channels[name] = before[kept[name]]
            hide_resize(state.graph, name, shapes[name], (len(shapes[name]) + axis,))
        for node in group.between:
            if node.outputs[0] in group.flow.picks:
                self._pick_again(state, node)
            elif node.op == "Reshape":
                sizes, current = {1: len(kept[node.output])}, state.graph.producers[node.output]
                state.graph.add(resized(state.graph, current, shapes[node.output], shapes[node.inputs[1]], sizes))
            elif node.op not in ("Concat", "Resize", "ReduceMean", "Squeeze", "Unsqueeze"):
                keep_constants(state.graph, node, kept[node.output], group.flow.axes[node.output])
        state.narrow_depthwise(group.between, kept)
        for layer in group.writers:
            state.narrow_outputs(layer.name, kept[layer.output])
        for layer in group.readers:
            state.narrow_inputs(layer.name, kept[layer.input], self._calibrated.weighting(layer))

    def _channels(self, state: RewriteState, name: str) -> Array:
        """Those of a tensor's original channels that are left."""
        return state.channels.get(name, np.arange(self._calibrated.trace.shapes[name][self._group.flow.axes[name]]))

    def _pick_again(self, state: RewriteState, node: Node) -> None:
        """A Split or a Slice becomes Slices with new bounds, and a shuffle a Gather."""
        graph, flow = state.graph, self._group.flow
        for output in node.outputs:
            source, places = flow.picks[output]
            at = np.searchsorted(self._channels(state, source), places[self._channels(state, output)])
            axis = len(self._calibrated.trace.shapes[source]) + flow.axes[source]
            if node.op == "Reshape":
                graph.emit("Gather", [source, at], node.name, output, axis=axis)
            else:
                graph.part(source, axis, int(at[0]), int(at[-1]) + 1, output)


def _offers(calibrated: CalibratedModel, group: CoupledGroup) -> Sequence[WidthCandidates]:
    return [CoupledChannels(calibrated, group)]


def find(calibrated: CalibratedModel) -> Proposals:
    simple = find_channel_groups(calibrated.graph, calibrated.trace, calibrated.layers, calibrated.frozen)
    taken = {layer for group in simple for layer in group.writers}
    for group in find_coupled_groups(calibrated):
        if taken.isdisjoint(group.writers) and len(calibrated.steps(group.width)):
            yield propose([*group.writers, *group.readers], _offers, calibrated, group)
