"""Drop hidden units from a streaming LSTM or GRU. Those that stay keep their places in the state, among zeros."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hssvd_onnx.analysis.channel_groups import channel_axis
from hssvd_onnx.analysis.hidden_units import Entry, HiddenUnits, find_hidden_units
from hssvd_onnx.analysis.steps import find_steps
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.trace import inferred_shapes
from hssvd_onnx.linalg.selection import eliminate_jointly, given_the_rest, predictor
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.candidates import WidthCandidates
from hssvd_onnx.passes.lossy import Proposals, propose
from hssvd_onnx.passes.pruning.channels import reader_matrix
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op


class NarrowedCell(WidthCandidates):
    form = "narrowed"

    def __init__(self, calibrated: CalibratedModel, units: HiddenUnits) -> None:
        self._calibrated, self._units, step = calibrated, units, units.step
        self._entries = list(units.entries)
        if step.resets_first:  # this product reads the units from inside the cell
            inner = next(x for x in step.layers if x.input not in step.sources and x.inputs == step.width)
            self._entries.append(Entry("", inner, 0))
        self.writers = {layer.name: layer.outputs // step.width for layer in step.layers}
        self.readers = {entry.layer.name: 1 for entry in self._entries}
        self.layers = tuple(layer for layer in calibrated.layers if layer.name in (*self.writers, *self.readers))
        self.ranks = np.append(calibrated.steps(step.width), step.width)[:, None]
        covariances, readers = [], []
        for entry in self._entries:
            covariance, places = calibrated.weighting(entry.layer).channels, entry.offset + np.arange(step.width)
            covariances.append(given_the_rest(covariance, places, np.setdiff1d(np.arange(len(covariance)), places)))
            readers.append(reader_matrix(calibrated, [entry.layer])[:, places])
        self._order, errors = eliminate_jointly(covariances, readers)
        self.drift = errors[self.ranks[:, 0]]
        shape = calibrated.trace.shapes[step.hidden]
        self._rows = int(np.prod(shape[:-1]))
        is_fixed = inferred_shapes(calibrated.graph, [step.hidden])[step.hidden] == shape
        self._moves_are_free = is_fixed and calibrated.capabilities.is_this_machine

    def ops(self, widths: Array) -> list[Op]:
        """With fixed shapes, `simplify_layout` merges the new moves with those that the states already take."""
        step, rows, is_narrowed = self._units.step, self._rows, (widths < self._units.step.width).astype(int)
        own = [self._calibrated.ops[node] for node in step.nodes if node.op in ("Sigmoid", "Tanh", "Mul", "Sub")]
        ops = [replace(op, inputs=widths, outputs=widths) for op in own]
        moves = 0 if self._moves_are_free else 2 * len({step.hidden, step.memory[1]}) + len(self._entries) + 1
        ops.append(Op("layout", widths, widths, rows, rows, op_type="Gather", repeats=moves * is_narrowed))
        if self._units.is_needed_whole:
            ops.append(Op("linear", widths, step.width * is_narrowed, rows, rows, repeats=is_narrowed))
        return ops

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        graph, step, kept = state.graph, self._units.step, np.sort(self._order[: self.ranks[option, 0]])
        graph.forget_shapes(name for node in step.nodes for name in node.outputs)
        written = {name: graph.fresh(f"{name}/narrowed") for name in (step.hidden, step.memory[1])}
        read = written | {step.memory[0]: _gather(graph, step.memory[0], kept, -1)}
        for node in (graph.producers[x.output] for x in step.nodes if x.op in ("Add", "Sub", "Mul", "Tanh")):
            if read.keys() & {*node.inputs, *node.outputs}:
                graph.remove(node)
                graph.add(node.edited([read.get(x, x) for x in node.inputs], [written.get(x, x) for x in node.outputs]))
        for name, narrowed in written.items():
            self._widen(graph, narrowed, name, kept)
        for name, gates in self.writers.items():
            state.narrow_outputs(name, (step.width * np.arange(gates)[:, None] + kept).ravel())
        for entry in self._entries:
            self._narrow_reader(state, entry, kept, read)

    def _widen(self, graph: Graph, narrowed: str, output: str, kept: Array) -> None:
        """With zeros for the lost units, or where they are needed, with what the others predict of them."""
        step = self._units.step
        if output == step.hidden and self._units.is_needed_whole:
            entry = next(entry for entry in self._entries if entry.layer in step.layers)
            weighting, places = self._calibrated.weighting(entry.layer), entry.offset + np.arange(step.width)
            decode, mean = predictor(weighting.channels[np.ix_(places, places)], kept), weighting.mean[places]
            decode[kept] = np.eye(len(kept))
            product = graph.emit("MatMul", [narrowed, decode.T.astype(np.float32)], f"{output}/widen")
            graph.emit("Add", [product, (mean - decode @ mean[kept]).astype(np.float32)], f"{output}/mean", output)
            return
        pads, places = (
            np.zeros(2 * len(self._calibrated.trace.shapes[output]), np.int64),
            np.full(step.width, len(kept)),
        )
        pads[-1], places[kept] = 1, np.arange(len(kept))
        _gather(graph, graph.emit("Pad", [narrowed, pads], f"{output}/pad"), places, -1, output)

    def _narrow_reader(self, state: RewriteState, entry: Entry, kept: Array, made: dict[str, str]) -> None:
        """`made` has the narrow copies of tensors so far."""
        graph, layer, width = state.graph, entry.layer, self._units.step.width
        if entry.tensor and entry.tensor not in made:
            made[entry.tensor] = _gather(graph, entry.tensor, kept, channel_axis(layer, self._calibrated.trace))
        before = np.arange(layer.inputs)
        if entry.tensor == layer.input:
            now = state.layers[layer.name]
            state.layers[layer.name] = replace(
                now, nodes=(now.nodes[0].with_input(0, made[entry.tensor]), *now.nodes[1:])
            )
        elif entry.tensor:
            graph.rewire([graph.producers[layer.input]], entry.tensor, made[entry.tensor])
            graph.forget_shapes([layer.input])
            before = state.channels.get(layer.input, before)
        left = np.flatnonzero(~np.isin(before, entry.offset + np.setdiff1d(np.arange(width), kept)))
        if entry.tensor != layer.input:
            state.channels[layer.input] = before[left]
        state.narrow_inputs(layer.name, left, self._calibrated.weighting(layer))


def _gather(graph: Graph, name: str, places: Array, axis: int, output: str = "") -> str:
    return graph.emit("Gather", [name, places], f"{output or name}/units", output, axis=axis)


def _offers(calibrated: CalibratedModel, units: HiddenUnits) -> Sequence[WidthCandidates]:
    return [NarrowedCell(calibrated, units)]


def find(calibrated: CalibratedModel) -> Proposals:
    for step in find_steps(calibrated.graph, calibrated.layers, calibrated.trace.values):
        units: HiddenUnits | str = "its cell is not in the form that fuse_gates gives it"
        if not (calibrated.stream and calibrated.sequences):
            units = "only sequences that leave out the states show what its hidden units do"
        elif step.is_fused and calibrated.graph.opset >= 11 and not any(x.is_separate for x in step.layers):
            units = find_hidden_units(calibrated, step, calibrated.stream.states)
        yield (
            Skip(step.layers[0].name, units)
            if isinstance(units, str)
            else propose(step.layers, _offers, calibrated, units)
        )
