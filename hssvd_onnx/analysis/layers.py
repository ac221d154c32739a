"""Conv, ConvTranspose, Gemm and MatMul nodes with constant weights, as one thing: `y = W · patch(x) + b`."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from hssvd_onnx.analysis.epilogue import Epilogue, find_epilogue
from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Shape
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node, nested
from hssvd_onnx.graph.operators import (
    PRODUCTS,
    RECURRENT,
    holds_layers,
)
from hssvd_onnx.linalg.moments import WIDEST

_QUANTIZED = "it is quantized"
_INSIDE_ANY = "it is inside the subgraph of {}"
_INSIDE = {
    "If": "it is in a branch of the If {} that too few samples reach, or that only some can run",
    "Loop": "it is inside the Loop {}, which is not a plain LSTM or GRU",
    "Scan": "it is inside the Scan {}",
}
_UNSUPPORTED = {
    "Einsum": "Einsum is not factorized",
    "RNN": "RNN is not factorized",
    **dict.fromkeys(("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul"), _QUANTIZED),
    "com.microsoft.MatMulNBits": _QUANTIZED,
    "com.microsoft.FusedConv": "it is fused for onnxruntime: optimize the model as it was exported",
    "com.microsoft.FusedGemm": "it is fused for onnxruntime: optimize the model as it was exported",
}


@dataclass(frozen=True)
class Factor:
    """One product of a chain. Columns run over the kernel's axes, last first, and then over a group's channels."""

    matrix: Array
    axes: Shape = ()
    """The spatial axes whose kernel, stride and padding this factor takes over from its layer."""
    bias: Array | None = None
    source: str = ""
    """A tensor of the graph to use in place of storing the matrix, with a kernel's columns in ONNX's order."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer(Site):
    """A product with a weight. Its `nodes` are the product, and its bias `Add` if that is a node of its own."""

    weight: Array
    """float32 `[outputs, taps · inputs / groups]`, laid out as a `Factor`."""
    bias: Array | None
    shared: bool
    """Whether something else reads its weight."""
    epilogue: Epilogue = field(default_factory=Epilogue)
    addend: str = ""
    """A Gemm's third input, where that is more than a bias."""

    @property
    def outputs(self) -> int:
        return len(self.weight)

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[1]) // self.geometry.taps * self.groups

    @property
    def is_separate(self) -> bool:
        """Whether it can't be narrowed or joined with others."""
        return self.shared or self.is_wide

    @property
    def factor(self) -> Factor:
        return Factor(self.weight, self.geometry.axes, self.bias)

    def respond(self, patch: Array) -> Array:
        """The outputs when every group reads this patch."""
        return np.asarray(self.weight @ patch + (0 if self.bias is None else self.bias))

    def rewrite(self, graph: Graph, chain: Sequence[Factor], source: str = "") -> None:
        """Compute the output by a chain of factors, from `source` if the start of the chain is already there."""
        for index, factor in enumerate(chain, 2 if source else 1):
            last = factor is chain[-1]
            stem = self.name if last and index == 1 else f"{self.name}/factor{index}"
            source = self.emit(graph, factor, source or self.input, stem, last)

    def emit(self, graph: Graph, factor: Factor, source: str, stem: str, last: bool) -> str:
        """Add the nodes of one factor. The last one inherits the names and metadata of the layer's own nodes."""
        product, bias = self.nodes[0], factor.bias
        attributes: dict[str, Any] = {}
        weight, op = factor.matrix, self.op
        if self.is_conv:
            geometry = self.geometry.along(factor.axes)
            op = "ConvTranspose" if geometry.extra else "Conv"
            weight, attributes = geometry.to_onnx(weight), geometry.attributes() | {"group": self.groups}
        elif self.op == "Gemm":
            flipped = self.transposed and source == self.input
            attributes = {"transB": 1, "transA": 1 if flipped else None, "alpha": None, "beta": None}
            if bias is None and graph.opset < 11:
                bias = np.zeros(len(weight))
        else:
            weight = weight.T
        if not factor.source:
            stored = graph.store(f"{stem}.weight", weight.astype(self.dtype))
        elif self.op == "MatMul":
            stored = graph.emit("Transpose", [factor.source], f"{stem}.weight", perm=[1, 0])
        else:
            stored = graph.emit("Reshape", [factor.source, np.array(weight.shape)], f"{stem}.weight")
        inputs = [source, stored]
        biases = [] if bias is None else [graph.store(f"{stem}.bias", bias.astype(self.dtype))]
        output = self.output if last else graph.fresh(f"{stem}_out")
        if self.op != "MatMul" and not (last and self.addend):
            inputs, biases = inputs + biases, []
        elif last and self.addend:
            inputs.append(self.addend)
            attributes["beta"] = product.attributes.get("beta")
        result = graph.fresh(f"{stem}_product") if biases else output
        if last:
            graph.add(product.edited(inputs, [result], op, **attributes))
        else:
            graph.add(Node.make(op, inputs, [result], graph.fresh(stem), **attributes))
        if biases and last and len(self.nodes) > 1:
            graph.add(self.nodes[1].edited([result, *biases]))
        elif biases:
            graph.emit("Add", [result, *biases], f"{stem}/bias", output)
        return output


