"""Where the held-out samples show too little of an output, the tensors that come before it are judged as well."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from hssvd_onnx.analysis.outputs import softmax_axis
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.drift.bounds import by_group
from hssvd_onnx.drift.events import FIRES, Events, Margins, Scores
from hssvd_onnx.drift.metrics import EVIDENCE, FEW_COLUMNS, DriftMetric, Values
from hssvd_onnx.drift.output_kinds import Reading, classes, infer
from hssvd_onnx.drift.traits import OutputTraits
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import DECIDING, SQUASHING


def thin_outputs(readings: Sequence[Reading], held_out: Iterable[Sequence[Feed]], groups: Array) -> dict[str, bool]:
    """The outputs with rare events that few groups show, and whether that is so of all their events or only of some.

    `held_out` has the original's outputs at each step of each sample.
    """
    counted = [(reading.traits.name, metric) for reading in readings for metric in _counted(reading)]
    if not counted:
        return {}
    fired = [
        [np.max([m.peaks(step) for step in steps], 0)[m.watched] > FIRES for _, m in counted] for steps in held_out
    ]
    thin: dict[str, bool] = {}
    for (name, _), samples in zip(counted, zip(*fired, strict=True), strict=True):
        shown = by_group(np.array(samples), groups) > 0
        needed, counts = min(EVIDENCE, len(shown) / 2), shown.sum(0)
        is_unseen = bool(shown.any(1).sum() < needed)
        if is_unseen or (len(counts) <= FEW_COLUMNS and counts.min() < min(needed, len(shown) / FEW_COLUMNS)):
            thin[name] = thin.get(name, False) or is_unseen
    return thin


def _counted(reading: Reading) -> list[Events]:
    """A column that never wins is nothing rare in what is probably a regression."""
    events = [metric for metric in reading.all if isinstance(metric, Events) and metric.steering]
    return [x for x in events if x.watched.any() and not (x in reading.doubts and _competes(x))]


def _competes(metric: DriftMetric) -> bool:
    return isinstance(metric, Scores) and metric.link.function == "softmax"


def hiding_nodes(graph: Graph, output: OutputTraits, is_thin: bool) -> list[Node]:
    """The nodes whose inputs are judged too: a decision hides how near it was, and a sigmoid how far."""
    ops = DECIDING if output.is_discrete else SQUASHING if is_thin else set()
    return [node for node in output.sources if node.op in ops and node.inputs[0] in graph.producers]


def further_metrics(
    graph: Graph, reading: Reading, is_thin: bool, traits: Callable[[str], OutputTraits]
) -> list[DriftMetric]:
    x, metrics = reading.traits, list[DriftMetric]()
    for node in hiding_nodes(graph, x, is_thin):
        before = traits(node.inputs[0])
        if node.op in SQUASHING:
            axis = softmax_axis(graph, node) if node.op == "Softmax" else before.axis
            metrics.append(Margins(before.name, before.values, axis, node.op == "Softmax"))
        elif not before.is_discrete:
            metrics += classes(before) if node.op.startswith("Arg") and before.width > 1 else infer(before).all
    if not is_thin or metrics:
        return metrics
    if x.is_bounded:  # its logits are out of reach, as inside an If, so even its tiny scores must stay as they are
        return [Values(x.name, x.values, x.axis)]
    return [Margins(x.name, x.values, x.axis, any(map(_competes, _counted(reading))))]
