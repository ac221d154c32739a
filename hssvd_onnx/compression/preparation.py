"""Getting a model ready for a search, and turning what the search finds into the next model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.allocator import Plan
from hssvd_onnx.compression.calibrate import calibrate
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.proposals import propose_all
from hssvd_onnx.compression.quantization import quantize
from hssvd_onnx.compression.restructuring import Restructuring
from hssvd_onnx.compression.search import Outcome, Search
from hssvd_onnx.compression.working import Compression, Contribution, Quantized, WorkingModel, apply_exact
from hssvd_onnx.passes import ExactPass, WidthCandidates, lift_convolutions, simplify_layout
from hssvd_onnx.passes.whole import Whole


@dataclass(frozen=True)
class PreparedSearch:
    model: WorkingModel
    """After the exact passes that only serve the lossy ones."""
    search: Search
    quantized: Quantized | None
    """The whole model in int8, if it is to be in that."""
    restructuring: Restructuring


def prepare_search(context: Context, model: WorkingModel) -> PreparedSearch:
    """Gather the statistics and the candidates. That is costly, and serves any number of budgets."""
    quantized, model = model.quantized, apply_exact(context, model, context.method.preparing_passes())
    calibrated = calibrate(context, model.analysis, model.teacher)
    search = Search(context, propose_all(context, calibrated))
    return PreparedSearch(model, search, quantized, Restructuring(context, search))


def prepare_again(context: Context, prepared: PreparedSearch, changed: WorkingModel) -> PreparedSearch:
    """Other activations or positions have other statistics."""
    again = prepare_search(context, replace(changed, quantized=prepared.quantized))
    again.search.inherit(prepared.search)
    return again


def built(context: Context, prepared: PreparedSearch, outcome: Outcome) -> WorkingModel:
    model = prepared.model
    analysis = model.analysis.of(outcome.graph)
    lossy = replace(
        model,
        analysis=analysis,
        contributions=(*model.contributions, *_contributions(prepared.search, outcome.plan, analysis)),
        teacher=model.teacher or model.analysis,
        compression=Compression(prepared.search.proposed, outcome),
        quantized=None,
    )
    return requantized(context, prepared, lossy)


def _contributions(search: Search, plan: Plan, result: ModelAnalysis) -> Iterator[Contribution]:
    """Widths come first, and ranks save the rest."""
    widths = [(curve, option) for curve, option in plan.choices if isinstance(curve, WidthCandidates)]
    ranks = [curve for curve, _ in plan.choices if not isinstance(curve, WidthCandidates | Whole)]
    before = search.calibrated
    narrowed = result if not ranks else before
    if widths and ranks:
        narrowed = before.of(search.build(replace(plan, choices=tuple(widths)), refit=False))
    drifts = search.drifts(plan)
    if widths:
        names = {name for curve, _ in widths for name in curve.names}
        yield Contribution(
            "width", ["a layer was narrowed"] * len(names), budgets.time_saved(before, narrowed), drifts[0]
        )
    if ranks:
        count = sum(len(curve.names) for curve in ranks)
        yield Contribution("rank", ["a layer was factorized"] * count, budgets.time_saved(narrowed, result), drifts[1])


def requantized(context: Context, prepared: PreparedSearch, lossy: WorkingModel) -> WorkingModel:
    lossy = finished(context, apply_exact(context, lossy, finishing_passes(context)))
    return quantize(context, lossy, chosen) if (chosen := prepared.quantized) else lossy


def finishing_passes(context: Context) -> Sequence[ExactPass]:
    """Whether the method's own pay depends on the true sizes of the inputs."""
    own = context.method.finishing_passes() if context.reference.data else []
    return [*own, simplify_layout] if _is_one_step(context) else own


def finished(context: Context, model: WorkingModel) -> WorkingModel:
    """After the rewrites that would be in the way of the lossy ones."""
    is_wanted = _is_one_step(context) and context.method.budget != "size" and not model.quantized
    return apply_exact(context, model, [lift_convolutions] if is_wanted else [])


def _is_one_step(context: Context) -> bool:
    """Whether a run is so short that each node's overhead counts."""
    return bool(context.reference.states) and context.method.seeks_speed