@dataclass(frozen=True)
class Refusal:
    """A product that no form applies to."""

    name: str
    op: str
    reason: str


def find_layers(graph: Graph) -> tuple[list[Layer], list[Refusal]]:
    """Every product with a weight, in graph order: as a layer, or with the reason why it can't be one."""
    layers, refusals = [], []
    nodes = graph.nodes
    functions = {f"{function.domain}.{function.name}" for function in graph.shell.functions if holds_layers(function)}
    uses = Counter(node.name for node in nodes)
    for node in nodes:
        name = node.name if uses[node.name] == 1 else node.output
        if name != node.name and uses[name] == 1:  # another node has the name of this one's output
            name = f"{node.name}/{name}"
        found = _match(graph, node, name) if node.op in PRODUCTS else _UNSUPPORTED.get(node.op)
        if isinstance(found, Layer):
            layers.append(found)
        elif found:
            refusals.append(Refusal(name, node.op, found))
        if node.op in functions:
            refusals.append(Refusal(name, node.op, "it is a local function that can't be inlined"))
        refusals += [
            Refusal(inner.name or inner.output[0], inner.op_type, _INSIDE.get(node.op, _INSIDE_ANY).format(name))
            for body in nested(node.proto)
            for inner in body.node
            if inner.op_type in PRODUCTS | RECURRENT
        ]
    return layers, refusals


def _match(graph: Graph, node: Node, name: str) -> Layer | str | None:
    if graph.is_constant(node.output):
        return None
    makers = {x.op for x in graph.upstream(node.inputs[1:2])} if graph.is_constant(node.inputs[1]) else set()
    if "MatMul" in makers and "Add" not in makers:  # added to a whole weight, the factors are an adapter's
        return "its weight is rebuilt from smaller factors"
    weight = graph.constant(node.inputs[1])
    sources = [graph.producers.get(operand) for operand in node.inputs[:2]]
    if any(source and source.op.endswith("DequantizeLinear") for source in sources):
        return _QUANTIZED
    if weight is None:
        if graph.is_constant(node.inputs[0]):
            return "its weight is on the left"
        return None if node.op == "MatMul" else "its weight is computed at run time"
    if graph.is_constant(node.inputs[0]):
        return "both of its operands are constant"
    is_conv = node.op.startswith("Conv")
    if weight.dtype.name not in ("float32", "float16"):
        return f"its weight is {weight.dtype.name}"
    if not is_conv and weight.ndim != 2:
        return "its weight is not a matrix"
    if not weight.size or not np.isfinite(weight).all():
        return "its weight is empty or not finite"

    nodes, geometry, addend = (node,), ConvGeometry(), ""
    bias = graph.constant(node.input(2)) if node.input(2) else None
    if bias is not None and not np.isfinite(bias).all():
        return "its bias is not finite"
    if is_conv:
        if node.input(2) and bias is None:
            return "its bias is computed at run time"
        geometry = ConvGeometry.of(node, weight.shape[2:])
        if geometry.extra and (geometry.same or geometry.crops or "output_shape" in node.attributes):
            return "its output is cut to a given size"
        if geometry.extra and node.attributes.get("group", 1) > 1:
            return "it is transposed and grouped"
        matrix = geometry.from_onnx(weight)
    else:
        matrix = weight if node.attributes.get("transB") else weight.T
    matrix = np.asarray(matrix, np.float32)
    if node.op == "Gemm":
        if (alpha := node.attributes.get("alpha", 1)) != 1:
            matrix = matrix * np.float32(alpha)
        if bias is not None and bias.size == (bias.shape or (1,))[-1]:
            bias = np.broadcast_to(bias.ravel(), len(matrix)) * np.float32(node.attributes.get("beta", 1))
        else:
            bias, addend = None, node.input(2)
    layer = Layer(
        name=name,
        nodes=nodes,
        dtype=weight.dtype,
        geometry=geometry,
        groups=node.attributes.get("group", 1),
        weight=matrix,
        bias=None if bias is None else np.asarray(bias, np.float32),
        shared=graph.is_shared(node.inputs[1]),
        addend=addend,
    )
    if layer.strip > WIDEST or (layer.is_wide and geometry.taps > 1):
        return f"it is over {WIDEST} values wide"
    layer = _with_bias_add(graph, layer)
    return replace(layer, epilogue=find_epilogue(graph, layer.output))


def _with_bias_add(graph: Graph, layer: Layer) -> Layer:
    add = graph.only_reader(layer.output)
    if add is None or add.op != "Add" or layer.addend:
        return layer
    value = graph.constant(add.inputs[add.inputs[0] == layer.output])
    per_channel = (layer.outputs, *[1] * len(layer.geometry.kernel))
    # A MatMul's rank is not known here, and a bias with more axes might raise it.
    if value is None or value.shape not in (per_channel, *([(1, *per_channel)] if layer.op != "MatMul" else [])):
        return layer
    bias = np.asarray(value, np.float32).ravel()
    if not np.isfinite(bias).all():  # a mask, which no fit could aim at
        return layer
    return replace(layer, nodes=(*layer.nodes, add), bias=bias if layer.bias is None else layer.bias + bias)
