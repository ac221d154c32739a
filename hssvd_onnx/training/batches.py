"""What a student learns from: batches of inputs with the original's answers, and the loss on them."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hssvd_onnx.arrays import Array, Feed, is_float
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.metrics import Features
from hssvd_onnx.drift.rounding import Run, relative_change
from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import Trace, trace
from hssvd_onnx.interpreter.network import Network
from hssvd_onnx.system.threads import parallel
from hssvd_onnx.training.augment import views
from hssvd_onnx.training.labels import Supervision

_log = logging.getLogger(__name__)

FEW = 4096
"""With fewer samples than this, images are varied and an inner tensor is matched too."""
_HINT = 20
"""The weight of the inner tensor. Its gradient is far less noisy than that of the outputs."""
_CACHE_BYTES = 2**28


@dataclass(frozen=True)
class Batch:
    feed: Feed
    answers: Feed
    labels: Array | None
    count: int


class TrainingData(ABC):
    wanted: list[str]
    """The student's tensors that the loss reads."""
    most_samples = 128
    """In one step of training."""
    steps_in_sample = 1
    """How often the model runs for one sample."""
    patience = 3
    """After this many validations with no gain, training goes back to its best weights and takes smaller steps."""
    most_norm = math.inf
    """Of the gradient in one step."""

    @abstractmethod
    def validation(self, size: int) -> list[Batch]:
        """The held-out samples, as they were given."""

    @abstractmethod
    def steps(self, size: int, parts: int, rng: np.random.Generator) -> Iterator[list[Batch]]:
        """The samples of each step, in about `parts` batches, for as long as they are asked for."""

    @abstractmethod
    def forward(self, network: Network, batch: Batch) -> dict[str, Tensor]:
        """The student's outputs in PyTorch."""

    @abstractmethod
    def runner(self, graph: Graph) -> Run:
        """The same for a batch's feed, on onnxruntime."""

    @abstractmethod
    def loss(self, batch: Batch, outputs: Feed) -> float:
        """Of one sample on average, in units of the default drift limits."""

    @abstractmethod
    def gradients(self, batch: Batch, outputs: Feed) -> Feed:
        """Of `loss`, at each output."""


