"""Models that carry state from one call to the next."""

import re
from collections.abc import Callable, Iterator, Mapping

import numpy as np
from onnx import ValueInfoProto

from hssvd_onnx.arrays import Feed
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.graph import Graph, declared_shape, element_type

_DECORATION = re.compile(r"output|input|initial|updated|new|next|prev|last|init|out|in|[\W_]", re.IGNORECASE)


def find_states(graph: Graph, given: Mapping[str, str]) -> dict[str, str]:
    """The input that each state output is fed back to: as given, or else where names and shapes agree."""
    inputs = {value.name: value for value in graph.inputs}
    outputs = {value.name: value for value in graph.shell.graph.output}
    for output, name in given.items():
        if output not in outputs or name not in inputs:
            raise UsageError(f"--state {output}={name} must name one of {list(outputs)}, then one of {list(inputs)}")
        if not _alike(outputs[output], inputs[name]):
            raise UsageError(f"--state {output}={name} joins tensors of different shapes or types")
    found = {
        output: name
        for output, value in outputs.items()
        for name in inputs
        if _stem(output) and _stem(output) == _stem(name) and _alike(value, inputs[name])
    }
    return dict(given) or (found if len(set(found.values())) == len(found) < len(inputs) else {})


def _stem(name: str) -> str:
    return re.sub(r"(?<=\D)[n0]$", "", _DECORATION.sub("", name).lower())


def _alike(output: ValueInfoProto, value: ValueInfoProto) -> bool:
    written, read = declared_shape(output), declared_shape(value)
    if not output.type.HasField("tensor_type") or element_type(output) != element_type(value) or read is None:
        return False
    sizes = zip(written or read, read, strict=False)
    return len(written or read) == len(read) and all(a == b or str in (type(a), type(b)) for a, b in sizes)


class Stream:
    """Rolls a model over a sequence: a feed without the states, whose arrays have a first axis of steps."""

    def __init__(self, graph: Graph, states: Mapping[str, str]) -> None:
        self.states = states
        self._zeros = {
            value.name: np.zeros(
                [1 if isinstance(n, str) else n for n in declared_shape(value) or ()], element_type(value)
            )
            for value in graph.inputs
            if value.name in states.values()
        }

    def roll(self, run: Callable[[Feed], Feed], sequence: Feed) -> Iterator[tuple[Feed, Feed]]:
        """Each step's inputs and outputs, starting from zero states and feeding back the model's own."""
        carried = self._zeros
        for step in range(len(next(iter(sequence.values())))):
            feed = {name: np.asarray(value[step]) for name, value in sequence.items()} | carried
            outputs = run(feed)
            carried = {name: outputs[output] for output, name in self.states.items()}
            if any(value.shape != feed[name].shape for name, value in carried.items()):
                raise UsageError(
                    "a state changes its shape from step to step: give each step's inputs, states included"
                )
            yield feed, outputs
