"""The steering loss of a streaming model, as its mean over many steps. Tensors have a first axis of steps here."""

from collections.abc import Callable, Iterator

import numpy as np

from hssvd_onnx.arrays import Feed
from hssvd_onnx.data.streaming import length
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.graph.sequences import joined


class SequenceLoss:
    def __init__(self, evaluator: DriftEvaluator) -> None:
        self._evaluator = evaluator
        outputs = evaluator.session(evaluator.data.first)
        # Steps are judged all at once, as a batch, unless the first axis of a tensor holds its channels.
        self._joins = all(np.ndim(outputs[x.name]) > 1 and len(outputs[x.name]) == 1 for x in evaluator.metrics)
        self._joins &= all(x.traits.axis != 0 for x in evaluator.readings)

    def loss(self, original: Feed, new: Feed) -> float:
        parts = zip(self._parts(original), self._parts(new), strict=True)
        return float(np.mean([self._evaluator.loss({}, *pair, self._count(new)) for pair in parts]))

    def gradients(self, original: Feed, new: Feed) -> Feed:
        """Of `loss`, at each of the new outputs."""
        originals, count = self._parts(original), self._count(new)
        return self._vectors(new, lambda part: self._evaluator.gradients({}, next(originals), part, count), 1)

    def cotangents(self, outputs: Feed, rng: np.random.Generator) -> Feed:
        """A random vector for each output, whose covariance is the Hessian of `loss`."""
        return self._vectors(outputs, lambda part: self._evaluator.cotangents({}, part, rng, self._count(outputs)), 0.5)

    def _count(self, outputs: Feed) -> int:
        return length(outputs) if self._joins else 1

    def _parts(self, outputs: Feed) -> Iterator[Feed]:
        if self._joins:
            yield {name: joined(x) for name, x in outputs.items()}
        else:
            yield from ({name: x[time, ...] for name, x in outputs.items()} for time in range(length(outputs)))

    def _vectors(self, outputs: Feed, make: Callable[[Feed], Feed], power: float) -> Feed:
        parts = list(map(make, self._parts(outputs)))
        return {x: np.stack([p[x] for p in parts]).reshape(outputs[x].shape) / len(parts) ** power for x in parts[0]}
