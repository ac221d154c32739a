"""Distillation against the clock, keeping the weights that do best on held-out samples."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.interpreter.network import Network, array
from hssvd_onnx.system.progress import Progress
from hssvd_onnx.system.threads import Mapper, T, U, parallel, thread_count
from hssvd_onnx.training.batches import Batch, TrainingData
from hssvd_onnx.training.checkpoints import Checkpoint
from hssvd_onnx.training.soap import Soap

_log = logging.getLogger(__name__)
_STEP_MACS, _BATCH = 1e10, (8, 128)
_LEAST_SHARED_MACS = 1e8
_RATE, _MOST_RATE = 5e-3, 0.04
"""A step as a share of a tensor's RMS, for a full batch and a loss at the drift limit. It grows as the loss's root."""
_WARM_UP, _VALIDATIONS, _SETBACKS = 20, 16, 3


class Trainer:
    def __init__(self, network: Network, data: TrainingData, macs: float) -> None:
        self._network, self._data, self._macs = network, data, macs * data.steps_in_sample
        self._weights = list(network.weights.values())
        self._size = min(int(np.clip(_STEP_MACS / max(self._macs, 1), *_BATCH)), data.most_samples)
        # Threads that share one small tensor mostly wait for each other, so each takes samples of its own.
        is_shared = network.device.type == "cpu" and macs * self._size >= _LEAST_SHARED_MACS
        self._map: Mapper = parallel if is_shared else map
        self._parts = thread_count() if is_shared else 1
        self.validation = data.validation(-(-self._size // self._parts))
        self._use_bfloat16 = False
        """Whether products are computed in bfloat16."""

    def train(self, deadline: float, seed: int, path: Path | None, progress: Progress) -> Checkpoint:
        """`deadline` is on the monotonic clock. The time that a checkpoint has used counts against it."""
        began = time.monotonic()
        loss = self._loss(self.validation)
        validation_seconds = time.monotonic() - began
        checkpoint = Checkpoint(self._arrays(), self._arrays(), loss, loss)
        if path and path.exists():
            checkpoint = Checkpoint.load(path)
            missing = self._arrays()[len(checkpoint.weights) :]  # a checkpoint may lack the quantized layers
            checkpoint = replace(checkpoint, weights=[*checkpoint.weights, *missing], best=[*checkpoint.best, *missing])
            self._set(checkpoint.weights)
        steps = self._data.steps(self._size, self._parts, np.random.default_rng([seed, int(checkpoint.steps)]))
        self._choose_precision(next(steps))
        start = time.monotonic() - checkpoint.seconds
        # The last validation, and the caller's own on onnxruntime, are part of the time.
        total = deadline - time.monotonic() - 4 * validation_seconds
        peak = min(_RATE * math.sqrt(checkpoint.first_loss) * self._size / _BATCH[1], _MOST_RATE)
        optimizer = Soap(self._weights, 1.5 * self._macs * self._size)
        average, stalled = [weight.detach().clone() for weight in self._weights], 0
        while checkpoint.seconds < total and checkpoint.setbacks < _SETBACKS:
            stop = min(checkpoint.seconds + max(total / _VALIDATIONS, 10 * validation_seconds), total)
            while (now := time.monotonic() - start) < stop:
                progress("training", int(now), int(total))
                self._backward(next(steps))
                if torch.nn.utils.clip_grad_norm_(self._weights, self._data.most_norm).isfinite():
                    rate = peak * min(optimizer.steps / _WARM_UP, 1) * (1 - now / total) / 3**checkpoint.setbacks
                    optimizer.step(rate, self._map_in_precision)
                for mean, weight in zip(average, self._weights, strict=True):
                    weight.grad = None
                    mean.lerp_(weight.detach(), max(10 / (optimizer.steps + 10), 0.005))
                checkpoint.steps += 1
            checkpoint.weights = self._arrays()
            self._set(list(map(array, average)))
            loss, stalled = self._loss(self.validation), stalled + 1
            _log.info("%d steps took the loss from %.3g to %.3g", checkpoint.steps, checkpoint.first_loss, loss)
            if loss < checkpoint.best_loss:
                checkpoint, stalled = replace(checkpoint, best=self._arrays(), best_loss=loss), 0
            elif stalled == self._data.patience or not loss < 1.5 * checkpoint.best_loss:
                checkpoint, stalled = replace(checkpoint, weights=checkpoint.best, setbacks=checkpoint.setbacks + 1), 0
                average = [self._network.tensor(value) for value in checkpoint.best]
            self._set(checkpoint.weights)
            checkpoint.seconds = time.monotonic() - start
            if path:
                checkpoint.save(path)
        if path:  # a run that takes this one up has nothing left to do
            replace(checkpoint, setbacks=_SETBACKS).save(path)
        return checkpoint

    def outputs(self, batch: Batch) -> Feed:
        with torch.no_grad():
            return _arrays(self._forward(batch))

    def _precision(self) -> torch.autocast:
        return torch.autocast(self._network.device.type, torch.bfloat16, self._use_bfloat16)

    def _forward(self, batch: Batch) -> dict[str, torch.Tensor]:
        with self._precision():
            return self._data.forward(self._network, batch)

    def _map_in_precision(self, work: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
        """PyTorch keeps the precision for each thread."""
        return self._map(lambda item: self._precision()(work)(item), items)

    def _backward(self, batches: Sequence[Batch]) -> None:
        for gradients in self._map(self._gradients, batches):
            for weight, gradient in zip(self._weights, gradients, strict=False):
                if gradient is not None:
                    weight.grad = gradient if weight.grad is None else weight.grad + gradient

    def _gradients(self, batch: Batch) -> Sequence[torch.Tensor | None]:
        outputs = self._forward(batch)
        gradients = self._data.gradients(batch, _arrays(outputs))
        reached = [name for name in gradients if outputs[name].requires_grad]
        seeds = [self._network.tensor(gradients[name] * (batch.count / self._size)) for name in reached]
        ends = [outputs[name].float() for name in reached]
        return torch.autograd.grad(ends, self._weights, seeds, allow_unused=True) if ends else ()

    def _loss(self, batches: Sequence[Batch]) -> float:
        losses = list(self._map(lambda batch: self._data.loss(batch, self.outputs(batch)), batches))
        return float(np.average(losses, weights=[batch.count for batch in batches]))

    def _choose_precision(self, batches: Sequence[Batch]) -> None:
        """bfloat16, where this machine is faster in it and its rounding is small beside the error to be removed."""
        if self._network.device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX2":
            return  # it is emulated there, so slowly that the trial would take most of a minute
        trials = []
        for self._use_bfloat16 in (False, True):
            self._backward(batches[:1])
            start = time.monotonic()
            self._backward(batches[:1])
            trials.append((time.monotonic() - start, self._loss(batches)))
        self._use_bfloat16 = (
            trials[1][0] < 0.9 * trials[0][0] and abs(trials[1][1] - trials[0][1]) < 0.05 * trials[0][1]
        )
        for weight in self._weights:
            weight.grad = None

    def _arrays(self) -> list[Array]:
        return [array(weight).copy() for weight in self._weights]

    def _set(self, values: Sequence[Array]) -> None:
        for weight, value in zip(self._weights, values, strict=True):
            weight.detach().copy_(torch.from_numpy(value))


def _arrays(outputs: dict[str, torch.Tensor]) -> Feed:
    return {name: array(value) if isinstance(value, torch.Tensor) else value for name, value in outputs.items()}
