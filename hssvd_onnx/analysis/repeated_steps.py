"""Cells that run many steps with the same weights: written out one step after another, or as the body of a `Loop`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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

_NO_CELL = "its body is not one LSTM or GRU step over the first axis of a sequence"


@dataclass(frozen=True)
class Chain:
    steps: Sequence[Step]
    place: int
    """Of `h` among each step's two sources."""

    @property
    def inputs(self) -> list[str]:
        return [list(step.sources)[1 - self.place] for step in self.steps]

    @property
    def states(self) -> list[str]:
        return [list(step.sources)[self.place] for step in self.steps]


@dataclass(frozen=True)
class LoopedCell:
    step: Step
    state: str
    """The step's source `h`."""
    sequence: str
    firsts: Sequence[str]
    """The outer tensors that `h`, and an LSTM's `c`, start from."""
    results: Mapping[str, int]
    """The Loop's outputs that are read, each with its place among those of ONNX's own node."""


def find_chains(model: ModelAnalysis) -> Iterator[Chain]:
    """Runs of two or more steps."""
    graph, shapes, chains = model.graph, model.trace.shapes, dict[str, list[Step]]()
    # The first step's product with a state of zeros depends on no input, so it is not among the model's layers.
    idle = (x.name for x in model.refusals if model.allows(x.name))
    names = {*idle, *(layer.name for layer in model.layers)}
    layers = [x for x in find_layers(graph)[0] if x.name in names] if any(x.shared for x in model.layers) else []
    for found in find_steps(graph, layers, model.trace.values):
        if len(shapes[found.hidden]) == 2:
            step, chain = _apart(graph, found, shapes), chains.pop(found.memory[0], [])
            follows = chain and _reads_two(step, chain[-1].hidden) and _are_alike(chain[-1], step)
            chains[step.memory[1]] = [*chain, step] if follows else [step]
    for chain in (chain for chain in chains.values() if len(chain) > 1):
        yield Chain(chain, list(chain[1].sources).index(chain[0].hidden))


def why_not_one_node(graph: Graph, chain: Chain) -> str:
    steps = chain.steps
    inside = {graph.producers[node.output] for step in steps for node in step.nodes}
    if any(before.hidden != state for (before, _), state in zip(pairwise(steps), chain.states[1:], strict=True)):
        return "its steps are not all wired alike"
    if inside.intersection(graph.upstream(chain.inputs)):
        return "its input depends on its own earlier outputs"
    memories = [step.memory[1] for step in steps[:-1] if step.op == "LSTM"]
    if any(name in graph.outputs or not inside.issuperset(graph.readers(name)) for name in memories):
        return "its memory is read between the steps"
    weights = {layer.nodes[0].inputs[1] for step in steps for layer in step.layers}
    is_shared = not all(inside.issuperset(graph.readers(name)) for name in weights)
    return "other nodes need its weights too" if is_shared else ""


def find_looped_cell(model: ModelAnalysis, loop: Node) -> LoopedCell | str:
    """Or why there is none. The steps depend on no data, so a run of both forms can confirm their order."""
    graph, trace = model.graph, model.trace
    body = body_graph(graph, loop.attributes["body"])
    given = dict(zip((value.name for value in body.inputs[2:]), loop.inputs[2:], strict=True))
    ends = [_copied(body, name) for name in body.outputs[1:]]
    fed = dict(zip(ends, given, strict=False))
    outer = {name: name for name in loop.reads if name not in given} | {x: given[x] for x in given if fed.get(x) == x}
    body.tensors.update({x: value for x, name in outer.items() if (value := graph.constant(name)) is not None})
    steps = list(find_steps(body, find_layers(body)[0], {}))
    if len(steps) != 1 or not (state := fed.get(steps[0].hidden)):
        return _NO_CELL
    step = _apart(body, steps[0], {state: (steps[0].width,)})
    if not _reads_two(step, state) or fed.get(step.memory[1]) != step.memory[0]:
        return _NO_CELL
    pick, states = _picking(body, *step.sources.keys() - {state}), list(dict.fromkeys([state, step.memory[0]]))
    if not pick or len(trace.shapes.get(sequence := outer.get(pick.inputs[0], ""), ())) != 3:
        return _NO_CELL
    counters = [end for end, name in fed.items() if name not in (*states, *outer)]
    inner = {name for node in body.upstream([body.outputs[0], pick.inputs[1], *counters]) for name in node.reads}
    control = {given.get(name, name) for name in (*inner, *loop.inputs[:2])} & trace.shapes.keys()
    follows_length = fixed_size(graph, sequence, 0) or not all(map(graph.is_constant, control))
    if inner.intersection(states) or control & trace.live or not follows_length:
        return "its number of steps may differ from the length of its sequence"
    results = {}
    for index, (output, end) in enumerate(zip(loop.outputs, ends, strict=False)):
        places = {step.memory[1]: 2, step.hidden: 1} if index < len(given) else {step.hidden: 0}
        if output in graph.outputs or graph.readers(output):
            if end not in places:
                return _NO_CELL
            results[output] = places[end]
    return LoopedCell(step, state, sequence, [given[name] for name in states], results)


def _picking(body: Graph, name: str) -> Node | None:
    """The Gather that takes a step's input from the first axis of a sequence."""
    makers = (body.producers.get(origin) for origin in origins(body, name))
    nodes = [node for node in makers if node and node.op not in ("Identity", "Squeeze")]
    return nodes[0] if [node.op for node in nodes] == ["Gather"] and not nodes[0].attributes.get("axis") else None


def _copied(graph: Graph, name: str) -> str:
    while (node := graph.producers.get(name)) and node.op == "Identity":
        name = node.inputs[0]
    return name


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


def _are_alike(first: Step, second: Step) -> bool:
    arrays = ([x for gate in step.gates for x in (*gate.weights.values(), gate.bias)] for step in (first, second))
    return first.resets_first == second.resets_first and all(map(np.array_equal, *arrays))
