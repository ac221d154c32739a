"""`optimize`: load → exact rewrites → compress → store → verify."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import onnx

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.compression.gate import Verdict
from hssvd_onnx.compression.job import Job, reference_for
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.drift.results import excess, over_limit, worst
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.io import ModelSource, stored_bytes
from hssvd_onnx.options import OptimizeOptions
from hssvd_onnx.passes.float16 import has_float16_weights, with_float16_weights
from hssvd_onnx.reporting.build import describe_attention, describe_layers, totals, trade_off
from hssvd_onnx.reporting.schema import Report
from hssvd_onnx.system.progress import Progress, silent
from hssvd_onnx.targets.timing import time_graphs
from hssvd_onnx.training.entry import train

_ROUNDING_ADDS = 1.05
_MOST_NAMES = 6


class Result(NamedTuple):
    model: onnx.ModelProto
    report: Report


def optimize(
    model: ModelSource, calibration: Calibration = None, *, progress: Progress = silent, **options: Any
) -> Result:
    """Make a model smaller and faster. `options` are the fields of `OptimizeOptions`; `docs/api.md` describes them."""
    chosen = OptimizeOptions(**options)
    return run(Job(reference_for(model, calibration, chosen, progress), chosen, progress), chosen)


def run(job: Job, options: OptimizeOptions, strict: bool = True, room: float = 1) -> Result:
    """`options` may differ from the job's in their budget. Unless `strict`, a model may be over its limits.

    A search uses only the share `room` of the limits, which leaves the rest to a later step.
    """
    reference, outcome, training = job.reference, job.compress(options, room), None
    final, exact = job.finish(outcome)
    if outcome and options.training and job.evaluator and reference.all_data:
        graph, training = train(
            reference.graph, final, job.evaluator, reference.all_data, options.training, job.progress
        )
        final = final.of(graph)
    job.progress("verifying", 0, 1)
    stored, verdict, notes = _stored(job, final, options)
    if strict:
        job.gate.require(verdict)
    target, measured = final.target, final.capabilities.is_this_machine
    reference.session.rest()
    times = (
        time_graphs([reference.graph, stored], final.trace.feed, 0.4 if strict else 0.15) if measured else [None] * 2
    )
    model = stored.to_model()
    job.progress("verifying", 1, 1)
    analysis, curves = (job.search.calibrated, job.search.curves) if outcome else (job.analysis, None)
    notes = [*exact.notes, *notes, *_notes(job, options, outcome is not None, final, stored, verdict)]
    if strict and excess(verdict.drifts) > 1:
        notes.append(over_limit(verdict.drifts))
    report = Report(
        target=target.name,
        dtype="fp" if measured else job.dtype,
        method=job.method.name,
        before=totals(job.original, reference.bytes, times[0]),
        after=totals(final, stored_bytes(model), times[1]),
        time_is="measured" if measured else "estimated",
        float16_bytes_saved=sum(v.nbytes // 2 for name, v in final.graph.tensors.items() if name not in stored.tensors),
        samples=job.data.count if job.data else 0,
        held_out=len(job.data.held_out) if job.data else 0,
        outputs=verdict.drifts,
        exact=exact.done,
        layers=describe_layers(analysis, final, outcome.plan if outcome else None, curves),
        attention=describe_attention(analysis),
        notes=notes,
        training=training,
        score_before=job.gate.score,
        score_after=verdict.score,
        trade_off=trade_off(job.original, final, outcome, verdict.drifts) if outcome and strict else None,
    )
    return Result(model, report)


def _stored(job: Job, analysis: ModelAnalysis, options: OptimizeOptions) -> tuple[Graph, Verdict, list[str]]:
    """The graph as it will be saved."""
    if options.weights == "keep" and not has_float16_weights(job.original.graph):
        return analysis.graph, job.gate(analysis.graph), []
    job.reference.session.rest()  # loading float16 weights takes more than twice their float32 size
    half = with_float16_weights(
        analysis.graph, options.selection, job.reference.checks, bool(job.data), scales=options.size is None
    )
    if half and (verdict := job.gate(half)).limit_ratio <= 1:
        return half, verdict, []
    full = job.gate(analysis.graph)
    if (
        half and full.limit_ratio > 1 and verdict.limit_ratio <= _ROUNDING_ADDS * full.limit_ratio
    ):  # it is over for its ranks
        return half, verdict, []
    return analysis.graph, full, ["the weights stay in float32, because float16 moved the outputs too far"]


def _notes(
    job: Job, options: OptimizeOptions, lossy: bool, final: ModelAnalysis, stored: Graph, verdict: Verdict
) -> Iterator[str]:
    if lossy and not job.data:
        yield "accuracy was not checked on real data: give --calib to measure the drift"
    if not (lossy or job.data or job.method.published):
        yield "only exact rewrites were made: sample inputs (--calib) would let layers be factorized and narrowed"
    if lossy and (failure := job.search.calibrated.statistics.no_gradients):
        yield f"went on without gradients, which costs some accuracy: {failure}"
    if lossy and final.graph.rebuilding:
        yield "second-level factors shrink this file only: weights are rebuilt at load, in memory and in an RKNN model"
    if lost := [x.name for x in job.reference.graph.defaults if x.name not in stored.tensors]:
        others = f" and {len(lost) - _MOST_NAMES} more" if len(lost) > _MOST_NAMES else ""
        yield f"these inputs with a stored default can no longer be fed: {', '.join(lost[:_MOST_NAMES])}{others}"
    if options.training and not lossy:
        yield "nothing was trained, since the model is exact"
    if job.forgone:
        yield f"the model is exact, since a lossy one within the limit was only {job.forgone:.2f} times as fast"
    for name in job.evaluator.thin if job.evaluator else ():
        yield (
            f"few held-out samples show the rare events in {name!r}, so its log-odds are held to a strict limit: "
            "more samples of those events would allow a smaller model"
        )
    if job.searches and verdict.drifts and (over := worst(verdict.drifts)).limited_by and over.upper > over.limit / 2:
        yield (
            f"{over.name!r} is also held to the limit for {over.limited_by}, which it might be: "
            "if it isn't, --output-kind allows a smaller model"
        )
    if (
        excess(verdict.drifts) > 1
        and job.method.published
        and job.method.name not in ("svd", "balf")
        and not options.training
    ):
        yield "this method's paper trains afterwards, as --finetune does"
