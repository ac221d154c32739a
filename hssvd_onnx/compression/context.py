"""What every stage of one optimization reads, and none changes."""

from dataclasses import dataclass

from hssvd_onnx.analysis.model import ModelAnalysis, analyze
from hssvd_onnx.compression.gate import AccuracyGate, user_score
from hssvd_onnx.compression.methods import Method
from hssvd_onnx.compression.reference import Reference, load_reference
from hssvd_onnx.data.dataset import MIN_SAMPLES
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.io import ModelSource
from hssvd_onnx.graph.runtime import check_provider
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes import LossyPass
from hssvd_onnx.targets import choose_dtype, choose_target
from hssvd_onnx.training.entry import require_training
from hssvd_onnx.training.labels import Supervision


@dataclass(frozen=True)
class Context:
    reference: Reference
    method: Method
    dtype: str
    original: ModelAnalysis
    """The reference's graph, on the target."""
    gate: AccuracyGate
    quantizes: bool
    """Whether we bring the model to int8 ourselves."""

    @property
    def options(self) -> CompressionOptions:
        return self.method.options

    @property
    def searches(self) -> bool:
        """Whether the loss is ours to choose."""
        return self.reference.data is not None and not (self.method.budget or self.method.fixes_ranks)


def read(source: ModelSource, calibration: Calibration, method: Method, exporting: bool = False) -> Reference:
    """Read the model and the samples, and refuse the options that don't go with them."""
    options, trains = method.options, method.options.finetune is not None
    choose_target(options.target, "fp")
    check_provider(options.provider)
    if calibration is None:
        _check_without_data(method)
    if trains:
        require_training(calibration is not None)
    options.progress("reading", 0, 1)
    reference = load_reference(source, calibration, options, whole=trains, exporting=exporting)
    if reference.data and (method.learns != "nothing" or method.limits_drift or trains):
        reference.data.require(MIN_SAMPLES, "a lossy rewrite")
    if options.labels is not None and reference.evaluator and reference.all_data:
        Supervision(options.labels, reference.evaluator, reference.all_data)  # wrong labels are refused now
    options.progress("reading", 1, 1)
    return reference


def _check_without_data(method: Method) -> None:
    method.check_without_data()
    if method.options.provider != "cpu":
        raise UsageError("--provider is where statistics are gathered, so it needs sample inputs: give --calib")
    lossy = [rewrite.name for rewrite in method.options.rewrites if isinstance(rewrite, LossyPass)]
    if lossy and method.needs_data:
        raise UsageError(f"the pass {lossy[0]} loses accuracy, so it needs sample inputs: give --calib")


def make_context(reference: Reference, method: Method, dtype: str | None = None, for_npu: bool = False) -> Context:
    """`dtype` stands in for the one in the options. `for_npu` quantizes the model for a build that follows."""
    options = method.options
    dtype = choose_dtype(dtype or options.dtype, reference.suits_int8)
    selection = reference.narrowed(options.selection)
    original = analyze(reference.graph, reference.feed, choose_target(options.target, dtype), selection)
    original.check_globs()
    score = user_score(options.evaluate, reference.graph)
    gate = AccuracyGate(reference.evaluator, method.limits_drift, options, score)
    quantizes = for_npu or (options.dtype == "i8" and original.capabilities.is_this_machine)
    return Context(reference, method, dtype, original, gate, quantizes)
