"""`verify`: how far one model's outputs are from another's."""

from dataclasses import dataclass

import numpy as np

from hssvd_onnx.arrays import is_float
from hssvd_onnx.compression.reference import Reference, load_pair
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.drift.results import OutputDrift, excess
from hssvd_onnx.drift.rounding import as_tensors, relative_change
from hssvd_onnx.errors import DataError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.io import ModelSource
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import synthetic_feeds
from hssvd_onnx.options import DataOptions
from hssvd_onnx.passes.float16 import ROUNDING
from hssvd_onnx.system.keywords import takes
from hssvd_onnx.system.threads import limit_threads

_SYNTHETIC = 4


@dataclass(frozen=True)
class Verification:
    passed: bool
    held_out: int
    outputs: list[OutputDrift]
    relative_change: float | None
    """Without data: the worst output's change on made-up inputs. They can only show that a rewrite is exact."""


@dataclass(frozen=True)
class VerifyArguments(DataOptions):
    original: ModelSource
    optimized: ModelSource
    calibration: Calibration = None


@takes(VerifyArguments)
def verify(arguments: VerifyArguments) -> Verification:
    """Measure how far an optimized model's outputs are from the original's."""
    return run(arguments)


def run(arguments: VerifyArguments) -> Verification:
    with limit_threads(arguments.threads):
        reference, other = load_pair(arguments.original, arguments.optimized, arguments.calibration, arguments)
        return _compare(reference, other, arguments)


def _compare(reference: Reference, other: Graph, how: DataOptions) -> Verification:
    if evaluator := reference.evaluator:
        if evaluator.unseen and evaluator.watched(other) != evaluator.session.wanted:
            raise DataError(
                f"too few held-out samples show the rare events in {evaluator.unseen[0]!r}, and the other model "
                "lacks the tensor that comes before them: give more samples of those events"
            )
        drifts = evaluator.measure(evaluator.open(other))
        return Verification(excess(drifts) <= 1, len(evaluator.data.held_out), drifts, None)
    feeds = synthetic_feeds(reference.graph, reference.session, how.input_shapes, _SYNTHETIC)
    answers = [as_tensors(reference.session(feed)) for feed in feeds]
    for name in reference.graph.outputs:
        values = np.concatenate([answer[name].ravel() for answer in answers])
        if is_float(values) and len(np.unique(values)) == 1 and (values[0] in (0, 1) or not np.isfinite(values[0])):
            raise DataError(f"on made-up inputs {name!r} is always {values[0]:g}, which checks nothing: give --calib")
    change = relative_change(reference.session, Session(other), feeds)
    return Verification(change <= ROUNDING, 0, [], min(change, 1e30))
