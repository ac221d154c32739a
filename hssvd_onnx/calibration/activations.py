"""Running a graph a piece at a time over many samples, keeping only the activations still needed."""

from collections.abc import Iterator, Sequence

from hssvd_onnx.arrays import Feed
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.runtime import Session, describe
from hssvd_onnx.system.threads import parallel


class ActivationCache:
    """The part of the graph that has not run yet may be edited between steps."""

    def __init__(self, graph: Graph, samples: Sequence[Feed], choices: Sequence[Feed] = ()) -> None:
        """`choices` has inner tensors for each sample, which are taken as they are and not computed."""
        self.graph, self.samples, self._choices = graph, samples, choices
        self._chosen = {name: describe(name, [x[name] for x in choices]) for name in (choices[0] if choices else ())}
        self.states: list[Feed] = []
        """The live tensors of each sample in flight."""
        self._done: set[Node] = set()
        if choices:  # the nodes that serve only to choose will never run
            self._done = set(graph.nodes).difference(graph.upstream(graph.outputs, self._chosen))
        self._varying = {value.name for value in graph.inputs} | self._chosen.keys()

    def advance(self, wanted: Sequence[str], count: int) -> None:
        """Put `wanted` in the states of the first `count` samples. Samples that join here run from the start."""
        held = self.states[0].keys() if self.states else set()
        nodes = self.graph.upstream(wanted, {*held, *self._chosen})
        self._done.update(nodes)
        for node in nodes:
            if self._varying.intersection(node.reads):
                self._varying.update(filter(None, node.outputs))
        reached = [*held, *(name for node in nodes for name in node.outputs if name in self._varying)]
        live = [
            name
            for name in reached
            if name in self.graph.outputs or not self._done.issuperset(self.graph.readers(name))
        ]
        keep = list(dict.fromkeys([*wanted, *live]))
        del self.states[count:]
        if self.states:
            new = [name for name in keep if name not in held]
            for index, values in enumerate(self.run(self.graph, new) if new else [{}] * len(self.states)):
                state = self.states[index] | values
                self.states[index] = {name: state[name] for name in keep}
        if count > len(self.states):
            session, joining = (
                Session(self.graph, keep, self._chosen),
                range(len(self.samples))[len(self.states) : count],
            )
            self.states += parallel(lambda index: session(self._feed(index)), joining)

    def run(self, graph: Graph, wanted: Sequence[str], count: int | None = None) -> Iterator[Feed]:
        """Go on from the first `count` states through `graph`, which must agree with ours on all that has run."""
        nodes = graph.upstream(wanted, {*self.states[0], *self._chosen})
        needed = {*wanted, *(name for node in nodes for name in node.reads)}
        given = {
            name: describe(name, [state[name] for state in self.states]) for name in self.states[0] if name in needed
        }
        session = Session(graph, wanted, self._chosen | given)
        from_inputs = any(name not in given for name in session.inputs)

        def step(index: int) -> Feed:
            return session(self._feed(index) | self.states[index] if from_inputs else self.states[index])

        return parallel(step, range(len(self.states))[:count])

    def _feed(self, index: int) -> Feed:
        return self.samples[index] | self._choices[index] if self._choices else self.samples[index]
