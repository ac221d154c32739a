"""`optimize`: load → exact rewrites → compress → store → verify."""

from typing import Any, NamedTuple

import onnx

from hssvd_onnx.acceptance import Verdict
from hssvd_onnx.calibration.drift import excess
from hssvd_onnx.calibration.sources import Calibration
from hssvd_onnx.explanation import describe_attention, describe_layers, totals, trade_off
from hssvd_onnx.finetuning import train
from hssvd_onnx.graph.io import ModelSource, stored_bytes
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.job import Job
from hssvd_onnx.options import Options
from hssvd_onnx.passes.half import halved, is_halved
from hssvd_onnx.passes.scene import Scene
from hssvd_onnx.progress import Progress, silent
from hssvd_onnx.report import Report
from hssvd_onnx.targets.timing import time_sessions


class Result(NamedTuple):
    model: onnx.ModelProto
    report: Report


def optimize(
    model: ModelSource, calibration: Calibration = None, *, progress: Progress = silent, **options: Any
) -> Result:
    """Make a model smaller and faster. `options` are the fields of `Options`; `docs/api.md` describes them."""
    chosen = Options(**options)
    return run(Job(model, calibration, chosen, progress), chosen)


def run(job: Job, options: Options, strict: bool = True) -> Result:
    """`options` may differ from the job's in their budget. Unless `strict`, a model may be over its limits."""
    outcome, training = job.compress(options), None
    final, exact = job.finish(outcome)
    if outcome and options.training and job.judge and job.all_data:
        graph, training = train(job.original.graph, final, job.judge, job.all_data, options.training, job.progress)
        final = final.of(graph)
    job.progress("verifying", 0, 1)
    stored, verdict, notes = _stored(job, final, options)
    if strict:
        job.accept.require(verdict)
    target, measured = final.target, final.target.name == "cpu"
    times = (
        time_sessions([job.session, verdict.session], final.trace.feed, 0.4 if strict else 0.15)
        if measured
        else [None, None]
    )
    model = stored.to_model()
    job.progress("verifying", 1, 1)
    scene, curves = (job.compressor.survey, job.compressor.curves) if outcome else (job.scene, None)
    report = Report(
        target=target.name,
        dtype="fp" if measured else job.dtype,
        method=job.method.name,
        before=totals(job.original, job.bytes, times[0]),
        after=totals(final, stored_bytes(model), times[1]),
        time_is="measured" if measured else "estimated",
        float16_bytes_saved=sum(v.nbytes // 2 for name, v in final.graph.tensors.items() if name not in stored.tensors),
        samples=job.data.count if job.data else 0,
        held_out=len(job.data.held_out) if job.data else 0,
        outputs=verdict.drifts,
        exact=exact.done,
        layers=describe_layers(scene, final, outcome.plan if outcome else None, curves),
        attention=describe_attention(scene),
        notes=[*exact.notes, *notes, *_notes(job, options, outcome is not None, final, verdict)],
        training=training,
        score_before=job.accept.score,
        score_after=verdict.score,
        trade_off=trade_off(job.original, final, outcome, verdict.drifts) if outcome and strict else None,
    )
    return Result(model, report)


def _stored(job: Job, scene: Scene, options: Options) -> tuple[Graph, Verdict, list[str]]:
    """The graph as it will be saved."""
    if options.weights == "keep" and not is_halved(job.original.graph):
        return scene.graph, job.accept(scene.graph), []
    job.session.rest()  # loading float16 weights takes more than twice their float32 size
    half = halved(scene.graph, options.selection, job.checks, bool(job.data), scales=options.size is None)
    if half and (verdict := job.accept(half)).used <= 1:
        return half, verdict, []
    note = "the weights stay in float32, because float16 moved the outputs too far"
    return scene.graph, job.accept(scene.graph), [note]


def _notes(job: Job, options: Options, lossy: bool, final: Scene, verdict: Verdict) -> list[str]:
    failure = job.compressor.survey.statistics.no_gradients if lossy else ""
    notes = {
        "accuracy was not checked on real data: give --calib to measure the drift": lossy and not job.data,
        "only exact rewrites were made: sample inputs (--calib) would let layers be factorized and narrowed": not (
            lossy or job.data or job.method.published
        ),
        f"went on without gradients, which costs some accuracy: {failure}": failure,
        "the drift is over its limit: this method's paper trains afterwards, as --finetune does": (
            job.method.name not in ("svd", "balf")
            and job.method.published
            and excess(verdict.drifts) > 1
            and not options.training
        ),
        "second-level factors shrink this file only: weights are rebuilt at load, in memory and in an RKNN model": (
            lossy and final.graph.rebuilding
        ),
    }
    return [note for note, holds in notes.items() if holds]
