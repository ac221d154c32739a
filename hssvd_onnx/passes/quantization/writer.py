"""Writing int8 kernels in the patterns that onnxruntime fuses."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from onnx import TensorProto

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.linalg.quantization import Grid, round_weight, row_scales
from hssvd_onnx.passes.quantization.kernels import Kernel

_LARGEST_BIAS = 2.0**30
_CONTRIB = "com.microsoft"


class KernelWriter:
    """Every tensor keeps its name and its float values, and int8 kernels read a rounded copy of it."""

    def __init__(self, graph: Graph, kernels: Sequence[Kernel], grids: Mapping[str, Grid]) -> None:
        self.graph, self._grids = graph, dict(grids)
        self._rounded: dict[str, str] = {}
        self._dynamic: dict[str, list[str]] = {}
        for kernel in kernels:
            if kernel.kind == "copying":
                self._grids |= dict.fromkeys(kernel.outputs, self._grids[kernel.inputs[0]])
        self._written = [name for kernel in kernels for name in kernel.outputs]
        for name in self._written:
            self._round(name, graph.readers(name))
        for kernel in kernels:
            for name in (name for name in kernel.inputs if name not in self._written):
                self._round(name, [graph.producers[kernel.nodes[0].output]])

    def _round(self, name: str, readers: Sequence[Node]) -> None:
        graph, grid = self.graph, self._grids[name]
        if name not in self._rounded:
            scale = graph.store(f"{name}.scale", np.array(grid.scale, np.float32))
            zero = graph.store(f"{name}.zero", np.array(grid.zero, np.uint8))
            integers = graph.emit("QuantizeLinear", [name, scale, zero], f"{name}/quantize")
            self._rounded[name] = graph.emit("DequantizeLinear", [integers, scale, zero], f"{name}/dequantize")
        for node in readers:
            graph.add(node.edited([self._rounded[name] if read == name else read for read in node.inputs]))

    def rewired(self, layer: Layer) -> Layer:
        """The layer as it reads its input now."""
        source = self._rounded[layer.input] if layer.is_conv or layer.input in self._written else layer.input
        return replace(layer, nodes=(layer.nodes[0].with_input(0, source), *layer.nodes[1:]))

    def scales(self, layer: Layer, most: int) -> Array:
        """A convolution's bias is an integer on the product's grid, which must be coarse enough to hold it."""
        scales = row_scales(layer.weight, most)
        if not layer.is_conv or layer.bias is None:
            return scales
        return np.maximum(scales, np.abs(layer.bias) / (self._step(layer) * _LARGEST_BIAS), dtype=np.float32)

    def _step(self, layer: Layer) -> Array:
        """Of a convolution's input."""
        return self.graph.tensors[self.graph.producers[layer.input].inputs[1]]

    def write_layer(self, layer: Layer, integers: Array, scales: Array, bias: Array | None) -> None:
        """`layer` is rewired, and the integers are laid out like its weight."""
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

    def write_lstm(self, kernel: Kernel) -> None:
        """As onnxruntime's own operator, since ONNX has none. Its weights are `[directions, inputs, gates]`."""
        graph = self.graph
        node = graph.producers[kernel.nodes[0].output]
        inputs = [node.input(index) for index in range(8)]
        for index, part in ((1, "W"), (2, "R")):
            weight = np.asarray(graph.constant(inputs[index]))
            rows = weight.reshape(-1, weight.shape[2])
            integers = round_weight(rows, scales := row_scales(rows, kernel.most), kernel.most)
            inputs[index] = graph.store(f"{kernel.name}.{part}", integers.reshape(weight.shape).swapaxes(1, 2))
            inputs.append(graph.store(f"{kernel.name}.{part}.scale", scales.reshape(weight.shape[:2])))
            inputs.append(graph.store(f"{kernel.name}.{part}.zero", np.zeros(weight.shape[:2], np.int8)))
        proto = node.edited(inputs, op="DynamicQuantizeLSTM", layout=None, hidden_size=weight.shape[2]).proto
        proto.domain = _CONTRIB
        graph.add(Node(proto))
        if all(entry.domain != _CONTRIB for entry in graph.shell.opset_import):
            graph.shell = copy.deepcopy(graph.shell)
            graph.shell.opset_import.add(domain=_CONTRIB, version=1)

    def finish(self) -> None:
        """A kernel fuses only if nothing but its rounding reads it, so the model's outputs take the rounded values."""
        graph = self.graph
        for name in (name for name in self._written if name in graph.outputs):
            writer, restore = graph.producers[name], graph.producers[self._rounded[name]]
            inner, rounding = graph.fresh(f"{name}/unrounded"), graph.producers[restore.inputs[0]]
            graph.remove(writer)
            graph.add(writer.edited(outputs=[inner if output == name else output for output in writer.outputs]))
            graph.add(rounding.with_input(0, inner))
            graph.emit("DequantizeLinear", restore.inputs, f"{name}/output", name)
        graph.prune()
