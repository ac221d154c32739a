"""A float graph that rounds as the NPU will, so that onnxruntime can stand in for the compiler and its simulator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.quantization import STEPS, Grid, round_weight
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.passes.quantization.writer import KernelWriter


class NpuWriter(KernelWriter):
    def restore(self, integers: str, output: str = "") -> str:
        """The scale is a node of its own, or onnxruntime would quantize the neighbours in its own way."""
        source, scale, zero = self.graph.producers[integers].inputs
        steps = self.graph.emit("DequantizeLinear", [integers, np.array(1, np.float32), zero], f"{source}/steps")
        return self.graph.emit("Mul", [steps, scale], f"{source}/dequantize", output)

    def round(self, kernel: Kernel, layer: Layer, covariance: Array | None = None) -> tuple[Array, Array]:
        """The toolkit spans each row from its least weight to its greatest. Those two stay at the ends of the grid,
        so that it finds the same grid again and changes nothing."""
        weight, rows = layer.weight, np.arange(layer.outputs)
        least, greatest = weight.min(1, initial=0), weight.max(1, initial=0)
        scales = np.maximum((greatest - least) / STEPS, 1e-20, dtype=np.float32)
        low = np.rint(least / scales)
        integers = round_weight(weight, scales, low, low + STEPS, covariance)
        for present, places, end in ((least < 0, weight.argmin(1), low), (greatest > 0, weight.argmax(1), low + STEPS)):
            integers[rows[present], places[present]] = end[present]
        return integers, scales

    def write_layer(self, layer: Layer, integers: Array, scales: Array, bias: Array | None) -> None:
        layer.rewrite(self.graph, [Factor(integers * scales[:, None], layer.geometry.axes, bias)])


@dataclass(frozen=True)
class MixedPrecision:
    """A float graph, and how the toolkit is to quantize it."""

    graph: Graph
    grids: Mapping[str, Grid]
    in_int8: frozenset[str]
    """The tensors that are computed in int8. All others are computed in float16."""

    @classmethod
    def of(cls, rounded: Graph, kernels: Sequence[Kernel]) -> "MixedPrecision":
        """Take the rounding out of what an `NpuWriter` wrote, and keep it as settings."""
        nodes = rounded.nodes
        roundings = [node for node in nodes if node.op == "QuantizeLinear"]
        ends = {
            rounded.readers(steps.output)[0]: node.inputs[0]
            for node in roundings
            for steps in rounded.readers(node.output)
        }
        names = {source: end.output for end, source in ends.items() if end.output in rounded.outputs}
        names |= {end.output: names.get(source, source) for end, source in ends.items()}
        graph = rounded.copy()
        for node in nodes:
            if node not in ends and not names.keys().isdisjoint((*node.inputs, *node.outputs)):
                graph.remove(node)
                inputs, outputs = ([names.get(x, x) for x in side] for side in (node.inputs, node.outputs))
                graph.add(node.edited(inputs, outputs))
        graph.prune()
        grids = {
            names.get(source, source): Grid(float(rounded.tensors[scale]), int(rounded.tensors[zero]))
            for source, scale, zero in (node.inputs for node in roundings)
        }
        layers = [kernel.site for kernel in kernels if kernel.site]
        own = [node for layer in layers for node in graph.upstream([layer.output], [layer.input])]
        own += [node for kernel in kernels for node in kernel.nodes]
        return cls(graph, grids, frozenset(name for node in own for name in node.outputs))
