"""Inferring what each output is, from the graph that makes it and the values it takes."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from hssvd_onnx.arrays import Array, Feed, Shape
from hssvd_onnx.calibration.detectors import Detections, Distances, box_layout, by_anchor
from hssvd_onnx.calibration.images import channel_axis
from hssvd_onnx.calibration.measures import Classes, Features, Labels, Measure, Scores, Values, are_probabilities
from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.graph.heads import BINS
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.graph.node import Node

KINDS = ("logits", "probabilities", "scores", "detections", "distances", "features", "values", "labels")
_TRANSPARENT = {"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Gather", "Slice"}
_FEATURE_NAME = re.compile("embed|feat|hidden|pool|state|present|cache", re.IGNORECASE)


def choose_measures(graph: Graph, examples: Sequence[Feed], kinds: Mapping[str, str]) -> list[Measure]:
    """A measure for each output. `kinds` overrides the inference."""
    for name, kind in kinds.items():
        if name not in graph.outputs:
            raise UsageError(f"--output-kind names {name!r}, but the model's outputs are {graph.outputs}")
        one_of("an output's kind", kind, KINDS)
    return [_measure(graph, name, examples, kinds.get(name)) for name in examples[0]]


def _measure(graph: Graph, name: str, examples: Sequence[Feed], given: str | None) -> Measure:
    values = [example[name] for example in examples]
    first, source = values[0], _source(graph, name)
    axis = _channel_axis(graph, name, first.shape)
    sums = [a for a in (-1, 1, 0) if first.ndim > max(a, 0) and np.allclose(first.sum(a), 1, atol=1e-2)]
    scores = _paired_scores(name, examples[0])
    kind = given or _infer(graph, name, values, axis, bool(sums), bool(scores))
    if kind == "labels":
        return Labels(name)
    if kind == "scores" and are_probabilities(first):
        return Scores(name, values)
    if kind == "probabilities" and sums:
        return Classes(name, values, sums[0], kind, guessed=False)
    if kind == "logits" and first.ndim and first.shape[axis] > 1:
        return Classes(name, values, axis, kind, guessed=not given and not (source and source.op == "LogSoftmax"))
    if kind == "detections" and (layout := box_layout(first)):
        return Detections(name, values, layout)
    if kind == "distances" and scores:
        return Distances(name, scores, [example[scores] for example in examples])
    if kind in ("features", "values"):
        return (Features if kind == "features" else Values)(name, values, axis)
    raise UsageError(f"the output {name!r}, of shape {first.shape}, doesn't hold {kind}")


def _infer(graph: Graph, name: str, values: Sequence[Array], axis: int, sums: bool, paired: bool) -> str:
    first, source = values[0], _source(graph, name)
    op = source.op if source else ""
    if first.dtype.kind != "f":
        return "labels"
    if op == "Softmax" and sums:
        return "probabilities"
    if op in ("Sigmoid", "Clip") and all(map(are_probabilities, values)) and _follows_sigmoid(graph, name):
        # Class scores are near zero in the background, where a YOLOv5 head's box offsets are near a half.
        boxes = first.ndim == 4 and box_layout(first) and np.median(by_anchor(first, 1)[..., :4]) > 0.2
        return "detections" if boxes and np.median(by_anchor(first, 1)[..., 4]) < 0.05 else "scores"
    if is_decoded(graph, name, first.shape):  # with masks or keypoints too, each column is held to its own scale
        return "detections" if all(map(box_layout, values)) else "values"
    if paired:
        return "distances"
    width = first.shape[axis] if first.ndim else 1
    if width == 1 or len({value.shape[axis] for value in values}) > 1:
        return "values"
    if op == "LogSoftmax" or "logit" in name.lower():
        return "logits"
    if _FEATURE_NAME.search(name):
        return "features"
    if first.ndim <= 2 or (op in ("Add", "MatMul", "Gemm") and width > 4096):
        return "logits" if op in ("Add", "MatMul", "Gemm", "Conv", "GlobalAveragePool", "ReduceMean") else "features"
    return "values" if width <= 16 else "features"


def _source(graph: Graph, name: str) -> Node | None:
    node = graph.producers.get(name)
    while node and node.op in _TRANSPARENT:
        node = graph.producers.get(node.inputs[0])
    return node


def is_decoded(graph: Graph, name: str, shape: Shape) -> bool:
    """Whether an output joins probabilities to other things, as a detector's does."""
    source = _source(graph, name)
    return len(shape) == 3 and source is not None and source.op == "Concat" and _follows_sigmoid(graph, name)


def _channel_axis(graph: Graph, name: str, shape: Shape) -> int:
    if len(shape) > 3:
        return -1 if shape[1] == shape[2] != shape[-1] or channel_axis(shape) == 3 else 1
    if is_decoded(graph, name, shape):
        return 1 if shape[1] < shape[2] else -1
    node = graph.producers.get(name)
    return 1 if node and node.op in ("Conv", "ConvTranspose") else -1


def _follows_sigmoid(graph: Graph, name: str) -> bool:
    """Whether a `Sigmoid` lies between an output and the last layers."""
    products = {node.output for node in graph.producers.values() if node.op in ("Conv", "Gemm", "MatMul")}
    return any(node.op == "Sigmoid" for node in graph.upstream([name], products))


def _paired_scores(name: str, outputs: Feed) -> str:
    """The class scores that follow a raw head's box distances, on the same grid."""
    value, later = outputs[name], list(outputs)[list(outputs).index(name) + 1 :]
    if value.ndim != 4 or value.shape[1] != 4 * BINS or not later or are_probabilities(value):
        return ""
    return later[0] if outputs[later[0]].shape[2:] == value.shape[2:] and are_probabilities(outputs[later[0]]) else ""
