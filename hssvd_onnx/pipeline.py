"""`optimize`: load → exact rewrites → compress → store → verify."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import onnx

from hssvd_onnx import budgets
from hssvd_onnx.arrays import Feed
from hssvd_onnx.calibration.data import load_data
from hssvd_onnx.calibration.drift import Judge, OutputDrift, excess
from hssvd_onnx.calibration.samples import MIN_SAMPLES, Dataset
from hssvd_onnx.calibration.sources import Calibration, takes_images
from hssvd_onnx.compression import Compressor, Outcome, survey_of
from hssvd_onnx.errors import BudgetError, UsageError, one_of
from hssvd_onnx.explanation import describe_attention, describe_layers, totals
from hssvd_onnx.graph.heads import cut
from hssvd_onnx.graph.io import ModelSource, load_graph, load_model, stored_bytes
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import made_up_feed, made_up_feeds
from hssvd_onnx.methods import METHODS, Method
from hssvd_onnx.options import Options
from hssvd_onnx.passes.batchnorm import fold_batch_normalization
from hssvd_onnx.passes.exact import ExactRewrites
from hssvd_onnx.passes.half import halved
from hssvd_onnx.passes.hoist import hoist_token_selection
from hssvd_onnx.passes.pairing import pair_columns
from hssvd_onnx.passes.query_key import fold_query_key
from hssvd_onnx.passes.redundancy import remove_dead_channels, split_low_rank
from hssvd_onnx.passes.scene import Scene, look, matches
from hssvd_onnx.passes.stem import rearrange_thin_convolutions
from hssvd_onnx.passes.unfuse import unfuse_projections
from hssvd_onnx.progress import Progress, silent
from hssvd_onnx.report import Report
from hssvd_onnx.targets import choose_dtype, choose_target
from hssvd_onnx.targets.timing import time_sessions

_CHECKS = 4


class Result(NamedTuple):
    model: onnx.ModelProto
    report: Report


def optimize(
    model: ModelSource, calibration: Calibration = None, *, progress: Progress = silent, **options: Any
) -> Result:
    """Make a model smaller and faster. `options` are the fields of `Options`; `docs/api.md` describes them."""
    return run(model, calibration, Options(**options), progress)


def run(source: ModelSource, calibration: Calibration, options: Options, progress: Progress = silent) -> Result:
    method, budget = _method(options, calibration is not None), options.budget
    lossy = calibration is not None or budget is not None
    progress("reading", 0, 1)
    proto = load_model(source)
    size, graph = stored_bytes(proto), cut(load_graph(proto), options.outputs, options.head, options.input_shapes)
    del proto
    dtype = choose_dtype(options.dtype, calibration is not None and takes_images(graph))
    target = choose_target(options.target, dtype)
    session, data, judge = Session(graph), None, None
    if calibration is not None:
        data = load_data(graph, session, calibration, options.input_shapes, options.preprocessing, options.states)
        if method.needs_data or not budget:
            data.require(MIN_SAMPLES, "a lossy rewrite")
        judge = Judge(graph, session, data.fit, options.output_kinds, options.max_drift)
    feed = made_up_feed(graph, options.input_shapes, like=data.first if data else None)
    checks = data.fit[:_CHECKS] if data else made_up_feeds(graph, session, options.input_shapes, 2)
    original = look(graph, feed, target, options.selection)
    _check_globs(original, [*options.selection.skip, *options.selection.only])
    progress("reading", 1, 1)

    exact = ExactRewrites(session, checks)
    scene = exact.apply(original, [fold_batch_normalization])
    if not method.published:
        scene = exact.apply(scene, [remove_dead_channels, hoist_token_selection, split_low_rank])
        if target.name != "cpu" and (not budget or budget[0] == "latency"):  # these trade MACs for an NPU's time
            scene = exact.apply(scene, [pair_columns, rearrange_thin_convolutions])
    # The fold adds parameters, and whether it pays depends on the true lengths of the sequences.
    folds = [fold_query_key] if data and not method.published and options.size is None else []
    scene = exact.apply(scene, folds)
    outcome, compressor = Outcome(scene.graph, None), None
    if lossy and not _is_met(options, original, scene):
        whole, before = scene, dict(exact.done)
        scene = scene if method.published else exact.apply(scene, [unfuse_projections])
        tables = bool(budget and budget[0] == "size")
        survey = survey_of(scene, method, data.fit if data else [], judge, tables, options.seed, progress)
        compressor = Compressor(survey, method, judge, options.seed, progress)
        if budget:
            outcome = compressor.to_budget(*budget, original)
        elif judge and data:
            outcome = compressor.to_drift(judge, data)
        if outcome.plan is None:
            scene, outcome, exact.done = whole, Outcome(whole.graph, None), before
    final = scene.of(outcome.graph) if outcome.plan else scene
    if outcome.plan and folds:
        final = replace(exact, original=Session(final.graph)).apply(final, folds)

    progress("verifying", 0, 1)
    result, new, drifts, saved = _stored(final.graph, options, judge, data, checks, exact.notes)
    if (options.max_drift or not budget) and excess(drifts) > 1:
        worst = max(drifts, key=lambda drift: drift.upper / drift.limit)
        raise BudgetError(f"the drift of {worst.name!r} can be kept to {worst.upper:.3g}, but not to {worst.limit:.3g}")
    times = time_sessions([session, new], feed) if target.name == "cpu" else [None, None]
    progress("verifying", 1, 1)
    report = Report(
        target.name,
        dtype if target.name != "cpu" else "fp",
        method.name,
        totals(original, size, times[0]),
        totals(final, stored_bytes(result), times[1]),
        "measured" if target.name == "cpu" else "estimated",
        saved,
        data.count if data else 0,
        len(data.held_out) if data else 0,
        drifts,
        exact.done,
        describe_layers(scene, final.graph, outcome.plan, compressor.curves if compressor else None),
        describe_attention(scene),
        [*exact.notes, *_notes(data, lossy, compressor)],
    )
    return Result(result, report)


def _method(options: Options, has_data: bool) -> Method:
    one_of("--method", options.method, METHODS)
    method, budget = METHODS[options.method], options.budget
    if has_data or (method.name == "auto" and not budget):
        return method
    if method.needs_data:
        asked = f"--{budget[0]}" if budget else f"--method {method.name}"
        raise UsageError(f"{asked} loses accuracy, so it needs sample inputs: give --calib")
    if not budget or options.max_drift:
        raise UsageError(f"without --calib, --method {method.name} needs --flops, --size or --latency, and no more")
    return method


def _is_met(options: Options, original: Scene, scene: Scene) -> bool:
    """Whether the exact rewrites have already met the budget."""
    if not options.budget:
        return False
    name, share = options.budget
    now, whole = (budgets.spent(name, x, original.target) for x in (scene, original))
    return now <= share * whole and (whole > 0 or share == 1)


def _check_globs(scene: Scene, patterns: Sequence[str]) -> None:
    names = [x.name for group in (scene.layers, scene.frozen, scene.refusals, scene.ops) for x in group]
    for pattern in patterns:
        if not any(matches(name, pattern) for name in names):
            raise UsageError(f"no layer's name matches {pattern!r}: `hssvd-onnx inspect` lists them")


def _stored(
    graph: Graph, options: Options, judge: Judge | None, data: Dataset | None, checks: Sequence[Feed], notes: list[str]
) -> tuple[onnx.ModelProto, Session, list[OutputDrift], int]:
    """The model as it will be saved, a session on it, its drift, and the bytes that float16 saved."""

    def drifts_of(session: Session) -> list[OutputDrift]:
        return judge.measure(session, data.held_out, data.stream) if judge and data else []

    if options.weights == "fp16":
        if half := halved(graph, options.selection, checks, scales=options.size is None):
            drifts = drifts_of(session := Session(half))
            if excess(drifts) <= 1 or (options.budget and not options.max_drift):
                saved = sum(value.nbytes // 2 for name, value in graph.tensors.items() if name not in half.tensors)
                return half.to_model(), session, drifts, saved
        notes.append("the weights stay in float32, because float16 moved the outputs too far")
    session = Session(graph)
    return graph.to_model(), session, drifts_of(session), 0


def _notes(data: Dataset | None, lossy: bool, compressor: Compressor | None) -> list[str]:
    if not data and lossy:
        return ["accuracy was not checked on real data: give --calib to measure the drift"]
    if not data:
        return ["only exact rewrites were made: sample inputs (--calib) would let layers be factorized and narrowed"]
    failure = compressor.survey.statistics.no_gradients if compressor else ""
    return [f"went on without gradients, which costs some accuracy: {failure}"] if failure else []
