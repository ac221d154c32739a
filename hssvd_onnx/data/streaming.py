"""Models that carry state from one call to the next."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, islice

import numpy as np

from hssvd_onnx.arrays import Feed
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.graph import Graph, declared_shape, element_type
from hssvd_onnx.graph.sequences import SequenceSession

CHAIN = 8
"""This many sequences are also run as one, since errors in a state may take longer than one to build up."""


def length(sequence: Feed) -> int:
    return len(next(iter(sequence.values())))


def chained(sequences: Sequence[Feed], count: int) -> Iterator[list[Feed]]:
    """Runs of up to `count` neighbours whose steps have one shape."""
    for _, alike in groupby(sequences, lambda sequence: [value.shape[1:] for value in sequence.values()]):
        while chain := list(islice(alike, count)):
            yield chain


def concatenated(chain: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([sequence[name] for sequence in chain]) for name in chain[0]}


class Stream:
    """Rolls a model over a sequence: a feed without the states, whose arrays have a first axis of steps."""

    def __init__(self, graph: Graph, states: Mapping[str, str]) -> None:
        self.states = states
        self.goes_on = False
        """Whether the model is known to run on from one sequence into the next, as it does on a device."""
        self.zeros = {
            value.name: np.zeros(
                [1 if isinstance(n, str) else n for n in declared_shape(value) or ()], element_type(value)
            )
            for value in graph.inputs
            if value.name in states.values()
        }

    def roll(self, run: Callable[[Feed], Feed], sequence: Feed) -> Iterator[tuple[Feed, Feed]]:
        """Each step's inputs and outputs, starting from zero states and feeding back the model's own."""
        carried = self.zeros
        for step in range(length(sequence)):
            feed = {name: np.asarray(value[step]) for name, value in sequence.items()} | carried
            outputs = run(feed)
            carried = {name: outputs[output] for output, name in self.states.items()}
            if any(value.shape != feed[name].shape for name, value in carried.items()):
                raise UsageError(
                    "a state changes its shape from step to step: give each step's inputs, states included"
                )
            yield feed, outputs

    def recorder(self, graph: Graph, wanted: Sequence[str]) -> Callable[[Feed], Feed]:
        """A faster `roll`, which gives these tensors with a first axis of steps. Their shapes must not change."""
        session = SequenceSession(graph, wanted, self.states)
        return lambda sequence: session(self.zeros | sequence)
