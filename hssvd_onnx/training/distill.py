"""Distilling one graph into another, whose shapes stay as they are."""

import hashlib
import time
from pathlib import Path

import numpy as np
import torch

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.quantized import quantized_nodes
from hssvd_onnx.calibration.sequences import is_recordable
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.rounding import Run, relative_change
from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.interpreter.network import Network, array
from hssvd_onnx.options import ChangeOptions
from hssvd_onnx.system.threads import parallel
from hssvd_onnx.training.batches import DistillationData
from hssvd_onnx.training.labels import Supervision
from hssvd_onnx.training.output_rounding import without_output_rounding
from hssvd_onnx.training.report import Trained, TrainingReport
from hssvd_onnx.training.sequences import SequenceData
from hssvd_onnx.training.trainer import Trainer
from hssvd_onnx.training.weights import trainable

_FAITHFUL, _FAITHFUL_IN_INT8 = 0.02, 0.3
"""How far PyTorch may be from onnxruntime. In int8, one value that rounds the other way changes all later rounding."""


def distill(
    original: Graph,
    student: ModelAnalysis,
    evaluator: DriftEvaluator,
    data: Dataset,
    how: ChangeOptions,
    seconds: float,
) -> Trained:
    """The trained graph, or the student's own if training didn't improve it on onnxruntime."""
    start, graph = time.monotonic(), student.graph
    if not (names := trainable(graph, student.trace, student.allows)):
        raise ModelError("the model has no weights to train")
    how.progress("preparing to train", 0, 1)
    labels = None if how.labels is None else Supervision(how.labels, evaluator, data)
    distillation = (
        SequenceData(original, graph, evaluator, data)
        if is_recordable(student, evaluator)
        else DistillationData(original, graph, student.trace, evaluator, data, labels)
    )
    unrounded, is_quantized = without_output_rounding(graph), bool(quantized_nodes(graph))
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    network = Network(unrounded, names, student.trace.dtypes, device)
    trainer = Trainer(network, distillation, float(sum(op.macs for op in student.ops.values())))
    _check_faithful(trainer, distillation.runner(unrounded), _FAITHFUL_IN_INT8 if is_quantized else _FAITHFUL)
    path = _checkpoint(how, original, graph, data, labels)
    resumed = bool(path and path.exists())

    def scores(candidate: Graph) -> list[float]:
        """The loss, and without labels also the drift, since those are what was asked to fall."""
        session = evaluator.open(candidate)
        smooth = distillation.runner(without_output_rounding(candidate)) if is_quantized or data.stream else session
        losses = parallel(lambda batch: batch.count * distillation.loss(batch, smooth(batch.feed)), trainer.validation)
        loss = sum(losses) / sum(batch.count for batch in trainer.validation)
        if labels:
            return [loss]
        if data.stream:
            drifts = evaluator.measure(session)
        else:
            drifts = evaluator.compare(parallel(lambda x: [(x.feed, x.answers, session(x.feed))], trainer.validation))
        return [loss, sum(drift.drift / drift.limit for drift in drifts)]

    before = scores(graph)
    checkpoint = trainer.train(start + seconds, how.seed, path, how.progress)
    trained = graph.copy()
    for name, best in zip(names, checkpoint.best, strict=True):
        trained.tensors[name] = array(network.as_stored(name, network.tensor(best))).astype(graph.tensors[name].dtype)
    after = scores(trained)
    improved = bool(after[0] < before[0] and np.less_equal(after, before).all())
    report = TrainingReport(
        improved,
        before[0],
        after[0] if improved else before[0],
        int(checkpoint.steps),
        round(time.monotonic() - start, 1),
        resumed,
        network.device.type,
        sorted(network.barriers),
    )
    return Trained(trained if improved else graph, report, [path] if path else [])


def _check_faithful(trainer: Trainer, session: Run, tolerance: float) -> None:
    batch = trainer.validation[0]
    try:
        outputs = trainer.outputs(batch)
    except (RuntimeError, TypeError, IndexError) as error:
        raise ModelError(f"the model can't be trained, since PyTorch can't run it: {one_line(error)}") from error
    if relative_change(session, lambda _: outputs, [batch.feed]) > tolerance:
        raise ModelError("the model can't be trained, since PyTorch and onnxruntime disagree on its outputs")


def _checkpoint(
    how: ChangeOptions, original: Graph, graph: Graph, data: Dataset, labels: Supervision | None
) -> Path | None:
    """Its name holds a hash of the job, so that no other job takes it up or overwrites it."""
    if how.checkpoint is None:
        return None
    job = original.digest(), graph.digest(), data.digest, labels and labels.digest, list(how.skip), list(how.only)
    return Path(f"{how.checkpoint}.{hashlib.sha256(repr(job).encode()).hexdigest()[:12]}.checkpoint")