class DistillationData(TrainingData):
    def __init__(
        self,
        original: Graph,
        student: Graph,
        seen: Trace,
        evaluator: DriftEvaluator,
        data: Dataset,
        labels: Supervision | None,
    ) -> None:
        self._evaluator, self._labels, self._fit = evaluator, labels, data.fit
        self.is_small = len(data.fit) < FEW
        self._views = data.views if self.is_small else None
        self._hint = _hint(original, student, seen, data.fit[:8]) if self.is_small else None
        self.wanted = [*evaluator.watched(student), *([self._hint.name] if self._hint else [])]
        self._teacher = Session(original, self.wanted)
        self._answers: dict[int, Feed] = {}
        self._buckets = _by_shape(data.fit)
        pair = [data.fit[int(index)] for index in max(self._buckets, key=len)[:2]]
        self.joins = _joins(self._teacher, pair) and _joins(Session(student, self.wanted), pair)
        """Whether samples can be joined along the first axis."""
        self._held_out = data.held_out
        if data.stream:
            self._held_out = [feed for x in data.held_out[:8] for feed, _ in data.stream.roll(evaluator.session, x)][
                :512
            ]

    def validation(self, size: int) -> list[Batch]:
        batches = []
        for indices in _chunks(_by_shape(self._held_out), size):
            feeds = [self._held_out[index] for index in indices]
            labels = [self._labels.held_out[index] for index in indices] if self._labels else None
            batches += self._batches(feeds, list(parallel(self._evaluator.session, feeds)), labels, 1)
        return batches

    def steps(self, size: int, parts: int, rng: np.random.Generator) -> Iterator[list[Batch]]:
        """Labels don't hold for varied images, so with labels only half of the steps are varied."""
        while True:
            chunks = _chunks([rng.permutation(bucket) for bucket in self._buckets], size)
            for indices in (chunks[place] for place in rng.permutation(len(chunks))):
                feeds = [self._fit[index] for index in indices]
                if self._views and (not self._labels or rng.random() < 0.5):
                    feeds = views(feeds, self._views, rng)
                    yield self._batches(feeds, list(parallel(self._teacher, feeds)), None, parts)
                else:
                    labels = [self._labels.fit[index] for index in indices] if self._labels else None
                    yield self._batches(feeds, self._remembered(indices, feeds), labels, parts)

    def forward(self, network: Network, batch: Batch) -> dict[str, Tensor]:
        return network(batch.feed, self.wanted)

    def runner(self, graph: Graph) -> Run:
        return self._evaluator.open(graph)

    def loss(self, batch: Batch, outputs: Feed) -> float:
        loss = self._evaluator.loss(batch.feed, batch.answers, outputs, batch.count)
        return loss + (self._labels.loss(batch.labels, outputs) if self._labels and batch.labels is not None else 0)

    def gradients(self, batch: Batch, outputs: Feed) -> Feed:
        gradients = self._evaluator.gradients(batch.feed, batch.answers, outputs, batch.count)
        if self._labels and batch.labels is not None:
            gradients[self._labels.name] += self._labels.gradient(batch.labels, outputs)
        if hint := self._hint:
            gradients[hint.name] = gradients.get(hint.name, 0) + hint.gradient(batch.answers, outputs[hint.name]) * (
                _HINT / hint.limit
            )
        return gradients

    def _remembered(self, indices: Sequence[int], feeds: Sequence[Feed]) -> list[Feed]:
        new = {index: feed for index, feed in zip(indices, feeds, strict=True) if index not in self._answers}
        answers = dict(zip(new, parallel(self._teacher, new.values()), strict=True)) if new else {}
        if new and sum(map(np.size, answers[next(iter(new))].values())) * 4 * len(self._answers) < _CACHE_BYTES:
            self._answers |= answers
        return [answers.get(index) or self._answers[index] for index in indices]

    def _batches(self, feeds: list[Feed], answers: list[Feed], labels: list[Array] | None, parts: int) -> list[Batch]:
        if not self.joins:
            return [Batch(feed, answers[n], labels[n] if labels else None, 1) for n, feed in enumerate(feeds)]
        spans = (slice(start, None, parts) for start in range(min(parts, len(feeds))))
        return [
            Batch(_joined(feeds[x]), _joined(answers[x]), np.concatenate(labels[x]) if labels else None, len(feeds[x]))
            for x in spans
        ]


def _by_shape(samples: Sequence[Feed]) -> list[Array]:
    buckets: dict[tuple[object, ...], list[int]] = {}
    for index, feed in enumerate(samples):
        buckets.setdefault(tuple(value.shape for value in feed.values()), []).append(index)
    return list(map(np.array, buckets.values()))


def _chunks(buckets: Sequence[Array], size: int) -> list[list[int]]:
    return [part.tolist() for bucket in buckets for part in np.array_split(bucket, -(-len(bucket) // size))]


def _joined(feeds: Sequence[Feed]) -> Feed:
    return {name: np.concatenate([feed[name] for feed in feeds]) for name in feeds[0]}


def _joins(session: Session, pair: list[Feed]) -> bool:
    try:
        apart = _joined(list(map(session, pair)))
        return len(pair) == 2 and relative_change(lambda _: apart, session, [_joined(pair)]) < 1e-3
    except (ModelError, ValueError) as error:
        _log.info("samples can't be joined into batches: %s", one_line(error))
        return False


def _hint(original: Graph, student: Graph, seen: Trace, samples: Sequence[Feed]) -> Features | None:
    """The last tensor of both models that is many times their outputs' size, such as the one that is pooled.

    It tells the student far more about each sample than a few class scores do.
    """
    shapes = trace(original, seen.feed).shapes
    least = 8 * sum(np.prod(seen.shapes.get(name, ())) for name in student.outputs)
    for name in (node.output for node in reversed(student.nodes)):
        shape = seen.shapes.get(name, ())
        if name in seen.live and shapes.get(name) == shape and np.prod(shape) >= least:
            teacher = Session(original, [name])
            examples = [teacher(feed)[name] for feed in samples]
            alike = is_float(examples[0]) and relative_change(teacher, Session(student, [name]), samples) < 1
            return Features(name, examples, 1 if len(shape) > 3 else -1) if alike else None
    return None
