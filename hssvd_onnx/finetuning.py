"""`finetune`: train an optimized model's stored tensors to give the original's outputs."""

from importlib.util import find_spec
from typing import Any, NamedTuple

import onnx

from hssvd_onnx.calibration.data import load_data
from hssvd_onnx.calibration.drift import Judge
from hssvd_onnx.calibration.samples import MIN_SAMPLES, Dataset
from hssvd_onnx.calibration.sources import Calibration
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.io import ModelSource, load_graph
from hssvd_onnx.graph.model import Graph, check_interfaces
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.options import Training
from hssvd_onnx.passes.scene import Scene, look
from hssvd_onnx.progress import Progress, silent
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
    original, student = load_graph(teacher), load_graph(model)
    check_interfaces(original, student)
    session = Session(original)
    data = load_data(original, session, calibration, how, whole=True)
    data.require(MIN_SAMPLES, "training")
    judge = Judge(original, session, data.fit, how.output_kinds, how.max_drift)
    scene = look(student, data.first, Cpu(), how.selection)
    scene.check_globs()
    trained, training = train(original, scene, judge, data, how, progress)
    checked = data.usual.held_out
    before, after = (judge.measure(Session(graph), checked, data.stream) for graph in (student, trained))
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
