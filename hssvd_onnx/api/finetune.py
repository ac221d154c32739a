"""`finetune`: train an optimized model's stored tensors to give the original's outputs."""

from typing import Any, NamedTuple

import onnx

from hssvd_onnx.analysis.model import analyze
from hssvd_onnx.compression.reference import load_reference
from hssvd_onnx.data.dataset import MIN_SAMPLES
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.drift.results import check_limits
from hssvd_onnx.graph.graph import check_interfaces
from hssvd_onnx.graph.io import ModelSource, load_graph
from hssvd_onnx.options import TrainingOptions
from hssvd_onnx.reporting.schema import FinetuneReport
from hssvd_onnx.system.progress import Progress, silent
from hssvd_onnx.targets import Cpu
from hssvd_onnx.training.entry import require_training, train


class Result(NamedTuple):
    model: onnx.ModelProto
    report: FinetuneReport


def finetune(
    model: ModelSource, teacher: ModelSource, calibration: Calibration, *, progress: Progress = silent, **options: Any
) -> Result:
    """`options` are the fields of `TrainingOptions`; `docs/api.md` describes them."""
    how = TrainingOptions(**options)
    require_training(calibration is not None)
    reference, student = load_reference(teacher, calibration, how, whole=True), load_graph(model)
    check_interfaces(reference.graph, student)
    evaluator, data = reference.evaluator, reference.all_data
    assert evaluator and data
    data.require(MIN_SAMPLES, "training")
    analysis = analyze(student, data.first, Cpu(), how.selection)
    analysis.check_globs()
    trained, training = train(reference.graph, analysis, evaluator, data, how, progress)
    checked = evaluator.data.held_out
    before, after = (evaluator.measure(evaluator.open(graph)) for graph in (student, trained))
    if how.max_drift:
        check_limits(after)
    return Result(trained.to_model(), FinetuneReport(training, data.count, len(checked), before, after))
