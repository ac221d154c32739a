"""Cutting a graph at named tensors, or a YOLO detector at its raw head, in the layout of Rockchip's model zoo."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import ValueInfoProto, helper

from hssvd_onnx.analysis.layers import Layer, find_layers
from hssvd_onnx.arrays import Feed, Shape
from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import inferred_shapes, synthetic_feeds, trace

BINS = 16
"""YOLOv8 gives each side of a box as a distribution over this many distances."""


def cut(graph: Graph, outputs: Sequence[str], head: str, input_shapes: Mapping[str, Shape]) -> Graph:
    one_of("--head", head, ("keep", "raw"))
    if not outputs and head == "keep":
        return graph
    if outputs and head == "raw":
        raise UsageError("give --outputs or --head raw, not both")
    if unknown := [name for name in outputs if name not in graph.producers]:
        raise UsageError(f"--outputs names {unknown[0]!r}, which no node of the model writes")
    graph = graph.copy()
    if head == "raw":
        outputs = _raw_head(graph, trace(graph, synthetic_feeds(graph, Session(graph), input_shapes, 1)[0]).shapes)
    graph.outputs = list(dict.fromkeys(outputs))
    graph.prune()
    declared = {value.name: value for value in graph.shell.graph.output}
    graph.shell = copy.deepcopy(graph.shell)
    graph.shell.graph.ClearField("output")
    graph.shell.graph.output.extend(declared.get(name, ValueInfoProto(name=name)) for name in graph.outputs)
    graph.forget_shapes(graph.outputs)
    return graph


def declare_outputs(graph: Graph, feed: Feed) -> Graph:
    """Give the outputs of a cut their types and shapes, which takes inputs that the model runs on."""
    new = [value for value in graph.shell.graph.output if not value.HasField("type")]
    if new:
        seen, inferred = trace(graph, feed), inferred_shapes(graph, [value.name for value in new])
    for value in new:
        kind = helper.np_dtype_to_tensor_dtype(seen.dtypes[value.name])
        shape = [None if size == "?" else size for size in inferred[value.name] or ["?"] * len(seen.shapes[value.name])]
        value.CopyFrom(helper.make_tensor_value_info(value.name, kind, shape))
    return graph


def last_layers(graph: Graph) -> list[Layer]:
    """The layers after which there is only decoding. YOLOv8 decodes its distances with a fixed convolution."""
    layers = [layer for layer in find_layers(graph)[0] if not np.array_equal(layer.weight, [range(BINS)])]
    inner = set(graph.upstream(layer.input for layer in layers))
    return [layer for layer in layers if layer.nodes[0] not in inner]


def _raw_head(graph: Graph, shapes: Mapping[str, Shape]) -> list[str]:
    scales: dict[Shape, list[Layer]] = {}
    for layer in last_layers(graph):
        scales.setdefault(shapes[layer.output][2:], []).append(layer)
    ordered = [sorted(scales[grid], key=lambda x: x.outputs != 4 * BINS) for grid in sorted(scales, reverse=True)]
    is_v5 = all(len(pair) == 1 and pair[0].outputs % 3 == 0 and pair[0].outputs >= 18 for pair in ordered)
    is_v8 = all(len(pair) == 2 and pair[0].outputs == 4 * BINS for pair in ordered)
    if len(scales) < 2 or any(len(grid) != 2 for grid in scales) or not (is_v5 or is_v8):
        raise UsageError("--head raw found no YOLOv5, v8 or 11 detection head: name the tensors with --outputs")
    outputs = []
    for scale, layers in enumerate(ordered):
        scores = graph.emit(
            "Sigmoid", [layers[-1].output], "head/Sigmoid", graph.fresh(f"{'scores' if is_v8 else 'head'}{scale}")
        )
        if is_v5:
            outputs.append(scores)
            continue
        boxes = graph.emit("Identity", [layers[0].output], "head/Identity", graph.fresh(f"boxes{scale}"))
        if graph.opset >= 13:
            total = graph.emit("ReduceSum", [scores, np.array([1])], "head/ReduceSum")
        else:
            total = graph.emit("ReduceSum", [scores], "head/ReduceSum", axes=[1])
        bounds = [np.array(bound, layers[0].dtype) for bound in (0, 1)] if graph.opset >= 11 else []
        limits = {} if bounds else {"min": 0.0, "max": 1.0}
        outputs += [
            boxes,
            scores,
            graph.emit("Clip", [total, *bounds], "head/Clip", graph.fresh(f"score_sum{scale}"), **limits),
        ]
    return outputs
