"""What a streaming student learns from: long runs on its own states, with gradients through a few steps at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from hssvd_onnx.arrays import Feed, is_float
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.data.streaming import CHAIN, concatenated, length
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.rounding import Run
from hssvd_onnx.drift.sequences import SequenceLoss
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.interpreter.network import Network
from hssvd_onnx.interpreter.unrolling import Tensors, Unrolled
from hssvd_onnx.system.threads import parallel
from hssvd_onnx.training.batches import Batch, TrainingData

_STEPS, _LANES = 64, 32
"""A gradient passes through so many steps, of at most so many sequences."""
_VALIDATION_STEPS, _LONGEST_RUN = 512, 1024
_FEW_STEPS = 200_000
"""With fewer than this, sequences are blended and scaled, so that the student can't learn them by heart."""
_BLENDED, _LOUDNESS = 0.7, 0.4


@dataclass(frozen=True)
class _Stretch(Batch):
    """Its arrays are `[steps, sequences, …]`."""

    states: Tensors
    """The student's. Running the stretch replaces them by those at its end. Without any, it starts from zeros."""


class SequenceData(TrainingData):
    """A state can carry a small error far, so losses and gradients vary much more than those of single samples.

    No sequence pulls harder than the usual one, every update has the same norm, and training is patient.
    """

    most_samples, most_norm, patience = _LANES, 1e-3, 8

    def __init__(self, original: Graph, student: Graph, evaluator: DriftEvaluator, data: Dataset) -> None:
        assert data.stream
        self._stream, self._loss, self.wanted = data.stream, SequenceLoss(evaluator), evaluator.watched(student)
        self._teacher = data.stream.recorder(original, self.wanted)
        self._fit, self._held_out = data.sequences, data.held_out
        shapes = [tuple(value.shape[1:] for value in sequence.values()) for sequence in data.sequences]
        commonest = max(set(shapes), key=shapes.count)
        self._usable = [index for index, shape in enumerate(shapes) if shape == commonest]
        lengths = [length(self._fit[index]) for index in self._usable]
        self.steps_in_sample = min(_STEPS, int(np.median(lengths)) * (CHAIN // 2 if data.stream.goes_on else 1))
        self._is_small = sum(lengths) < _FEW_STEPS
        self._constants, self._unrolled = list(data.constants), dict[Network, Unrolled]()

    def validation(self, size: int) -> list[Batch]:
        alike: dict[tuple[object, ...], list[Feed]] = {}
        for sequence in self._held_out[: 2 * _LANES]:
            cut = {name: value[:_VALIDATION_STEPS] for name, value in sequence.items()}
            alike.setdefault(tuple(value.shape for value in cut.values()), []).append(cut)
        return [_Stretch(_stacked(x), _stacked(list(map(self._teacher, x))), None, len(x), {}) for x in alike.values()]

    def steps(self, size: int, parts: int, rng: np.random.Generator) -> Iterator[list[Batch]]:
        seed = int(rng.integers(2**32))
        runs = _twice(parallel(lambda index: self._run(np.random.default_rng([seed, index])), count()), rng)
        lanes, states = [self._stretches(runs) for _ in range(size)], Tensors()
        while True:
            feeds, answers, go_on = zip(*map(next, lanes), strict=True)
            for name, value in states.items():
                states[name] = value * torch.tensor(go_on, device=value.device).reshape(-1, *[1] * (value.ndim - 1))
            yield [_Stretch(_stacked(feeds), _stacked(answers), None, size, states)]

    def _stretches(self, runs: Iterator[tuple[Feed, Feed]]) -> Iterator[tuple[Feed, Feed, bool]]:
        """One after another, each with whether it goes on from the last."""
        for feed, answers in runs:
            for start in range(0, length(feed) - self.steps_in_sample + 1, self.steps_in_sample):
                span = slice(start, start + self.steps_in_sample)
                yield {x: v[span] for x, v in feed.items()}, {x: v[span] for x, v in answers.items()}, start > 0

    def _run(self, rng: np.random.Generator) -> tuple[Feed, Feed]:
        """A few sequences in a row, with the original's outputs."""
        chain = [self._varied(rng) for _ in range(rng.integers(1, CHAIN + 1) if self._stream.goes_on else 1)]
        feed = concatenated(chain)
        start = (
            rng.integers(max(length(feed) - _LONGEST_RUN, length(feed) % self.steps_in_sample) + 1)
            if self._stream.goes_on
            else 0
        )
        feed = {name: value[start : start + _LONGEST_RUN] for name, value in feed.items()}
        return (feed, self._teacher(feed)) if length(feed) >= self.steps_in_sample else self._run(rng)

    def _varied(self, rng: np.random.Generator) -> Feed:
        sequence, other = (self._fit[index] for index in rng.choice(self._usable, 2))
        if not self._is_small or rng.random() > _BLENDED:
            return sequence
        steps = np.arange(length(sequence)) + rng.integers(length(other))
        angle, gain = rng.uniform(0, np.pi / 4), np.exp(rng.normal(0, _LOUDNESS))
        shares = gain * np.array([np.cos(angle), np.sin(angle)]) / (np.cos(angle) + np.sin(angle))
        return sequence | {
            name: (shares[0] * value + shares[1] * other[name].take(steps, 0, mode="wrap")).astype(value.dtype)
            for name, value in sequence.items()
            if is_float(value) and name not in self._constants
        }

    def forward(self, network: Network, batch: Batch) -> Tensors:
        assert isinstance(batch, _Stretch)
        if network not in self._unrolled:
            self._unrolled[network] = Unrolled(network, self._stream.states, self._constants)
        zeros = {name: network.tensor(np.stack([x] * batch.count)) for name, x in self._stream.zeros.items()}
        outputs, last = self._unrolled[network](batch.feed, batch.states or zeros, self.wanted)
        if torch.is_grad_enabled():
            batch.states.update(
                {name: value.detach().nan_to_num(0, 0, 0).to(zeros[name]) for name, value in last.items()}
            )
        return outputs

    def runner(self, graph: Graph) -> Run:
        record = self._stream.recorder(graph, self.wanted)
        return lambda feed: _stacked([record({x: v[:, n] for x, v in feed.items()}) for n in range(_lanes(feed))])

    def loss(self, batch: Batch, outputs: Feed) -> float:
        return self._loss.loss(_flat(batch.answers), _flat(outputs))

    def gradients(self, batch: Batch, outputs: Feed) -> Feed:
        gradients = self._loss.gradients(_flat(batch.answers), _flat(outputs))
        by_lane = {name: value.reshape(len(outputs[name]), batch.count, -1) for name, value in gradients.items()}
        norms = np.sqrt(sum(np.einsum("tlv,tlv->l", x, x, dtype=np.float32) for x in by_lane.values())) + 1e-30
        shares = np.minimum(np.median(norms) / norms, 1)[:, None]
        return {name: (value * shares).reshape(outputs[name].shape) for name, value in by_lane.items()}


def _twice(runs: Iterator[tuple[Feed, Feed]], rng: np.random.Generator) -> Iterator[tuple[Feed, Feed]]:
    """Each comes again a little later, since running the original costs about as much as learning from it."""
    waiting: list[tuple[Feed, Feed]] = []
    for run in runs:
        yield run
        waiting.append(run)
        if len(waiting) > _LANES:
            yield waiting.pop(rng.integers(len(waiting)))


def _stacked(sequences: Sequence[Feed]) -> Feed:
    return {name: np.stack([sequence[name] for sequence in sequences], 1) for name in sequences[0]}


def _lanes(feed: Feed) -> int:
    return int(next(iter(feed.values())).shape[1])


def _flat(feed: Feed) -> Feed:
    return {name: value.reshape(-1, *value.shape[2:]) for name, value in feed.items()}
