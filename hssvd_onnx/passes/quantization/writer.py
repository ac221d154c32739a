"""Writing int8 kernels into a graph: the part that all targets share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.linalg.quantization import Grid
from hssvd_onnx.passes.quantization.kernels import Kernel


class KernelWriter(ABC):
    """Every tensor keeps its name and its float values, and int8 kernels read a rounded copy of it."""

    def __init__(self, graph: Graph, kernels: Sequence[Kernel], grids: Mapping[str, Grid]) -> None:
        self.graph, self.grids = graph, dict(grids)
        self._rounded: dict[str, str] = {}
        for kernel in kernels:
            if kernel.kind == "copying":
                self.grids |= dict.fromkeys(kernel.outputs, self.grids[kernel.inputs[0]])
        self._written = dict.fromkeys(name for kernel in kernels for name in kernel.outputs)
        for name in self._written:
            self._round(name, graph.readers(name))
        for kernel in kernels:
            for name in (name for name in kernel.inputs if name not in self._written):
                self._round(name, [graph.producers[kernel.nodes[0].output]])

    def _round(self, name: str, readers: Sequence[Node]) -> None:
        if name not in self._rounded:
            self._rounded[name] = self.restore(self._quantize(name, self.grids[name]))
        self.graph.rewire(readers, name, self._rounded[name])

    def _quantize(self, name: str, grid: Grid) -> str:
        scale = self.graph.store(f"{name}.scale", np.array(grid.scale, np.float32))
        zero = self.graph.store(f"{name}.zero", np.array(grid.zero, np.uint8))
        return self.graph.emit("QuantizeLinear", [name, scale, zero], f"{name}/quantize")

    def rewired(self, kernel: Kernel, layer: Layer) -> Layer:
        """The kernel's layer as it reads its input now."""
        source = self._rounded[layer.input] if kernel.inputs or layer.input in self._written else layer.input
        return replace(layer, nodes=(layer.nodes[0].with_input(0, source), *layer.nodes[1:]))

    def finish(self) -> None:
        """A kernel fuses only if nothing but its rounding reads it, so the model's outputs take the rounded values."""
        graph = self.graph
        for name in (name for name in self._written if name in graph.outputs):
            writer, inner = graph.producers[name], graph.fresh(f"{name}/unrounded")
            roundings = graph.readers(name)
            graph.remove(writer)
            graph.add(writer.edited(outputs=[inner if output == name else output for output in writer.outputs]))
            integers = [graph.add(node.with_input(0, inner)).output for node in roundings]
            self.restore(integers[0] if integers else self._quantize(inner, self.grids[name]), name)
        graph.prune()

    @abstractmethod
    def restore(self, integers: str, output: str = "") -> str:
        """Add the nodes that turn a QuantizeLinear's result back into floats."""

    @abstractmethod
    def round(self, kernel: Kernel, layer: Layer, covariance: Array | None = None) -> tuple[Array, Array]:
        """The integers of a rewired layer's weight, laid out like it, and the step of each row."""

    @abstractmethod
    def write_layer(self, layer: Layer, integers: Array, scales: Array, bias: Array | None) -> None:
        """Replace a rewired layer."""

    def write_cell(self, kernel: Kernel) -> None:
        raise NotImplementedError(f"{kernel.name} has no int8 form on this target")
