"""`x + f(x) ≈ W x + b`, or `≈ x + b`: a residual block becomes one pointwise layer, or a bias."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.blocks import ResidualBlock, find_blocks
from hssvd_onnx.analysis.epilogue import Epilogue
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.restructuring.base import Alternatives, Change, ProbedModel, RestructuringPass
from hssvd_onnx.passes.state import RewriteState

_LEAST_SAVING = 0.01


class DropBlocks(RestructuringPass):
    """Drop a residual block, or replace it by one layer that is fitted to what it computed."""

    name, axis = "drop_blocks", "depth"

    def find(self, model: ProbedModel) -> Alternatives:
        refit = Refit(model, RewriteState.of(model.graph, model.sites), 0, hurried=True)
        for block in find_blocks(model):
            names = [layer.name for layer in block.layers]
            if not all(map(model.allows, names)) or block.layers[-1] not in model.sites:
                yield Skip(names[-1], "--skip or --only excludes a layer of its block")
            else:
                yield Match(names, partial(self._measure, model, block, refit))

    def _measure(self, model: ProbedModel, block: ResidualBlock, refit: Refit) -> Sequence[Change]:
        last = block.layers[-1]
        layer, op = _stand_in(last), model.op(last)
        before = [model.ops[node] for node in (*block.branch, block.sum)]
        pointwise = replace(op, inputs=op.outputs, input_positions=op.positions, kernel=layer.geometry.kernel)
        afters = replace(before[-1], fused=False), replace(pointwise, groups=1, residual=False)
        savings = [model.saving(before, [after]) for after in afters]
        if max(savings) < _LEAST_SAVING:
            return []
        (regression,) = refit.regressions([layer])
        edits = {
            "a residual block was dropped": partial(_drop, last.name, regression.bias(layer.weight)),
            "a residual block became one layer": partial(_replace, last.name, *regression.refine(layer.weight)),
        }
        return [
            Change(
                axis=self.axis,
                description=description,
                layers=[layer.name for layer in block.layers],
                saving=saving,
                drift=float(model.trials.losses(model.edited(apply), block.input, model.trials.usual).mean()),
                apply=apply,
            )
            for (description, apply), saving in zip(edits.items(), savings, strict=True)
            if saving >= _LEAST_SAVING
        ]


def _stand_in(last: Layer) -> Layer:
    """A layer from a block's input to its sum, which starts as the identity. `last` ends the block's branch."""
    source, total = last.epilogue.residual, last.epilogue.nodes[0].output
    return replace(
        last,
        nodes=(Node.make("Conv" if last.is_conv else "MatMul", [source, ""], [total], last.name),),
        geometry=last.geometry.along(()),
        groups=1,
        weight=np.eye(last.outputs, dtype=np.float32),
        bias=None,
        shared=False,
        epilogue=Epilogue(),
        addend="",
    )


def _drop(name: str, bias: Array, model: ModelAnalysis) -> None:
    """The block is looked up again, since merged tokens or a smaller map give it other tensors."""
    layer = _stand_in(model.layer(name))
    by_channel = bias.reshape(-1, *[1] * len(layer.geometry.kernel)).astype(layer.dtype)
    with model.graph.rewriting([name]):
        model.graph.emit("Add", [layer.input, by_channel], f"{name}/bias", layer.output)


def _replace(name: str, weight: Array, bias: Array, model: ModelAnalysis) -> None:
    layer = replace(_stand_in(model.layer(name)), weight=weight, bias=bias)
    with model.graph.rewriting([name]):
        layer.rewrite(model.graph, [layer.factor])
