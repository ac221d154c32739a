"""`silu(z) ≈ max(a·z + b, c)`: `a` and `b` go into the layer's weight and bias, and the rest is a Clip."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import Activations
from hssvd_onnx.calibration.statistics import draw
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.hinge import Hinge, fit_hinge
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.restructuring.base import LEAST_SAVING, Alternatives, Change, ProbedModel, RestructuringPass
from hssvd_onnx.targets.base import Op

_NAMES = {"silu": "SiLU", "hardswish": "HardSwish", "gelu": "GELU", "mish": "Mish"}
_SAMPLES, _ROWS = 32, 4096


class CheapenActivations(RestructuringPass):
    """Replace SiLU, HardSwish, GELU and Mish by a fitted Clip, where the target pays for the difference."""

    name, axis = "cheapen_activations", "activations"

    def find(self, model: ProbedModel) -> Alternatives:
        cache = model.activations(model.graph)
        for layer in model.sites:
            if not isinstance(layer, Layer) or layer.epilogue.activation not in _NAMES:
                continue
            before = [model.op(layer), *(model.ops[node] for node in layer.epilogue.nodes)]
            if layer.epilogue.residual or layer.addend or layer.shared:
                yield Skip(layer.name, "its activation follows a sum, or its weight is shared")
            elif (saving := model.saving(before, _with_clip(before))) < LEAST_SAVING:
                yield Skip(layer.name, "a Clip would save next to nothing")
            else:
                yield Match([layer.name], partial(self._measure, model, layer, cache, saving))

    def _measure(self, model: ProbedModel, layer: Layer, cache: Activations, saving: float) -> Sequence[Change]:
        hinge, line = fit_hinge(*_rows(model, layer, cache)), model.graph.fresh(f"{layer.output}/line")
        apply = partial(_swap, layer.name, hinge, line)
        change = Change(
            axis=self.axis,
            description=f"{_NAMES[layer.epilogue.activation]} became a Clip",
            layers=[layer.name],
            saving=saving,
            drift=float(model.trials.losses(model.edited(apply), layer.input, model.trials.usual).mean()),
            apply=apply,
            mirror=partial(_mirror, layer, hinge, line),
        )
        return [change]


def _with_clip(ops: Sequence[Op]) -> list[Op]:
    return [replace(ops[0], activation="clip"), replace(ops[-1], op_type="Clip")]


def _rows(model: ProbedModel, layer: Layer, cache: Activations) -> tuple[Array, Array, Array]:
    """What the activation reads and writes at some positions, and how much those matter."""
    names, statistics = [layer.output, layer.epilogue.nodes[-1].output], model.statistics.layers[layer.name]
    cache.advance(names, _SAMPLES)
    rows, rng = [], np.random.default_rng(0)
    for index, state in enumerate(cache.states):
        shares = statistics.weights(index, model.samples[index], layer, state[layer.output].shape, model.padding)
        at, weights = draw(shares, _ROWS // len(cache.states), rng)
        rows.append((*(layer.rows(state[name], at) for name in names), weights))
    inputs, outputs, weights = map(np.concatenate, zip(*rows, strict=True))
    return inputs, outputs, weights


def _swap(name: str, hinge: Hinge, line: str, model: ModelAnalysis) -> None:
    """The layer's result is no longer what it was, so it takes the new name `line`."""
    graph, layer = model.graph, model.layer(name)
    bias = hinge.offset + hinge.slope * (0 if layer.bias is None else layer.bias)
    renamed = replace(layer, nodes=(*layer.nodes[:-1], layer.nodes[-1].edited(outputs=[line])))
    with graph.rewriting([name]):
        renamed.rewrite(graph, [Factor(hinge.slope[:, None] * layer.weight, layer.geometry.axes, bias)])
        output, bounds = layer.epilogue.nodes[-1].output, (hinge.floor, float(np.finfo(np.float16).max))
        if graph.opset < 11:
            graph.emit("Clip", [line], f"{name}/clip", output, min=bounds[0], max=bounds[1])
        else:
            graph.emit("Clip", [line, *(np.array(x, layer.dtype) for x in bounds)], f"{name}/clip", output)


def _mirror(layer: Layer, hinge: Hinge, line: str, graph: Graph) -> None:
    """The activation reads `((a·z + b) − b) / a`."""
    shape, readers = (-1, *[1] * len(layer.geometry.kernel)), graph.readers(layer.output)
    slope, offset = (x.reshape(shape).astype(layer.dtype) for x in (hinge.slope, hinge.offset))
    graph.emit("Add", [graph.emit("Mul", [layer.output, slope], f"{line}/slope"), offset], f"{line}/offset", line)
    restored = graph.emit("Div", [graph.emit("Sub", [line, offset], f"{line}/less"), slope], f"{line}/restored")
    graph.rewire(readers, layer.output, restored)
