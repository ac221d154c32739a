"""Running changed copies of a model on a few samples, from where each first differs."""

import numpy as np

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.calibration.activations import ActivationCache
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.sequences import SequenceLoss
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.system.threads import parallel

_MACS, _NODES = 3e10, 1e5
"""A trial runs on as many samples as both of these buy, within the bounds below."""
_SAMPLES, _MOST_SAMPLES = (16, 96), 128
_SEQUENCES = 12
_SHIFTS = 1, 3
"""Two views that aren't mirrored."""
_LEAST_HARM = 0.3
"""However well a model agrees with shifted views, at least this share of its loss counts."""


class Trials:
    """A trial measures what one change adds, so it leaves out whatever an earlier stage has lost."""

    def __init__(self, model: CalibratedModel, evaluator: DriftEvaluator) -> None:
        self._model, self._evaluator = model, evaluator
        remaining = np.cumsum([op.macs for op in model.ops.values()][::-1])[::-1] + 1
        self._remaining = dict(zip(model.ops, remaining.tolist(), strict=True))
        """The MACs from each node to the end."""
        self.usual = int(np.clip(self.affordable(next(iter(model.ops))), *_SAMPLES))
        self._last = slice(None, -_MOST_SAMPLES - 1, -1)  # the statistics came from the first samples
        self._samples = model.samples[self._last]
        self._originals: dict[int | None, list[Feed]] = {}
        self._cache: ActivationCache | None = None
        self._passed: set[Node] = set()

    def affordable(self, node: Node) -> float:
        """The number of samples that can be run from this node on, at the usual cost."""
        return min(_MACS / self._remaining[node], _NODES / len(self._remaining))

    def losses(self, graph: Graph, start: str, count: int) -> Array:
        """For each sample. `graph` must agree with the model on all that leads to the tensor `start`."""
        return self._losses(self._run(graph, start, count), None)

    def harm(self, graph: Graph, start: str, count: int) -> float:
        """The mean loss of a model that samples the picture anew, less what any new sampling would cause.

        A picture that is moved by a few pixels changes a classifier's answers too, and makes them no worse. So both
        models are held against the answers to such views, and only the new model's excess counts.
        """
        outputs = self._run(graph, start, count)
        loss, originals = float(self._losses(outputs, None).mean()), self._answers(len(outputs), None)
        if not self._evaluator.data.views:
            return loss
        excess = np.mean([self._losses(outputs, view) - self._losses(originals, view) for view in _SHIFTS])
        return float(np.clip(excess, _LEAST_HARM * loss, loss))

    def rest(self) -> None:
        """Free the activations."""
        self._cache, self._passed = None, set()

    def _run(self, graph: Graph, start: str, count: int) -> list[Feed]:
        """Trials share their activations, until one changes a node that has run."""
        model, count = self._model, min(count, len(self._samples))
        if not self._cache or any(graph.producers.get(node.output) is not node for node in self._passed):
            self._cache, self._passed = ActivationCache(model.graph, self._samples, model.choices[self._last]), set()
        self._cache.advance([start], max(count, len(self._cache.states)))
        self._passed.update(model.graph.upstream([start]))
        return list(self._cache.run(graph, self._evaluator.watched(graph), count))

    def _losses(self, outputs: list[Feed], view: int | None) -> Array:
        return np.array(list(map(self._evaluator.loss, self._samples, self._answers(len(outputs), view), outputs)))

    def _answers(self, count: int, view: int | None) -> list[Feed]:
        """The model's own outputs."""
        known, evaluator = self._originals.setdefault(view, []), self._evaluator
        if count > len(known):
            session = evaluator.open(self._model.graph) if self._model.teacher else evaluator.session
            known += parallel(lambda feed: session(evaluator.viewed(feed, view)), self._samples[len(known) : count])
        return known[:count]


class SequenceTrials(Trials):
    """For a streaming model, which runs each sequence from its start, on its own states."""

    def __init__(self, model: CalibratedModel, evaluator: DriftEvaluator) -> None:
        super().__init__(model, evaluator)
        self._samples, self._loss = model.sequences[-_SEQUENCES:], SequenceLoss(evaluator)
        self._own = self._run(model.graph, "", 0)

    def _run(self, graph: Graph, start: str, count: int) -> list[Feed]:
        assert self._model.stream
        return list(parallel(self._model.stream.recorder(graph, self._evaluator.watched(graph)), self._samples))

    def _losses(self, outputs: list[Feed], view: int | None) -> Array:
        return np.array(list(map(self._loss.loss, self._own, outputs)))

    def _answers(self, count: int, view: int | None) -> list[Feed]:
        return self._own
