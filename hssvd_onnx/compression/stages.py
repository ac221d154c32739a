"""The stages of an optimization. Each takes a model and returns one, so it can follow any other, or run twice.

Whatever came before it, a stage is fitted to the user's original and judged against it.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.calibrate import calibrate
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.gate import Verdict
from hssvd_onnx.compression.proposals import Proposed, propose_all
from hssvd_onnx.compression.search import Outcome, Search, timed_share
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.options import seconds
from hssvd_onnx.passes import ExactPass, LossyPass
from hssvd_onnx.passes.exact.base import FunctionPass
from hssvd_onnx.passes.float16 import StoreFloat16, has_float16_weights
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.targets.timing import own_share
from hssvd_onnx.training import entry
from hssvd_onnx.training.report import TrainingReport

_log = logging.getLogger(__name__)
LEAST_SPEEDUP = 1.05
"""Without a budget, a lossy model must be this much faster than the exact one."""
_ROUNDING_ADDS = 1.05
"""A model that is over its limit anyway may drift this much further for float16 weights."""


@dataclass(frozen=True)
class Compression:
    """What a lossy stage was offered, and what it chose."""

    proposed: Proposed
    outcome: Outcome


@dataclass(frozen=True)
class WorkingModel:
    """A model between two stages, with what has been done to it."""

    analysis: ModelAnalysis
    teacher: ModelAnalysis | None = None
    """Once something has been lost, the last model that still computed what the original does."""
    exact: Mapping[str, list[str]] = field(default_factory=dict)
    """For each exact pass, the layers that it changed."""
    undone: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    compression: Compression | None = None
    training: TrainingReport | None = None


@dataclass(frozen=True)
class PreparedSearch:
    model: WorkingModel
    """After the exact passes that only serve the lossy ones."""
    search: Search


@dataclass(frozen=True)
class StoredModel:
    model: WorkingModel
    graph: Graph
    """As it will be saved."""
    verdict: Verdict


def rewrite_exactly(context: Context, model: WorkingModel) -> WorkingModel:
    """Run the user's exact passes, and then the method's."""
    method = context.method
    own = [x for x in context.options.rewrites if not isinstance(x, LossyPass)]
    passes = [x if isinstance(x, ExactPass) else FunctionPass(x) for x in own]
    return _apply(context, model, [*passes, *method.exact_passes(model.analysis.capabilities), *_finishing(context)])


def _finishing(context: Context) -> Sequence[ExactPass]:
    """Whether these pay depends on the true sizes of the inputs."""
    return context.method.finishing_passes() if context.reference.data else []


def _apply(context: Context, model: WorkingModel, passes: Sequence[ExactPass]) -> WorkingModel:
    before = context.reference.session
    if model.teacher and passes:
        before = Session(model.analysis.graph, before.wanted)
    for exact in passes:
        result = exact.apply(model.analysis, before, context.reference.checks)
        if result.is_undone:
            note = f"{exact.name} was undone, because it moved the outputs by more than rounding"
            model = replace(model, undone=(*model.undone, *result.undone), notes=(*model.notes, note))
        elif result.graph is not model.analysis.graph:
            done = {**model.exact, exact.name: [*model.exact.get(exact.name, ()), *result.changed]}
            model = replace(model, analysis=model.analysis.of(result.graph), exact=done)
    return model


def needs_compression(context: Context, model: WorkingModel, share: float | None) -> bool:
    """Whether anything lossy is both allowed and wanted. `share` is that of the budget, if there is one."""
    budget, analysis = context.method.budget, model.analysis
    if budget is None or share is None:
        return context.method.fixes_ranks or context.searches
    if budget == "latency" and analysis.capabilities.is_this_machine:
        return share < 1 and timed_share(context.original, analysis.graph) > share
    now, whole = (budgets.spent(budget, x, x.target) for x in (analysis, context.original))
    return now > share * whole or (whole <= 0 and share < 1)


def prepare_search(context: Context, model: WorkingModel) -> PreparedSearch:
    """Gather the statistics and the candidates. That is costly, and serves any number of budgets."""
    model = _apply(context, model, context.method.preparing_passes())
    calibrated = calibrate(context, model.analysis, model.teacher)
    return PreparedSearch(model, Search(context, propose_all(context, calibrated)))


def compress(
    context: Context, model: WorkingModel, prepared: PreparedSearch, share: float | None, room: float = 1
) -> WorkingModel:
    """Choose and build the lossy rewrites: for the budget's `share`, or else to use the share `room` of the limits."""
    search, method = prepared.search, context.method
    if method.budget and share is not None:
        outcome: Outcome | None = search.to_budget(method.budget, share)
    elif method.fixes_ranks:
        outcome = search.to_ranks()
    else:
        assert context.reference.evaluator
        goal, noisy = room * context.reference.evaluator.allowance, bool(context.options.max_drop)
        outcome = search.to_limit(goal, lambda graph: context.gate(graph).limit_ratio / room, noisy)
    if outcome is None:
        return model
    analysis = model.analysis.of(outcome.graph)
    if context.searches and method.seeks_speed and (speedup := _speedup(model.analysis, analysis)) < LEAST_SPEEDUP:
        layers = (name for x, _ in outcome.plan.choices if not isinstance(x, Whole) for name in x.names)
        note = f"the model is exact, since a lossy one within the limit was only {speedup:.2f} times as fast"
        return replace(model, undone=(*model.undone, *dict.fromkeys(layers)), notes=(*model.notes, note))
    lossy = replace(
        prepared.model,
        analysis=analysis,
        teacher=model.teacher or prepared.model.analysis,
        compression=Compression(search.proposed, outcome),
    )
    return _apply(context, lossy, _finishing(context))


