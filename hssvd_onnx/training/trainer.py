"""Distillation against the clock, keeping the weights that do best on held-out samples."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.system.progress import Progress
from hssvd_onnx.training.batches import Course, Lesson
from hssvd_onnx.training.checkpoints import Standing
from hssvd_onnx.training.interpreter import Network, array
from hssvd_onnx.training.soap import Soap

_STEP_MACS, _BATCH = 1e10, (8, 128)
_RATE, _MOST_RATE = 5e-3, 0.04
"""A step as a share of a tensor's RMS, for a full batch and a loss at the drift limit. It grows as the loss's root."""
_WARM_UP, _EXAMS, _PATIENCE, _SETBACKS = 20, 16, 3, 3


class Trainer:
    def __init__(self, network: Network, course: Course, macs: float) -> None:
        self._network, self._course, self._macs = network, course, macs
        self._weights = list(network.weights.values())
        self._size = int(np.clip(_STEP_MACS / max(macs, 1), *_BATCH))
        self.exam = course.exam(self._size)
        self._brief = False
        """Whether products are computed in bfloat16."""

    def train(self, deadline: float, seed: int, checkpoint: Path | None, progress: Progress) -> Standing:
        """`deadline` is on the monotonic clock. The time that a checkpoint has used counts against it."""
        began = time.monotonic()
        loss = self._loss(self.exam)
        sitting = time.monotonic() - began
        standing = Standing(self._arrays(), self._arrays(), loss, loss)
        if checkpoint and checkpoint.exists():
            standing = Standing.load(checkpoint)
            self._set(standing.weights)
        batches = self._course.batches(self._size, np.random.default_rng([seed, int(standing.steps)]))
        self._choose_precision(next(batches))
        start = time.monotonic() - standing.seconds
        # The last exam, and the caller's own on onnxruntime, are part of the time.
        total = deadline - time.monotonic() - 4 * sitting
        peak = min(_RATE * math.sqrt(standing.first_loss) * self._size / _BATCH[1], _MOST_RATE)
        optimizer = Soap(self._weights, 1.5 * self._macs * self._size)
        average, stalled = [weight.detach().clone() for weight in self._weights], 0
        while standing.seconds < total and standing.setbacks < _SETBACKS:
            stop = min(standing.seconds + max(total / _EXAMS, 10 * sitting), total)
            while (now := time.monotonic() - start) < stop:
                progress("training", int(now), int(total))
                self._backward(next(batches))
                if torch.nn.utils.clip_grad_norm_(self._weights, math.inf).isfinite():
                    rate = peak * min(optimizer.steps / _WARM_UP, 1) * (1 - now / total) / 3**standing.setbacks
                    with self._precision():
                        optimizer.step(rate)
                for mean, weight in zip(average, self._weights, strict=True):
                    weight.grad = None
                    mean.lerp_(weight.detach(), max(10 / (optimizer.steps + 10), 0.005))
                standing.steps += 1
            standing.weights = self._arrays()
            self._set(list(map(array, average)))
            loss, stalled = self._loss(self.exam), stalled + 1
            if loss < standing.best_loss:
                standing, stalled = replace(standing, best=self._arrays(), best_loss=loss), 0
            elif stalled == _PATIENCE or not loss < 1.5 * standing.best_loss:
                standing, stalled = replace(standing, weights=standing.best, setbacks=standing.setbacks + 1), 0
                average = [self._network.tensor(value) for value in standing.best]
            self._set(standing.weights)
            standing.seconds = time.monotonic() - start
            if checkpoint:
                standing.save(checkpoint)
        return standing

    def outputs(self, lesson: Lesson) -> Feed:
        with torch.no_grad():
            return _arrays(self._forward(lesson))

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._network.device.type, torch.bfloat16, self._brief)

    def _forward(self, lesson: Lesson) -> dict[str, torch.Tensor]:
        with self._precision():
            return self._network(lesson.feed, self._course.wanted)

    def _backward(self, lessons: Sequence[Lesson]) -> None:
        for lesson in lessons:
            outputs = self._forward(lesson)
            gradients = self._course.gradients(lesson, _arrays(outputs))
            reached = [name for name in gradients if outputs[name].requires_grad]
            seeds = [self._network.tensor(gradients[name] * (lesson.count / self._size)) for name in reached]
            torch.autograd.backward([outputs[name].float() for name in reached], seeds)

    def _loss(self, lessons: Sequence[Lesson]) -> float:
        losses = [self._course.loss(lesson, self.outputs(lesson)) for lesson in lessons]
        return float(np.average(losses, weights=[lesson.count for lesson in lessons]))

    def _choose_precision(self, lessons: Sequence[Lesson]) -> None:
        """bfloat16, where this machine is faster in it and its rounding is small beside the error to be removed."""
        trials = []
        for self._brief in (False, True):
            self._backward(lessons[:1])
            start = time.monotonic()
            self._backward(lessons[:1])
            trials.append((time.monotonic() - start, self._loss(lessons)))
        self._brief = trials[1][0] < 0.9 * trials[0][0] and abs(trials[1][1] - trials[0][1]) < 0.05 * trials[0][1]
        for weight in self._weights:
            weight.grad = None

    def _arrays(self) -> list[Array]:
        return [array(weight).copy() for weight in self._weights]

    def _set(self, values: Sequence[Array]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.detach().copy_(torch.from_numpy(value))


def _arrays(outputs: dict[str, torch.Tensor]) -> Feed:
    return {name: array(value) if isinstance(value, torch.Tensor) else value for name, value in outputs.items()}
