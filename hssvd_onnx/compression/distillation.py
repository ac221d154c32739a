"""The stage that trains. With a budget and time enough, it also runs once before the last of the cut is made."""

from dataclasses import replace

from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.options import seconds
from hssvd_onnx.training import entry

FIRST_CUT = 0.7
"""The first cut saves this share of all that is to be saved."""
_FIRST_TIME = 0.4
_LEAST_SECONDS = 120
"""Less time than this is not worth a second search."""


def alternates(context: Context) -> bool:
    time = context.options.finetune
    return time is not None and seconds(time) >= _LEAST_SECONDS and context.method.refits_whole_layers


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
    trained = _trained(context, model, 1 - _FIRST_TIME if model.training else 1)
    for path in trained.checkpoints:
        path.unlink(missing_ok=True)
    return trained


def _trained(context: Context, model: WorkingModel, share: float) -> WorkingModel:
    """`share` is that of the time."""
    reference, options = context.reference, context.options
    assert reference.evaluator and reference.all_data and options.finetune is not None
    student = model.analysis.of(model.quantized.graph) if model.quantized else model.analysis
    graph, report, checkpoints = entry.train(
        reference.graph, student, reference.evaluator, reference.all_data, options, share * seconds(options.finetune)
    )
    if first := model.training:
        report = replace(
            report,
            steps=first.steps + report.steps,
            seconds=round(first.seconds + report.seconds, 1),
            resumed=first.resumed or report.resumed,
        )
    model = replace(model, training=report, checkpoints=(*model.checkpoints, *checkpoints))
    if model.quantized:
        return replace(model, quantized=replace(model.quantized, graph=graph))
    return replace(model, analysis=model.analysis.of(graph))
