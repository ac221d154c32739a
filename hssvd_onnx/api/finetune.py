"""`finetune`: train an optimized model's stored tensors to give the original's outputs."""

from typing import Any, NamedTuple

import onnx

from hssvd_onnx.analysis.model import look
from hssvd_onnx.compression.reference import load_reference
from hssvd_onnx.data.dataset import MIN_SAMPLES
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.drift.results import check_limits
from hssvd_onnx.graph.graph import check_interfaces
from hssvd_onnx.graph.io import ModelSource, load_graph
from hssvd_onnx.options import Training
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
    """`options` are the fields of `Training`; `docs/api.md` describes them."""
    how = Training(**options)
    require_training(calibration is not None)
    reference, student = load_reference(teacher, calibration, how, whole=True), load_graph(model)
    check_interfaces(reference.graph, student)
    judge, data = reference.judge, reference.all_data
    assert judge and data
    data.require(MIN_SAMPLES, "training")
    scene = look(student, data.first, Cpu(), how.selection)
    scene.check_globs()
    trained, training = train(reference.graph, scene, judge, data, how, progress)
    checked = judge.data.held_out
    before, after = (judge.measure(judge.open(graph)) for graph in (student, trained))
    if how.max_drift:
        check_limits(after)
    return Result(trained.to_model(), FinetuneReport(training, data.count, len(checked), before, after))
