"""The gradient of the drift at inner tensors, for one sample at a time."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from hssvd_onnx.arrays import Feed, Shape, is_float
from hssvd_onnx.calibration.gradients import Gradients
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)


_LEAST_GRADIENTS = 16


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
        self._forward = Session(graph, [*self._judged, *others, *tensors], provider=provider)
        self._reverse, self._only = None, None
        self.failure = ""
        """Why the graph could not be differentiated."""
        if steered:
            try:
                self._reverse, self._only = _differentiate(
                    graph, tensors, self._judged, samples, self._forward, provider
                )
            except ModelError as error:
                self.failure = str(error)
                _log.info("going on without gradients: %s", self.failure)

    def __call__(self, feed: Feed, rng: np.random.Generator) -> tuple[Feed, Feed, float]:
        """The values, the gradients, and the sample's emphasis."""
        values, gradients = feed | self._forward(feed), {}
        outputs = {name: values[name] for name in self._judged}
        if self._reverse and self._only in (None, _shapes(feed)):
            # An inner size that the examples all shared may differ in this sample.
            with Tolerating(_log, "a sample gets no gradients", ModelError):
                gradients = self._reverse(values, self._evaluator.cotangents(feed, outputs, rng))
        return values, gradients, self._evaluator.emphasis(feed, outputs) if self._steered else 1


def _shapes(feed: Feed) -> Shape:
    return tuple(size for value in feed.values() for size in value.shape)


def _differentiate(
    graph: Graph,
    tensors: Sequence[str],
    judged: Sequence[str],
    samples: Sequence[Feed],
    forward: Session,
    provider: str,
) -> tuple[Gradients, Shape | None]:
    """The reverse graph, and the one shape of sample that it takes, if it can't be made to take them all."""

    def build(indices: set[int]) -> Gradients:
        examples = [samples[index] | forward(samples[index]) for index in sorted(indices)]
        seeded = [name for name in judged if is_float(examples[0][name])]
        if not seeded:
            raise ModelError("no output is a tensor of floats")
        return Gradients(graph, tensors, seeded, examples, provider)

    shapes = list(map(_shapes, samples))
    try:
        return build(
            {*range(min(len(samples), 4)), *np.argmin(shapes, 0).tolist(), *np.argmax(shapes, 0).tolist()}
        ), None
    except ModelError as error:
        _log.info("one reverse graph can't serve all shapes of sample: %s", error)
        ((commonest, count),) = Counter(shapes).most_common(1)
        if not _LEAST_GRADIENTS <= count < len(shapes):
            raise
        return build(set([index for index, shape in enumerate(shapes) if shape == commonest][:4])), commonest
