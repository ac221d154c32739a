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
from hssvd_onnx.passes.restructuring.base import LEAST_SAVING, Alternatives, Change, ProbedModel, RestructuringPass
from hssvd_onnx.passes.state import RewriteState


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
        layer, last = _stand_in(block), model.op(block.layers[-1])
        (regression,) = refit.regressions([layer])
        bias, fitted = regression.bias(layer.weight), regression.refine(layer.weight)
        before = [model.ops[node] for node in (*block.branch, block.sum)]
        pointwise = replace(
            last,
            inputs=last.outputs,
            input_positions=last.positions,
            kernel=layer.geometry.kernel,
            groups=1,
            residual=False,
        )
        options = (
            ("a residual block was dropped", replace(before[-1], fused=False), partial(_drop, block, bias)),
            (
                "a residual block became one layer",
                pointwise,
                partial(_replace, block, replace(layer, weight=fitted[0], bias=fitted[1])),
            ),
        )
        return [
            Change(
                axis=self.axis,
                description=description,
                layers=[layer.name for layer in block.layers],
                saving=saving,
                drift=float(model.trials.losses(model.edited(apply), block.input, model.trials.usual).mean()),
                apply=apply,
            )
            for description, after, apply in options
            if (saving := model.saving(before, [after])) >= LEAST_SAVING
        ]


def _stand_in(block: ResidualBlock) -> Layer:
    """A layer from the block's input to its sum, which starts as the identity."""
    last = block.layers[-1]
    node = Node.make("Conv" if last.is_conv else "MatMul", [block.input, ""], [block.sum.output], last.name)
    identity = np.eye(last.outputs, dtype=np.float32)
    return replace(
        last,
        nodes=(node,),
        geometry=last.geometry.along(()),
        groups=1,
        weight=identity,
        bias=None,
        shared=False,
        epilogue=Epilogue(),
        addend="",
    )


def _drop(block: ResidualBlock, bias: Array, model: ModelAnalysis) -> None:
    last = block.layers[-1]
    by_channel = bias.reshape(-1, *[1] * len(last.geometry.kernel)).astype(last.dtype)
    model.graph.emit("Add", [block.input, by_channel], f"{last.name}/bias", block.sum.output)


def _replace(block: ResidualBlock, layer: Layer, model: ModelAnalysis) -> None:
    with model.graph.rewriting([layer.name]):
        layer.rewrite(model.graph, [layer.factor])
