"""A streaming model in PyTorch, over several sequences side by side."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from hssvd_onnx.arrays import Feed
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.trace import depending_on
from hssvd_onnx.interpreter.network import Network, Values
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

Tensors = dict[str, Tensor]


class Unrolled:
    """Only the nodes between a state's input and its output run step by step. The others take all steps at once."""

    def __init__(self, network: Network, states: Mapping[str, str], constants: Collection[str]) -> None:
        """`constants` are the inputs that are the same at every step of every sequence."""
        graph, self._network, self._states, self._is_batched = network.graph, network, states, True
        self._varying = depending_on(graph, {value.name for value in graph.inputs} - set(constants))
        later, nodes = depending_on(graph, states.values()), [x for x in graph.nodes if x.output in self._varying]
        loop = set(graph.upstream(states))
        self._before = [node for node in nodes if node.output not in later]
        self._loop = [node for node in nodes if node.output in later and node in loop]
        self._after = [node for node in nodes if node.output in later and node not in loop]

    def __call__(self, feed: Feed, first: Tensors, wanted: Sequence[str]) -> tuple[Tensors, Tensors]:
        """`feed` and the results are `[steps, sequences, …]`, and states `[sequences, …]`. The last states come too."""
        inputs = {name: self._network.tensor(value) for name, value in feed.items()}
        steps, lanes = next(iter(inputs.values())).shape[:2]
        one = self._network.run({x: v[0, 0] for x, v in inputs.items()} | {x: v[0] for x, v in first.items()})
        fixed = {name: value for name, value in one.items() if name not in self._varying}
        flat = {name: value.flatten(0, 1) for name, value in inputs.items() if name in self._varying}
        late = self._reads(self._after) | set(wanted)
        flat |= self._each(self._before, flat, fixed, late | self._reads(self._loop) | self._states.keys())
        needed = (self._reads(self._loop) | self._states.keys()) & flat.keys()
        sliced, states, history = {x: flat[x].unflatten(0, (steps, lanes)).unbind() for x in needed}, first, []
        for time in range(steps):
            given = {name: values[time] for name, values in sliced.items()} | states
            history.append(given | self._each(self._loop, given, fixed, late | self._states.keys()))
            states = {name: history[-1][output] for output, name in self._states.items()}
        flat |= {name: torch.cat([step[name] for step in history]) for name in history[0].keys() & late - flat.keys()}
        flat |= self._each(self._after, flat, fixed, set(wanted))
        results = {x: flat[x] if x in flat else fixed[x].expand(steps * lanes, *fixed[x].shape) for x in wanted}
        return {name: value.unflatten(0, (steps, lanes)) for name, value in results.items()}, states

    def _reads(self, nodes: Sequence[Node]) -> set[str]:
        return {name for node in nodes for name in node.reads}

    def _each(self, nodes: Sequence[Node], given: Tensors, fixed: Values, wanted: Collection[str]) -> Tensors:
        """Run some nodes for each index of the first axis, since a graph may take only one sample."""
        if not (names := [name for node in nodes for name in node.outputs if name in wanted]):
            return {}

        def run(inputs: Tensors) -> Tensors:
            values = self._network.run_nodes(nodes, fixed | inputs)
            return {name: values[name] for name in names}

        if self._is_batched:
            with Tolerating(_log, "the sequences are run one at a time", RuntimeError):
                batched: Callable[[Tensors], Tensors] = torch.vmap(run)
                return batched(given)
            self._is_batched = False
        results = [run(dict(zip(given, row, strict=True))) for row in zip(*given.values(), strict=True)]
        return {name: torch.stack([result[name] for result in results]) for name in names}
