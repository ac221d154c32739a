"""`h₁ = cell(x₁, h₀), h₂ = cell(x₂, h₁), … → LSTM(X, h₀)`, for steps that are written out or run by a `Loop`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from hssvd_onnx.analysis.layers import find_layers
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.movement import origins
from hssvd_onnx.analysis.steps import Gate, Step, find_steps
from hssvd_onnx.arrays import Shape
from hssvd_onnx.graph.branches import body_graph
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.trace import fixed_size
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
            yield _match_loop(model, loop)
        shapes, found = model.trace.shapes, find_steps(graph, model.layers, model.trace.values)
        steps = [_apart(graph, step, shapes) for step in found if len(shapes[step.hidden]) == 2]
        for chain, place in _chains(steps):
            names = [layer.name for step in chain for layer in step.layers]
            if reason := _why_not_rolled(graph, chain, place):
                yield Skip(names[0], reason)
            else:
                yield Match(names, partial(_roll_chain, graph, chain, place))


def _native(graph: Graph, step: Step, state: str, name: str, sequence: str, firsts: Sequence[str]) -> list[str]:
    """Add the node. `state` is the step's source `h`. It returns `h` at every step, and the last states."""
    (x,) = step.sources.keys() - {state}
    gates, bias = step.gates[:3] if step.op == "GRU" else step.gates, np.zeros((len(step.gates), step.width))
    recurrent = [*gates[:2], step.gates[3]] if step.op == "GRU" else gates
    bias[2] = step.gates[3].bias if step.op == "GRU" else 0
    arrays = [
        np.concatenate([gate.weights.get(source, np.zeros((step.width, step.sources[source]))) for gate in part])
        for source, part in ((x, gates), (state, recurrent))
    ]
    arrays.append(np.concatenate([*(gate.bias for gate in gates), *bias[: len(gates)]]))
    weights = [graph.store(f"{name}.{key}", v[None].astype(np.float32)) for key, v in zip("WRB", arrays, strict=True)]
    states = [graph.emit("Reshape", [x, np.array([1, -1, step.width])], f"{name}/first") for x in firsts]
    outputs = [graph.fresh(f"{name}/{part}") for part in ("steps", "hidden", "memory")[: 1 + len(states)]]
    reset = {"linear_before_reset": int(not step.resets_first)} if step.op == "GRU" else {}
    graph.add(Node.make(step.op, [sequence, *weights, "", *states], outputs, name, hidden_size=step.width, **reset))
    shapes = [0, -1, step.width], *[[-1, step.width]] * len(states)
    return [graph.emit("Reshape", [x, np.array(s)], f"{name}/Reshape") for x, s in zip(outputs, shapes, strict=True)]


def _apart(graph: Graph, step: Step, shapes: Mapping[str, Shape]) -> Step:
    """With `x` and `h` as its sources, if it reads their Concat. The shape of one of them must be known."""
    for source, width in step.sources.items():
        concat = graph.producers.get(source)
        if concat and concat.op == "Concat" and len(concat.reads) == 2 and shapes.keys() & concat.reads:
            first, second = concat.reads
            cut = shapes[first][-1] if first in shapes else width - shapes[second][-1]
            step = replace(step, gates=[_cut(gate, source, concat.reads, cut) for gate in step.gates])
    return step


def _cut(gate: Gate, source: str, parts: Sequence[str], at: int) -> Gate:
    if source not in gate.weights:
        return gate
    others = Gate({name: weight for name, weight in gate.weights.items() if name != source}, gate.bias)
    return others + Gate(dict(zip(parts, np.hsplit(gate.weights[source], [at]), strict=True)), 0 * gate.bias)


def _reads_two(step: Step, state: str) -> bool:
    """Whether it has one input besides its state, as a native cell does."""
    is_usual = step.op == "LSTM" or (state == step.memory[0] and state not in step.gates[2].weights)
    return is_usual and len(step.sources) == 2 and state in step.sources


def _chains(steps: Sequence[Step]) -> Iterator[tuple[list[Step], int]]:
    """Runs of two or more steps that follow on, each with the place of `h` among a step's sources."""
    chains: dict[str, list[Step]] = {}
    for step in steps:
        chain = chains.pop(step.memory[0], [])
        follows = chain and _reads_two(step, chain[-1].hidden) and _are_alike(chain[-1], step)
        chains[step.memory[1]] = [*chain, step] if follows else [step]
    for chain in (chain for chain in chains.values() if len(chain) > 1):
        yield chain, list(chain[1].sources).index(chain[0].hidden)


def _are_alike(first: Step, second: Step) -> bool:
    arrays = ([x for gate in step.gates for x in (*gate.weights.values(), gate.bias)] for step in (first, second))
    return first.resets_first == second.resets_first and all(map(np.array_equal, *arrays))


