"""Where the hidden units of a streaming cell go: into layers, out through a state, and back in at the next step."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hssvd_onnx.analysis.channel_groups import channel_axis
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.movement import move, moved_inputs, numbered
from hssvd_onnx.analysis.steps import Step
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.graph.branches import BRANCHES, holds_weights, passed_on
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import SHAPE_ONLY

_ONE_BY_ONE = {"Relu", "LeakyRelu", "Tanh", "Sigmoid", "Elu", "Gelu", "HardSwish"}


@dataclass(frozen=True)
class Entry:
    """A tensor that holds a cell's units in their order, and the layer that reads it, alone or through a Concat."""

    tensor: str
    layer: Layer
    offset: int
    """Of the first unit, among the layer's input channels."""


@dataclass(frozen=True)
class HiddenUnits:
    step: Step
    entries: tuple[Entry, ...]
    is_needed_whole: bool
    """Whether something other than a layer reads them too, such as a residual sum or an output."""


def find_hidden_units(model: ModelAnalysis, step: Step, states: Mapping[str, str]) -> HiddenUnits | str:
    """Or why they can't be narrowed. `states` has the input that each state output is fed back to."""
    graph, shapes = model.graph, model.trace.shapes
    units = np.broadcast_to(numbered((step.width,)), shapes[step.hidden])
    hidden = _follow(model, step.hidden, units, states, step)
    memory = hidden if step.op == "GRU" else _follow(model, step.memory[1], units, states, step)
    if not np.array_equal(memory.get(step.memory[0], ()), units):
        return "its state doesn't come back to it at the next step"
    if step.op == "LSTM" and _other_uses(model, memory, states, set(step.nodes)):
        return "its memory is also read by other nodes"
    entries, served = [], {node for node in step.nodes if node.op not in ("Concat", "Gemm", "MatMul")}
    for layer in (x for x in model.layers if x.groups == 1 and not (x.is_separate or x.transposed or x.addend)):
        axis, join = channel_axis(layer, model.trace), graph.producers.get(layer.input)
        parts, reader = (layer.input,), layer.nodes[0]
        if join and join.op == "Concat" and graph.only_reader(layer.input) and layer.input not in graph.outputs:
            is_along = join.attributes["axis"] in (axis, axis + len(shapes[layer.input]))
            parts, reader = (join.inputs, join) if is_along else (parts, reader)  # type: ignore[assignment]
        places = [place for place, name in enumerate(parts) if name in hidden]
        if len(places) == 1 and _holds_all(hidden[parts[places[0]]], axis, step.width):
            entries.append(Entry(parts[places[0]], layer, sum(shapes[name][axis] for name in parts[: places[0]])))
            served |= {reader, layer.nodes[0]}
    if not any(entry.layer in step.layers for entry in entries):
        return "its state doesn't come back to it at the next step"
    return HiddenUnits(step, tuple(entries), _other_uses(model, hidden, states, served))


def _holds_all(numbers: Array, axis: int, width: int) -> bool:
    return numbers.shape[axis] == width and bool((np.moveaxis(numbers, axis, -1) == numbered((width,))).all())


def _follow(model: ModelAnalysis, start: str, units: Array, states: Mapping[str, str], step: Step) -> Feed:
    """The unit that each value of a tensor belongs to, or zero, for the tensors that hold any."""
    graph, trace, found = model.graph, model.trace, {start: np.ascontiguousarray(units)}
    for is_next_step in (False, True):
        for node in model.ops:
            if not found.keys() & node.reads or (node in step.nodes and node.op != "Concat"):
                continue
            if node.op == "If":
                for branch in BRANCHES:
                    pairs = zip(node.outputs, passed_on(node, branch), strict=False)
                    found |= {output: found[name] for output, name in pairs if name in found}
            elif node.op in _ONE_BY_ONE:
                found[node.output] = found[node.inputs[0]]
            elif inputs := moved_inputs(trace, node):
                numbers = {x: found.get(x, np.zeros(trace.shapes[x], np.float32)) for x in inputs}
                found |= {name: x for name, x in move(graph, trace, node, numbers).items() if x.any()}
        if not is_next_step:
            found |= {name: found[output] for output, name in states.items() if output in found}
    return found


def _other_uses(model: ModelAnalysis, found: Feed, states: Mapping[str, str], served: set[Node]) -> bool:
    """Whether the units are an output that isn't fed back, or are read by a node that they weren't followed through."""

    def is_followed(node: Node) -> bool:
        if node.op == "If":  # a branch that is still inside runs on states of its own
            return all(passed_on(node, x) or holds_weights(node.attributes[x]) for x in BRANCHES)
        return node.op in SHAPE_ONLY | _ONE_BY_ONE or bool(moved_inputs(model.trace, node))

    readers = {node for name in found for node in model.graph.readers(name)} - served
    return any(x in found and x not in states for x in model.graph.outputs) or not all(map(is_followed, readers))
