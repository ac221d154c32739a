"""Writing int8 kernels in the patterns that onnxruntime fuses."""

import copy
from collections.abc import Mapping, Sequence

import numpy as np
from onnx import TensorProto

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.linalg.quantization import STEPS, Grid, round_weight, row_scales
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.passes.quantization.writer import KernelWriter

_LARGEST_BIAS = 2.0**30
_CONTRIB = "com.microsoft"


class CpuWriter(KernelWriter):
    def __init__(self, graph: Graph, kernels: Sequence[Kernel], grids: Mapping[str, Grid]) -> None:
        super().__init__(graph, kernels, grids)
        self._dynamic: dict[str, list[str]] = {}

    def restore(self, integers: str, output: str = "") -> str:
        source, *grid = self.graph.producers[integers].inputs
        return self.graph.emit("DequantizeLinear", [integers, *grid], f"{source}/dequantize", output)

    def finish(self) -> None:
        """A Clip that changes no integer is dropped. onnxruntime would keep one that ends between two steps."""
        graph = self.graph
        for name, grid in self.grids.items():
            clip, rounding = graph.producers.get(name), graph.only_reader(name)
            if clip and clip.op == "Clip" and rounding and all(clip.input(index) in graph.tensors for index in (1, 2)):
                low, high = (np.rint(float(graph.tensors[x]) / grid.scale) + grid.zero for x in clip.inputs[1:])
                if rounding.op == "QuantizeLinear" and low <= 0 and high >= STEPS:
                    graph.rewire([rounding], name, clip.inputs[0])
        super().finish()

    def round(self, kernel: Kernel, layer: Layer, covariance: Array | None = None) -> tuple[Array, Array]:
        """A convolution's bias is an integer on the product's grid, which must be coarse enough to hold it."""
        scales = row_scales(layer.weight, kernel.most)
        if layer.is_conv and layer.bias is not None:
            scales = np.maximum(scales, np.abs(layer.bias) / (self._step(layer) * _LARGEST_BIAS), dtype=np.float32)
        return round_weight(layer.weight, scales, -kernel.most, kernel.most, covariance).astype(np.int8), scales

    def _step(self, layer: Layer) -> Array:
        """Of a convolution's input."""
        return self.graph.tensors[self.graph.producers[layer.input].inputs[1]]

    def write_layer(self, layer: Layer, integers: Array, scales: Array, bias: Array | None) -> None:
        (self._write_convolution if layer.is_conv else self._write_product)(layer, integers, scales, bias)

    def _write_convolution(self, layer: Layer, integers: Array, scales: Array, bias: Array | None) -> None:
        def dequantized(values: Array, steps: Array, stem: str) -> str:
            operands = [values, steps, np.zeros(len(steps), values.dtype)]
            return self.graph.emit("DequantizeLinear", operands, f"{layer.name}.{stem}", axis=0)

        inputs = [layer.input, dequantized(layer.geometry.to_onnx(integers), scales, "weight")]
        if bias is not None:
            steps = scales * self._step(layer)
            whole = np.rint(bias / steps.astype(np.float64)).clip(-2 * _LARGEST_BIAS + 1, 2 * _LARGEST_BIAS - 1)
            inputs.append(dequantized(whole.astype(np.int32), steps, "bias"))
        self.graph.add(layer.nodes[0].edited(inputs, [layer.output]))

    def _write_product(self, layer: Layer, integers: Array, scales: Array, bias: Array | None) -> None:
        graph, name = self.graph, layer.name
        if layer.input not in self._dynamic:
            outputs = [graph.fresh(f"{layer.input}/{part}") for part in ("integers", "scale", "zero")]
            graph.add(Node.make("DynamicQuantizeLinear", [layer.input], outputs, graph.fresh(f"{name}/quantize")))
            self._dynamic[layer.input] = outputs
        source, scale, zero = self._dynamic[layer.input]
        weights = [
            graph.store(f"{name}.weight", integers.T),
            graph.store(f"{name}.zero", np.zeros(len(scales), np.int8)),
        ]
        product = Node.make(
            "MatMulInteger", [source, weights[0], zero, weights[1]], [graph.fresh(f"{name}/sums")], name
        )
        sums = graph.emit("Cast", [graph.add(product).output], f"{name}/cast", to=TensorProto.FLOAT)
        steps = graph.emit("Mul", [scale, scales], f"{name}/steps")
        result = graph.emit("Mul", [sums, steps], f"{name}/scale", layer.output if bias is None else "")
        if bias is not None:
            graph.emit("Add", [result, bias.astype(np.float32)], f"{name}/bias", layer.output)

    def write_cell(self, kernel: Kernel) -> None:
        """As onnxruntime's own operator, since ONNX has none. Its weights are `[directions, inputs, gates]`."""
        graph = self.graph
        node = graph.producers[kernel.nodes[0].output]
        inputs = [node.input(index) for index in range(8)]
        for index, part in ((1, "W"), (2, "R")):
            weight = np.asarray(graph.constant(inputs[index]))
            rows = weight.reshape(-1, weight.shape[2])
            scales = row_scales(rows, kernel.most)
            integers = round_weight(rows, scales, -kernel.most, kernel.most).astype(np.int8)
            inputs[index] = graph.store(f"{kernel.name}.{part}", integers.reshape(weight.shape).swapaxes(1, 2))
            inputs.append(graph.store(f"{kernel.name}.{part}.scale", scales.reshape(weight.shape[:2])))
            inputs.append(graph.store(f"{kernel.name}.{part}.zero", np.zeros(weight.shape[:2], np.int8)))
        proto = node.edited(inputs, op="DynamicQuantizeLSTM", layout=None, hidden_size=weight.shape[2]).proto
        proto.domain = _CONTRIB
        graph.add(Node(proto))
        if all(entry.domain != _CONTRIB for entry in graph.shell.opset_import):
            graph.shell = copy.deepcopy(graph.shell)
            graph.shell.opset_import.add(domain=_CONTRIB, version=1)
