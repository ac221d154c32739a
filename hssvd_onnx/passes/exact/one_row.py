"""`Conv1d(x) → Conv2d(x as a map of one row)`, since onnxruntime has its blocked kernels only for maps.

Its other kernels fill their vectors with positions, of which one step of a streaming model has only a few.
"""

from functools import partial

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.targets.cpu import suits_one_row


class LiftConvolutions(ExactPass):
    """Run a convolution over a few positions of one axis as one over a map, on onnxruntime."""

    name = "lift_convolutions"

    def find(self, model: ModelAnalysis) -> Edits:
        maps: dict[str, str] = {}
        for layer in (x for x in model.layers if x.op == "Conv" and len(x.geometry.kernel) == 1):
            if (
                model.capabilities.is_this_machine
                and layer.dtype == np.float32
                and not layer.shared
                and suits_one_row(model.op(layer))
            ):
                yield Match([layer.name], partial(_lift, model.graph, layer, maps))
            else:
                yield Skip(layer.name, "it would be no faster")


def _lift(graph: Graph, layer: Layer, maps: dict[str, str]) -> None:
    """`maps` has the tensors that are there as maps already."""
    conv, get = layer.nodes[0], layer.nodes[0].attributes.get
    attributes = {key: [1, *get(key, ())] for key in ("kernel_shape", "strides", "dilations") if get(key)}
    if pads := get("pads"):
        attributes["pads"] = [0, pads[0], 0, pads[1]]
    source = maps.get(layer.input) or graph.on_axis("Unsqueeze", layer.input, 2, f"{layer.name}/Unsqueeze")
    weight = graph.store(f"{layer.name}.weight", np.asarray(graph.constant(conv.inputs[1]))[:, :, None])
    output, result = conv.output, graph.fresh(f"{conv.output}/map")
    activation = graph.only_reader(output)
    graph.remove(conv)
    graph.add(conv.edited([source, weight, *conv.inputs[2:]], [result], "", **attributes))
    if activation and activation.op in ("Relu", "LeakyRelu"):
        graph.remove(activation)
        output, result = activation.output, graph.add(activation.edited([result], [graph.fresh(result)])).output
    maps[graph.on_axis("Squeeze", result, 2, f"{layer.name}/Squeeze", output)] = result