def _why_not_rolled(graph: Graph, chain: Sequence[Step], place: int) -> str:
    inside = {graph.producers[node.output] for step in chain for node in step.nodes}
    if not all(list(step.sources)[place] == before.hidden for before, step in pairwise(chain)):
        return "its steps are not all wired alike"
    if inside.intersection(graph.upstream(list(step.sources)[1 - place] for step in chain)):
        return "its input depends on its own earlier outputs"
    memories = [step.memory[1] for step in chain[:-1] if step.op == "LSTM"]
    if any(name in graph.outputs or not inside.issuperset(graph.readers(name)) for name in memories):
        return "its memory is read between the steps"
    weights = {layer.nodes[0].inputs[1] for step in chain for layer in step.layers}
    if not all(inside.issuperset(graph.readers(name)) for name in weights):
        return "other nodes need its weights too"
    return ""


def _roll_chain(graph: Graph, chain: Sequence[Step], place: int) -> None:
    first, name = chain[0], graph.fresh(f"{chain[0].layers[0].name}/{chain[0].op}")
    state, x = list(first.sources)[place], list(first.sources)[1 - place]
    shape = np.array([1, -1, first.sources[x]])
    inputs = [graph.emit("Reshape", [list(step.sources)[1 - place], shape], f"{name}/step") for step in chain]
    sequence = graph.emit("Concat", inputs, f"{name}/sequence", axis=0)
    firsts = [state, first.memory[0]] if first.op == "LSTM" else [state]
    every, *lasts = _native(graph, first, state, name, sequence, firsts)
    for time, step in enumerate(chain[:-1]):
        graph.emit("Gather", [every, np.array(time)], f"{name}/output", step.hidden)
    for source, output in zip(lasts, (chain[-1].hidden, chain[-1].memory[1]), strict=False):
        graph.emit("Identity", [source], f"{name}/last", output)


def _match_loop(model: ModelAnalysis, loop: Node) -> Match[None] | Skip:
    """The steps must depend on no data, and the check that follows every exact pass confirms their order."""
    graph, live = model.graph, model.trace.live
    body = body_graph(graph, loop.attributes["body"])
    _, _, *carried = (value.name for value in body.inputs)
    given, returned = dict(zip(carried, loop.inputs[2:], strict=True)), body.outputs[1:]
    ends = [_copied(body, name) for name in returned]
    outer = {name: given[name] for name, end in zip(carried, ends, strict=False) if name == end}
    for name in (*outer, *loop.reads):
        if (value := graph.constant(outer.get(name, name))) is not None and (name in outer or name not in given):
            body.tensors[name] = value
    steps = list(find_steps(body, find_layers(body)[0], {}))
    refusal = Skip(loop.name, "its body is not one LSTM or GRU step over the first axis of a sequence")
    if len(steps) != 1:
        return refusal
    step, fed = steps[0], dict(zip(ends, carried, strict=False))
    state = fed.get(step.hidden, "")
    step = _apart(body, step, {state: (step.width,)})
    if not _reads_two(step, state) or fed.get(step.memory[1]) != step.memory[0]:
        return refusal
    (x,) = step.sources.keys() - {state}
    picks = [n for name in origins(body, x) if (n := body.producers.get(name)) and n.op not in ("Identity", "Squeeze")]
    if len(picks) != 1 or picks[0].op != "Gather" or picks[0].attributes.get("axis"):
        return refusal
    sequence = outer.get(picks[0].inputs[0], picks[0].inputs[0])
    control = [body.outputs[0], picks[0].inputs[1]]
    control += [returned[place] for place, name in enumerate(carried) if name not in (state, step.memory[0], *outer)]
    reads = {given.get(name, name) for node in body.upstream(control) for name in node.reads} | {*loop.inputs[:2]}
    is_counted = not all(graph.is_constant(name) for name in reads if name in model.trace.shapes)
    if len(model.trace.shapes.get(sequence, ())) != 3 or {state, step.memory[0]} & {
        x for n in body.upstream(control) for x in n.reads
    }:
        return refusal
    if live.intersection(reads) or not (is_counted or fixed_size(graph, sequence, 0)):
        return Skip(loop.name, "its number of steps may differ from the length of its sequence")
    results = {}
    for place, (output, end) in enumerate(zip(loop.outputs, ends, strict=False)):
        if output in graph.outputs or graph.readers(output):
            kinds = {step.memory[1]: 2, step.hidden: 1} if place < len(carried) else {step.hidden: 0}
            if end not in kinds:
                return refusal
            results[output] = kinds[end]

    def roll() -> None:
        firsts = [given[name] for name in dict.fromkeys([state, step.memory[0]])]
        graph.remove(loop)
        made = _native(graph, step, state, loop.name, sequence, firsts)
        for output, place in results.items():
            graph.emit("Identity", [made[place]], f"{loop.name}/output", output)

    return Match([loop.name], roll)


def _copied(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.op == "Identity":
        name = node.inputs[0]
    return name
