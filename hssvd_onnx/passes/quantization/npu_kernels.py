"""The int8 kernels of Rockchip's NPUs. All are static. Normalization, attention and recurrent cells stay in float16."""

import math

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import VIEWS
from hssvd_onnx.passes.quantization.kernels import Kernel, weightless_kernel

_COMPUTING = {
    *("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "Resize", "Pad", "BatchNormalization", "ReduceSum"),
    *("Relu", "Clip", "LeakyRelu", "PRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh"),
}
_COPYING = VIEWS | {"MaxPool", "Resize", "Split", "Slice", "Transpose", "DepthToSpace", "SpaceToDepth"}


def with_weights(model: ModelAnalysis, site: Site) -> Kernel | str:
    """The site's kernel, or why it has none. Its activation is fused, and only the result of that is rounded."""
    if not isinstance(site, Layer) or site.transposed or site.addend:
        return f"this {site.op} has no int8 form on the NPU"
    nodes, epilogue = site.nodes, site.epilogue
    if epilogue.activation and not epilogue.residual:
        nodes = (*site.nodes, *epilogue.nodes)
    elif (reader := model.graph.only_reader(site.output)) and reader.op == "HardSigmoid":
        nodes = (*nodes, reader)
    return Kernel(site.name, "static", nodes, (site.input,), (nodes[-1].output,), site)


def without_weights(model: ModelAnalysis, node: Node) -> Kernel | None:
    """A constant operand of arithmetic would be rounded too, which is only exact for a single number."""
    trace = model.trace
    if node.op in _COPYING and node.attributes.get("mode", "nearest") == "nearest":
        return weightless_kernel(model, node, copies=True)
    operands = node.reads if node.op in ("Add", "Mul", "Concat") else ()
    has_table = any(name not in trace.live and math.prod(trace.shapes[name]) > 1 for name in operands)
    return weightless_kernel(model, node, copies=False) if node.op in _COMPUTING and not has_table else None
