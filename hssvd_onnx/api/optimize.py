"""`optimize`: read → exact rewrites → choose precisions → calibrate and propose → compress → train → store → verify."""

from dataclasses import replace
from typing import NamedTuple

from onnx import ModelProto

from hssvd_onnx.compression import stages
from hssvd_onnx.compression.context import Context, make_context, read
from hssvd_onnx.compression.distillation import train
from hssvd_onnx.compression.methods import Method, choose_method
from hssvd_onnx.compression.methods.auto import Alone
from hssvd_onnx.compression.preparation import prepare_search
from hssvd_onnx.compression.quantization import choose_precisions
from hssvd_onnx.compression.stages import StoredModel
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.branches import sunk
from hssvd_onnx.graph.io import stored_bytes
from hssvd_onnx.options import OptimizeArguments
from hssvd_onnx.passes import LossyPass, PassResult, RestructuringPass
from hssvd_onnx.passes.base import Model, Work
from hssvd_onnx.passes.lossy import OptimizingPass
from hssvd_onnx.reporting.build import build_report
from hssvd_onnx.reporting.layers import describe_layers
from hssvd_onnx.reporting.schema import Report
from hssvd_onnx.system.keywords import takes
from hssvd_onnx.system.threads import limit_threads


class OptimizeResult(NamedTuple):
    model: ModelProto
    report: Report


@takes(OptimizeArguments)
def optimize(arguments: OptimizeArguments) -> OptimizeResult:
    """Make a model smaller and faster. `docs/api.md` describes the options."""
    return run(arguments)


def run(arguments: OptimizeArguments) -> OptimizeResult:
    method = choose_method(arguments, arguments.budget_name)
    with limit_threads(arguments.threads):
        return describe(*run_stages(arguments, method))


def run_stages(arguments: OptimizeArguments, method: Method) -> tuple[Context, StoredModel]:
    """The whole of an optimization."""
    reference = read(arguments.model, arguments.calibration, method)
    context = make_context(reference, method)
    model = stages.rewrite_exactly(context, WorkingModel(context.original))
    model = choose_precisions(context, model)
    if stages.needs_compression(context, model, arguments.share):
        search = prepare_search(context, model)
        model = stages.compress(context, model, search, arguments.share)
    model = train(context, model)
    stored = stages.store(context, model)
    context.gate.require(stored.verdict)
    return context, stored


def describe(context: Context, stored: StoredModel, in_sweep: bool = False) -> OptimizeResult:
    context.reference.session.rest()  # the model is about to be copied
    model = sunk(stored.graph).to_model()
    return OptimizeResult(model, build_report(context, stored, stored_bytes(model), in_sweep))


def run_alone(alone: OptimizingPass[Model, Work], arguments: OptimizeArguments) -> PassResult:
    """Our recipe, with one pass in place of its own."""
    if arguments.method != "auto":
        raise UsageError(f"the pass {alone.name} takes the place of a method: give method= to `optimize`")
    lossy = alone if isinstance(alone, LossyPass | RestructuringPass) else None
    if not lossy:
        arguments = replace(arguments, method=alone.name, dtype=arguments.dtype or "i8")
    method = choose_method(arguments, arguments.budget_name)
    with limit_threads(arguments.threads):
        _, stored = run_stages(arguments, Alone(method, lossy) if lossy else method)
    layers = describe_layers(stored.model)
    reasons = {x.name: x.reason if lossy else x.float_reason for x in layers}
    if isinstance(alone, RestructuringPass):
        changed = (name for change in stored.model.changes for name in change.layers)
        reasons = {**stored.model.left_alone, **dict.fromkeys(changed, "")}
    return PassResult(
        model=sunk(stored.graph).to_model(),
        changed=[name for name, reason in reasons.items() if not reason],
        skipped={name: reason for name, reason in reasons.items() if reason},
        undone=list(stored.model.undone),
    )
