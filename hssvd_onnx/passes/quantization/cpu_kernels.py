"""The int8 kernels of onnxruntime: static for convolutions and what lies between them, and dynamic for the rest."""

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.graph.node import Node
from hssvd_onnx.passes.quantization.kernels import Kernel, weightless_kernel, with_relu

_COMPUTING = {"Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool"}
_COPYING = {"MaxPool", "Resize", "Split"}
_MOST = 63
"""x86 without VNNI adds pairs of products in 16 bits, which overflow with larger weights. Depthwise kernels don't."""


def with_weights(model: ModelAnalysis, site: Site) -> Kernel | str:
    """The site's kernel, or why it has none."""
    if isinstance(site, Layer):
        is_known = not (site.op == "ConvTranspose" or site.transposed or site.addend)
    else:
        is_known = site.op == "LSTM" and not site.nodes[0].attributes.get("layout")
    if not is_known:
        return f"onnxruntime has no int8 kernel for this {site.op}"
    if isinstance(site, Layer) and site.shared:
        return "its weight is shared"
    if not site.is_conv:
        return Kernel(site.name, "dynamic", site.nodes, site=site, most=_MOST)
    nodes, most = with_relu(model.graph, site.nodes), 127 if site.is_depthwise else _MOST
    return Kernel(site.name, "static", nodes, (site.input,), (nodes[-1].output,), site, most)


def without_weights(model: ModelAnalysis, node: Node) -> Kernel | None:
    copies = node.op in _COPYING and node.attributes.get("mode", "nearest") == "nearest"
    operands = node.inputs[:1] if copies else node.inputs
    are_maps = all(name in model.trace.live and len(model.trace.shapes.get(name, ())) > 2 for name in operands)
    return weightless_kernel(model, node, copies) if are_maps and (copies or node.op in _COMPUTING) else None
