"""`finetune`: train an optimized model's stored tensors to give the original's outputs."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import onnx

from hssvd_onnx.analysis.model import analyze
from hssvd_onnx.compression.reference import load_pair
from hssvd_onnx.data.dataset import MIN_SAMPLES
from hssvd_onnx.data.paths import serving_unreached_branches
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.drift.results import check_limits
from hssvd_onnx.graph.branches import sunk
from hssvd_onnx.graph.io import ModelSource
from hssvd_onnx.options import ChangeOptions, seconds
from hssvd_onnx.reporting.schema import FinetuneReport
from hssvd_onnx.system.keywords import takes
from hssvd_onnx.system.threads import limit_threads
from hssvd_onnx.targets import Cpu
from hssvd_onnx.training.entry import require_training, train


class FinetuneResult(NamedTuple):
    model: onnx.ModelProto
    report: FinetuneReport


@dataclass(frozen=True)
class FinetuneArguments(ChangeOptions):
    model: ModelSource
    teacher: ModelSource
    calibration: Calibration
    time: str | float = field(default="10m", kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        seconds(self.time)
        require_training(self.calibration is not None)


@takes(FinetuneArguments)
def finetune(arguments: FinetuneArguments) -> FinetuneResult:
    """Train an optimized model to give the outputs of `teacher`, its original. Its size and speed stay as they are."""
    return run(arguments)


def run(arguments: FinetuneArguments) -> FinetuneResult:
    with limit_threads(arguments.threads):
        reference, student = load_pair(arguments.teacher, arguments.model, arguments.calibration, arguments, whole=True)
        evaluator, data = reference.evaluator, reference.all_data
        assert evaluator and data
        data.require(MIN_SAMPLES, "training")
        analysis = analyze(
            student, data.first, Cpu(), replace(arguments.selection, unchecked=serving_unreached_branches(student))
        )
        analysis.check_globs()
        trained, training, checkpoints = train(
            reference.graph, analysis, evaluator, data, arguments, seconds(arguments.time)
        )
        for path in checkpoints:
            path.unlink(missing_ok=True)
        before, after = (evaluator.measure(evaluator.open(graph)) for graph in (student, trained))
    if arguments.max_drift:
        check_limits(after)
    report = FinetuneReport(training, data.count, len(evaluator.data.held_out), before, after)
    return FinetuneResult(sunk(trained).to_model(), report)