def _speedup(before: ModelAnalysis, after: ModelAnalysis) -> float:
    if after.capabilities.is_this_machine:
        kept = own_share(before.graph, after.graph, after.trace.feed)
    else:
        old, new = (budgets.spent("latency", x, x.target) for x in (before, after))
        kept = new / old if old else 1
    _log.info("the lossy model takes %.3g of the time", kept)
    return 1 / max(kept, 1e-3)


def train(context: Context, model: WorkingModel) -> WorkingModel:
    """Distil the original into the model, if that was asked for."""
    reference, options = context.reference, context.options
    if options.finetune is None:
        return model
    if not model.teacher:
        return replace(model, notes=(*model.notes, "nothing was trained, since the model is exact"))
    assert reference.evaluator and reference.all_data
    graph, report = entry.train(
        reference.graph, model.analysis, reference.evaluator, reference.all_data, options, seconds(options.finetune)
    )
    return replace(model, analysis=model.analysis.of(graph), training=report)


def store(context: Context, model: WorkingModel) -> StoredModel:
    """Round the weights to float16 if that is wanted and harmless, and measure the model that results."""
    reference, gate, graph = context.reference, context.gate, model.analysis.graph
    context.options.progress("verifying", 0, 1)
    if context.options.weights == "keep" and not has_float16_weights(reference.graph):
        return StoredModel(model, graph, gate(graph))
    rounding = StoreFloat16(has_data=bool(reference.data), scales=context.method.budget != "size")
    half = rounding.apply(model.analysis, reference.session, reference.checks)
    verdict = None if half.is_undone else gate(half.graph)
    if verdict and verdict.limit_ratio <= 1:
        return StoredModel(model, half.graph, verdict)
    full = gate(graph)
    if verdict and full.limit_ratio > 1 and verdict.limit_ratio <= _ROUNDING_ADDS * full.limit_ratio:
        return StoredModel(model, half.graph, verdict)
    note = "the weights stay in float32, because float16 moved the outputs too far"
    return StoredModel(replace(model, notes=(*model.notes, note)), graph, full)
