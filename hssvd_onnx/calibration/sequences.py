"""The sequences that a streaming model is fitted on, and its activations as it runs them on its own states."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from hssvd_onnx.analysis.discontinuities import choosing_rows
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Feed
from hssvd_onnx.data.streaming import CHAIN, Stream, chained, concatenated, length
from hssvd_onnx.data.views import FOLDS
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.sequences import joined
from hssvd_onnx.system.logs import Tolerating
from hssvd_onnx.system.threads import parallel

_log = logging.getLogger(__name__)

_STEPS, _LEAST = (512, 16384), 2 * FOLDS
"""The steps of all sequences together, and the number of sequences."""
_MACS, _NODES, _VALUES = 4e11, 2e7, 1e8
"""A refit runs the model once for each layer. It may take so many MACs and nodes, and hold so many values."""


def choose_sequences(model: ModelAnalysis, evaluator: DriftEvaluator) -> list[Feed]:
    """There are none for a model that doesn't stream, or whose steps can't be taken as one batch."""
    data, sites, ops = evaluator.data, [*model.layers, *model.others], model.ops.values()
    if not (data.stream and sites) or any(site.transposed for site in sites):
        return []
    if choosing_rows(model.graph, model.trace, [site.nodes[0] for site in sites]):
        return []
    tensors = [*evaluator.watched(model.graph), *(name for site in sites for name in (site.input, site.output))]
    values = sum(math.prod(model.trace.shapes.get(name, ())) for name in tensors)
    runs = min(_MACS / max(sum(op.macs for op in ops), 1), _NODES / len(ops))
    steps = int(np.clip(min(runs / len(sites), _VALUES / values), *_STEPS))
    chosen: list[Feed] = []
    longest = steps // _LEAST
    count = (
        min(CHAIN, len(data.sequences) // _LEAST, longest // length(data.sequences[0])) if data.stream.goes_on else 1
    )
    for chain in chained(data.sequences, max(count, 1)):
        chosen.append({name: value[:longest] for name, value in concatenated(chain).items()})
        if sum(map(length, chosen)) >= steps:
            break
    return chosen if is_recordable(model, evaluator, tensors) else []


def is_recordable(model: ModelAnalysis, evaluator: DriftEvaluator, tensors: Sequence[str] = ()) -> bool:
    """Whether the model streams, and its judged tensors and these keep their shapes from step to step."""
    if stream := evaluator.data.stream:
        with Tolerating(_log, "the model is fitted on single steps, since a sequence can't be run whole", ModelError):
            stream.recorder(model.graph, [*evaluator.watched(model.graph), *tensors])(evaluator.data.sequences[0])
            return True
    return False


class RolledActivations:
    """Like an `ActivationCache`, with a sequence for a sample, whose steps come back as one batch."""

    def __init__(self, graph: Graph, stream: Stream, sequences: Sequence[Feed], is_edited: bool) -> None:
        """If the graph `is_edited`, every change alters all later states, so nothing can be kept."""
        self._graph, self._stream, self._sequences, self._is_edited = graph, stream, sequences, is_edited
        self.states: list[Feed] = []

    def advance(self, wanted: Sequence[str], count: int) -> None:
        """Put `wanted` in the states of the first `count` sequences."""
        if self._is_edited or not self.states:
            self.states = [{} for _ in self._sequences[: count if self._is_edited else None]]
        if missing := [name for name in wanted if name not in self.states[0]]:
            results = parallel(self._stream.recorder(self._graph, missing), self._sequences[: len(self.states)])
            for state, values in zip(self.states, results, strict=True):
                state.update({name: joined(value) for name, value in values.items()})
