"""`Split(f(W x)) = f(W₁ x), f(W₂ x)` and `W · Concat(a, b) = W₁ a + W₂ b`: an NPU copies a map for either node."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.targets.base import Op

_AFTER_A_SUM = "", "relu", "clip", "leaky"
"""The activations that a layer still fuses once it also adds a tensor."""


class RemoveSplitConcat(ExactPass):
    """Divide a convolution where its result is split or its input is joined, if that is faster than the copy."""

    name = "remove_split_concat"

    def find(self, model: ModelAnalysis) -> Edits:
        graph, shapes = model.graph, model.trace.shapes
        for layer in model.layers:
            if layer.op != "Conv" or layer.groups > 1 or layer.shared or layer.epilogue.residual:
                continue
            op, epilogue = model.op(layer), layer.epilogue
            split, concat = (
                graph.only_reader((layer.nodes + epilogue.nodes)[-1].output),
                graph.producers.get(layer.input),
            )
            is_uniform = all(
                np.prod(shapes[x]) == 1 for node in epilogue.nodes for x in node.reads if graph.is_constant(x)
            )
            if split and _is_on_channels(model, split, "Split") and is_uniform:
                widths = [shapes[name][1] for name in split.outputs]
                parts = [replace(op, outputs=width) for width in widths]
                copy, apply = split, partial(_divide_outputs, graph, layer, split, widths)
            elif concat and _is_on_channels(model, concat, "Concat") and graph.only_reader(layer.input):
                if epilogue.activation not in _AFTER_A_SUM:
                    yield Skip(layer.name, "its activation wouldn't fuse with a sum")
                    continue
                widths = [shapes[name][1] for name in concat.inputs]
                parts = [replace(op, inputs=width, residual=index > 0) for index, width in enumerate(widths)]
                copy, apply = concat, partial(_divide_inputs, graph, layer, concat, widths)
            else:
                continue
            if _time(model, parts) < _time(model, [op, model.ops[copy]]):
                yield Match([layer.name], apply)
            else:
                yield Skip(layer.name, f"the {copy.op} takes less time than more layers would")


def _is_on_channels(model: ModelAnalysis, node: Node, op: str) -> bool:
    shapes, maps = model.trace.shapes, (*node.outputs, *(node.inputs if op == "Concat" else ()))
    if node.op != op or node not in model.ops or len(maps) < 2 + (op == "Concat"):
        return False
    if not all(name in shapes and name in model.trace.live for name in maps):
        return False
    return bool(node.attributes.get("axis", 0) % len(shapes[node.output]) == 1)


def _time(model: ModelAnalysis, ops: Sequence[Op]) -> float:
    return float(sum(map(model.target.time, ops)))


def _divide_outputs(graph: Graph, layer: Layer, split: Node, widths: Sequence[int]) -> None:
    graph.remove(split)
    for output, rows in zip(split.outputs, np.split(np.arange(layer.outputs), np.cumsum(widths)[:-1]), strict=True):
        factor = Factor(layer.weight[rows], layer.geometry.axes, None if layer.bias is None else layer.bias[rows])
        names = {layer.output: layer.emit(graph, factor, layer.input, f"{layer.name}/part", last=False)}
        for node in graph.upstream([split.inputs[0]], [layer.output]):
            if node in layer.epilogue.nodes:
                inputs = [names.get(name, name) for name in node.inputs]
                names[node.output] = graph.emit(node.op, inputs, node.name, **node.attributes)
        last = graph.producers[names[split.inputs[0]]]
        graph.remove(last)
        graph.add(last.edited(outputs=[output]))


def _divide_inputs(graph: Graph, layer: Layer, concat: Node, widths: Sequence[int]) -> None:
    by_channel, total = layer.weight.reshape(layer.outputs, layer.geometry.taps, -1), ""
    for index, weight in enumerate(np.split(by_channel, np.cumsum(widths)[:-1], 2)):
        factor = Factor(weight.reshape(layer.outputs, -1), layer.geometry.axes, None if index else layer.bias)
        part = layer.emit(graph, factor, concat.inputs[index], f"{layer.name}/part", last=False)
        output = layer.output if index == len(widths) - 1 else ""
        total = graph.emit("Add", [part, total], f"{layer.name}/sum", output) if total else part
