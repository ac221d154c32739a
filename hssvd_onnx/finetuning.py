"""`finetune`: train an optimized model's stored tensors to give the original's outputs."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import onnx

from hssvd_onnx.calibration.judge import Judge
from hssvd_onnx.calibration.samples import MIN_SAMPLES, Dataset
from hssvd_onnx.calibration.sources import Calibration
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.io import ModelSource, load_graph
from hssvd_onnx.graph.model import Graph, check_interfaces
from hssvd_onnx.options import Training
from hssvd_onnx.passes.scene import Scene, look
from hssvd_onnx.progress import Progress, silent
from hssvd_onnx.reference import load_reference
from hssvd_onnx.report import FinetuneReport, TrainingReport
from hssvd_onnx.targets import Cpu
from hssvd_onnx.verification import check_limits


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


def require_training(has_data: bool) -> None:
    if not has_data:
        raise UsageError("training needs sample inputs: give --calib")
    if find_spec("torch") is None:
        raise UsageError("training needs PyTorch: install the `finetune` extra, or run `pip install torch`")


def train(
    original: Graph, student: Scene, judge: Judge, data: Dataset, how: Training, progress: Progress
) -> tuple[Graph, TrainingReport]:
    from hssvd_onnx.training.distil import distil  # PyTorch is optional

    return distil(original, student, judge, data, how, progress)
