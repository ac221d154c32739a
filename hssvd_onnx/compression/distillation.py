"""The stage that trains. With a budget and time enough, it also runs once before the last of the cut is made."""

from dataclasses import replace

from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.quantization import quantize
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.drift.results import excess
from hssvd_onnx.options import seconds
from hssvd_onnx.training import entry
from hssvd_onnx.training.report import TrainingReport

FIRST_CUT = 0.7
"""The first cut saves this share of all that is to be saved."""
_FIRST_TIME = 0.4
_FLOAT_SHARE = 0.6
"""An int8 model is trained in floating point if that has over this share of its drift."""
_LEAST_SECONDS = 120
"""Less time than this is not worth a second search."""


def alternates(context: Context) -> bool:
    """A cell loses at the second cut all that the first round has taught it, so a streaming model is cut once."""
    time, data = context.options.finetune, context.reference.data
    is_long = time is not None and seconds(time) >= _LEAST_SECONDS
    return is_long and context.method.refits_whole_layers and not (data and data.stream)


def train_between(context: Context, model: WorkingModel) -> WorkingModel:
    """Training moves every inner tensor, so from here on the trained model is the teacher of each refit."""
    trained = _trained(context, model, _FIRST_TIME)
    return replace(trained, teacher=trained.analysis) if trained.training and trained.training.improved else trained


def train(context: Context, model: WorkingModel) -> WorkingModel:
    """Distil the original into the model, if that was asked for."""
    if context.options.finetune is None:
        return model
    if not (model.teacher or model.quantized):
        return model.noting("nothing was trained, since the model is exact")
    share = 1 - _FIRST_TIME if model.training else 1
    trained = (_trained_in_float if _rounding_is_minor(context, model) else _trained)(context, model, share)
    for path in trained.checkpoints:
        path.unlink(missing_ok=True)
    assert trained.training
    return replace(trained, training=_both(model.training, trained.training)) if model.training else trained


def _both(first: TrainingReport, second: TrainingReport) -> TrainingReport:
    """The losses are those of the last round that improved the model."""
    return replace(
        first if first.improved and not second.improved else second,
        steps=first.steps + second.steps,
        seconds=round(first.seconds + second.seconds, 1),
        resumed=first.resumed or second.resumed,
    )


def _rounding_is_minor(context: Context, model: WorkingModel) -> bool:
    if not (model.quantized and model.teacher and (evaluator := context.reference.evaluator)):
        return False
    graphs = model.analysis.graph, model.quantized.graph
    in_float, in_int8 = (excess(evaluator.measure(evaluator.open(graph))) for graph in graphs)
    return in_float > _FLOAT_SHARE * in_int8


def _trained_in_float(context: Context, model: WorkingModel, share: float) -> WorkingModel:
    """And then rounded anew. Without rounding, a step is faster and its gradient far less noisy."""
    assert model.quantized
    trained = _trained(context, replace(model, quantized=None), share)
    assert trained.training
    if trained.analysis.graph is not model.analysis.graph:
        rounded = quantize(context, replace(trained, teacher=trained.analysis), model.quantized)
        assert rounded.quantized
        if context.options.labels is not None or rounded.quantized.limit_ratio <= model.quantized.limit_ratio:
            return rounded
    report = replace(trained.training, improved=False, loss_after=trained.training.loss_before)
    return replace(model, training=report, checkpoints=trained.checkpoints)


def _trained(context: Context, model: WorkingModel, share: float) -> WorkingModel:
    """`share` is that of the time."""
    reference, options = context.reference, context.options
    assert reference.evaluator and reference.all_data and options.finetune is not None
    student = model.analysis.of(model.quantized.graph) if model.quantized else model.analysis
    graph, report, checkpoints = entry.train(
        reference.graph, student, reference.evaluator, reference.all_data, options, share * seconds(options.finetune)
    )
    model = replace(model, training=report, checkpoints=(*model.checkpoints, *checkpoints))
    if model.quantized:
        return replace(model, quantized=replace(model.quantized, graph=graph))
    return replace(model, analysis=model.analysis.of(graph))
