"""The gradient of the drift at inner tensors, for one sample or one sequence at a time."""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hssvd_onnx.arrays import Feed, is_float
from hssvd_onnx.calibration.engines import Engine, differentiate
from hssvd_onnx.data.streaming import length
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.sequences import SequenceLoss
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.branches import along, conditionals
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.sequences import joined
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

_MOST_PATHS, _EXAMPLES = 4, 64

_Path = tuple[bool, ...]
"""The condition of each `If`."""


class Observation(NamedTuple):
    values: Feed
    gradients: Feed
    emphasis: float
    idle: frozenset[str]
    """The tensors in branches that the sample doesn't take."""

    def weight(self, name: str) -> float:
        """Of this sample, in the statistics of a tensor."""
        return 0 if name in self.idle else self.emphasis


class Backward:
    """Runs a sample forwards, and then backwards from a random vector whose covariance is the drift's Hessian."""

    def __init__(
        self,
        graph: Graph,
        tensors: Sequence[str],
        others: Sequence[str],
        samples: Sequence[Feed],
        evaluator: DriftEvaluator,
        provider: str,
        steered: bool = True,
    ) -> None:
        """`tensors` get values and gradients, and `others` only values. Unless `steered`, there are no gradients."""
        self._evaluator, self._judged, self._steered = evaluator, evaluator.watched(graph), steered
        self._conditions = [node.inputs[0] for node in conditionals(graph)]
        self._forward = Session(graph, [*self._judged, *others, *tensors, *self._conditions], provider=provider)
        self._engines: dict[_Path, Engine] = {}
        self._idle: dict[_Path, frozenset[str]] = {}
        self.failure = ""
        """Why the graph could not be differentiated."""
        for path, some in self._by_path(graph, samples) if steered else ():
            taken = along(graph, dict(zip(self._conditions, path, strict=True)))
            self._idle[path] = idle = frozenset(x for x in tensors if x in graph.producers and x not in taken.producers)
            wanted = [name for name in tensors if name not in idle]
            judged = [name for name in self._judged if name in taken.producers or name in taken.outputs]
            try:
                self._engines[path] = differentiate(taken, wanted, judged, some, self._forward, provider)
            except ModelError as error:
                self.failure = str(error)
                _log.info("going on without gradients: %s", self.failure)

    def __call__(self, feed: Feed, rng: np.random.Generator) -> Observation:
        values, gradients = feed | self._forward(feed), Feed()
        outputs, path = {name: values[name] for name in self._judged}, self._path(values)
        if path in self._engines:
            gradients = self._reverse(values, self._evaluator.cotangents(feed, outputs, rng))
        emphasis = self._evaluator.emphasis(feed, outputs) if self._steered else 1
        return Observation(values, gradients, emphasis, self._idle.get(path, frozenset()))

    def _reverse(self, values: Feed, cotangents: Feed) -> Feed:
        # An inner size that the examples all shared may differ in this sample.
        with Tolerating(_log, "a sample gets no gradients", ModelError):
            engine = self._engines.get(self._path(values))
            return engine(values, cotangents) if engine else {}
        return {}

    def _path(self, values: Feed) -> _Path:
        return tuple(bool(values[name].item()) for name in self._conditions)

    def _by_path(self, graph: Graph, samples: Sequence[Feed]) -> Sequence[tuple[_Path, Sequence[Feed]]]:
        """The commonest paths through the graph's branches, each with some of its samples."""
        if not self._conditions:
            return [((), samples)]
        session, paths = Session(graph, self._conditions), dict[_Path, list[Feed]]()
        for feed in samples:
            if len(some := paths.setdefault(self._path(session(feed)), [])) < _EXAMPLES:
                some.append(feed)
        return sorted(paths.items(), key=lambda item: -len(item[1]))[:_MOST_PATHS]


class BackwardThroughTime(Backward):
    """For sequences. Each step's gradient goes on into its states, and so to the step before."""

    def __init__(
        self,
        graph: Graph,
        tensors: Sequence[str],
        others: Sequence[str],
        evaluator: DriftEvaluator,
        provider: str,
        steered: bool = True,
    ) -> None:
        stream, steps = evaluator.data.stream, evaluator.data.fit
        assert stream
        self._states = {output: name for output, name in stream.states.items() if is_float(stream.zeros[name])}
        self._tensors, self._loss = tensors, SequenceLoss(evaluator)
        super().__init__(graph, [*tensors, *self._states.values()], others, steps, evaluator, provider, steered)
        self._record = stream.recorder(graph, [*self._forward.wanted, *stream.zeros])

    def __call__(self, feed: Feed, rng: np.random.Generator) -> Observation:
        """The steps come back as one batch."""
        values = feed | self._record(feed)
        cotangents = self._loss.cotangents({name: values[name] for name in self._judged}, rng)
        gradients, later, idle = Feed(), Feed(), frozenset(self._tensors)
        for time in reversed(range(length(feed))):
            step = {name: value[time, ...] for name, value in values.items()}
            seeds = {x: np.asarray(vector[time] + later.get(x, 0), vector.dtype) for x, vector in cotangents.items()}
            found = self._reverse(step, seeds)
            later = {output: found[name] for output, name in self._states.items() if name in found}
            for name in found.keys() & self._tensors:
                if name not in gradients:
                    gradients[name] = np.zeros_like(values[name])
                gradients[name][time] = found[name]
            idle &= self._idle.get(self._path(step), frozenset())
        values, gradients = ({name: joined(x) for name, x in part.items()} for part in (values, gradients))
        return Observation(values, gradients, 1, idle)


def backward_over(
    graph: Graph,
    tensors: Sequence[str],
    others: Sequence[str],
    samples: Sequence[Feed],
    evaluator: DriftEvaluator,
    provider: str = "cpu",
    steered: bool = True,
) -> Backward:
    """The one that takes these samples, which may be single steps or whole sequences."""
    if (stream := evaluator.data.stream) and stream.zeros.keys().isdisjoint(samples[0]):
        return BackwardThroughTime(graph, tensors, others, evaluator, provider, steered)
    return Backward(graph, tensors, others, samples, evaluator, provider, steered)
