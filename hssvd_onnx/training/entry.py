"""The way into training, which imports PyTorch only once it is needed."""

from importlib.util import find_spec

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.options import ChangeOptions
from hssvd_onnx.training.report import Trained


def require_training(has_data: bool) -> None:
    if not has_data:
        raise UsageError("training needs sample inputs: give --calib")
    if find_spec("torch") is None:
        raise UsageError("training needs PyTorch: install the `finetune` extra, or run `pip install torch`")


def train(
    original: Graph,
    student: ModelAnalysis,
    evaluator: DriftEvaluator,
    data: Dataset,
    how: ChangeOptions,
    seconds: float,
) -> Trained:
    import torch  # it is optional

    from hssvd_onnx.training.distill import distill

    usual = torch.get_num_threads()
    torch.set_num_threads(1)  # the trainer has threads of its own
    try:
        return distill(original, student, evaluator, data, how, seconds)
    finally:
        torch.set_num_threads(usual)
