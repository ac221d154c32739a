"""`h₁ = cell(x₁, h₀), h₂ = cell(x₂, h₁), … → LSTM(X, h₀)`, for steps that are written out or run by a `Loop`."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.repeated_steps import Chain, LoopedCell, find_chains, find_looped_cell, why_not_one_node
from hssvd_onnx.analysis.steps import Step
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass


class RollCells(ExactPass):
    """Make a native LSTM or GRU of a cell that runs many steps with the same weights."""

    name = "roll_cells"

    def find(self, model: ModelAnalysis) -> Edits:
        graph = model.graph
        if graph.opset < 11:
            return
        for loop in [node for node in model.ops if node.op == "Loop" and model.allows(node.name)]:
            if isinstance(cell := find_looped_cell(model, loop), str):
                yield Skip(loop.name, cell)
            else:
                yield Match([loop.name], partial(_replace_loop, graph, loop, cell))
        for chain in list(find_chains(model)):
            names = [layer.name for step in chain.steps for layer in step.layers]
            if reason := why_not_one_node(graph, chain):
                yield Skip(names[0], reason)
            else:
                yield Match(names, partial(_replace_chain, graph, chain))


def _replace_loop(graph: Graph, loop: Node, cell: LoopedCell) -> None:
    graph.remove(loop)
    made = _native(graph, cell.step, cell.state, loop.name, cell.sequence, cell.firsts)
    for output, place in cell.results.items():
        graph.emit("Identity", [made[place]], f"{loop.name}/output", output)


def _replace_chain(graph: Graph, chain: Chain) -> None:
    first, last, state = chain.steps[0], chain.steps[-1], chain.states[0]
    name, shape = graph.fresh(f"{first.layers[0].name}/{first.op}"), np.array([1, -1, first.sources[chain.inputs[0]]])
    inputs = [graph.emit("Reshape", [x, shape], f"{name}/step") for x in chain.inputs]
    sequence = graph.emit("Concat", inputs, f"{name}/sequence", axis=0)
    firsts = [state, first.memory[0]] if first.op == "LSTM" else [state]
    every, *lasts = _native(graph, first, state, name, sequence, firsts)
    for time, step in enumerate(chain.steps[:-1]):
        graph.emit("Gather", [every, np.array(time)], f"{name}/output", step.hidden)
    for source, output in zip(lasts, (last.hidden, last.memory[1]), strict=False):
        graph.emit("Identity", [source], f"{name}/last", output)


def _native(graph: Graph, step: Step, state: str, name: str, sequence: str, firsts: Sequence[str]) -> list[str]:
    """Add the node. `state` is the step's source `h`. It returns `h` at every step, and the last states."""
    (x,) = step.sources.keys() - {state}
    of_input, of_state = step.gates, step.gates
    late_bias = np.zeros(4 * step.width)
    if step.op == "GRU":
        of_input, of_state = step.gates[:3], [*step.gates[:2], step.gates[3]]
        late_bias = np.append(np.zeros(2 * step.width), step.gates[3].bias)
    arrays = [
        np.concatenate([gate.weights.get(source, np.zeros((step.width, step.sources[source]))) for gate in gates])
        for source, gates in ((x, of_input), (state, of_state))
    ]
    arrays.append(np.concatenate([*(gate.bias for gate in of_input), late_bias]))
    weights = [graph.store(f"{name}.{key}", v[None].astype(np.float32)) for key, v in zip("WRB", arrays, strict=True)]
    states = [graph.emit("Reshape", [x, np.array([1, -1, step.width])], f"{name}/first") for x in firsts]
    outputs = [graph.fresh(f"{name}/{part}") for part in ("steps", "hidden", "memory")[: 1 + len(states)]]
    reset = {"linear_before_reset": int(not step.resets_first)} if step.op == "GRU" else {}
    graph.add(Node.make(step.op, [sequence, *weights, "", *states], outputs, name, hidden_size=step.width, **reset))
    shapes = [0, -1, step.width], *[[-1, step.width]] * len(states)
    return [graph.emit("Reshape", [x, np.array(s)], f"{name}/Reshape") for x, s in zip(outputs, shapes, strict=True)]
