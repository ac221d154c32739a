"""Gradients of the outputs at inner tensors, on onnxruntime. The only module that knows `onnx-ad`."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import version_converter

from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.arrays import Feed, Shape
from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.runtime import Session, describe, extract
from hssvd_onnx.graph.taps import with_taps
from hssvd_onnx.graph.trace import Trace, trace

_OPSET = 17


class Gradients:
    """The reverse graph.

    `examples` are feeds that also hold the tensors and the outputs. They show which axes vary.
    """

    def __init__(
        self,
        graph: Graph,
        tensors: Sequence[str],
        outputs: Sequence[str],
        examples: Sequence[Feed],
        provider: str = "cpu",
    ) -> None:
        self._inputs = [value.name for value in graph.inputs]
        tapped, self._taps = with_taps(graph, tensors)
        sources = {name: name for name in self._inputs} | {tap: name for name, tap in self._taps.items()}
        given = {name: describe(name, [example[source] for example in examples]) for name, source in sources.items()}
        self._prefix = tapped.fresh("adjoint") + "/"
        largest = max(examples, key=lambda example: sum(example[name].size for name in self._inputs))
        try:
            reverse = self._reverse(tapped, given, [describe(name, [e[name] for e in examples]) for name in outputs])
            _streamline(reverse, trace(reverse, self._feed(largest, {name: largest[name] for name in outputs})))
            self._session = Session(reverse, [self._prefix + tap for tap in self._taps.values()], provider=provider)
        except Exception as error:  # a young library, on arbitrary graphs: any failure means no gradients
            raise ModelError(one_line(error)) from error

    def _reverse(
        self, graph: Graph, given: Mapping[str, onnx.ValueInfoProto], seeded: list[onnx.ValueInfoProto]
    ) -> Graph:
        import onnx_ad

        model, weights = extract(graph, [value.name for value in seeded], given)
        # Large weights pass through as inputs: the library copies the model many times.
        small = [tensor for tensor in model.graph.initializer if tensor.name not in weights]
        for field in ("initializer", "output"):
            model.graph.ClearField(field)
        model.graph.initializer.extend(small)
        model.graph.input.extend(describe(name, [value]) for name, value in weights.items())
        model.graph.output.extend(seeded)
        if graph.opset < _OPSET:
            model = version_converter.convert_version(model, _OPSET)
        model = _without_strided_slices(model)
        present = {value.name for value in model.graph.input}
        self._taps = {name: tap for name, tap in self._taps.items() if tap in present}
        names = [value.name for value in seeded]
        result = onnx_ad.reverse(model, list(self._taps.values()), names, self._prefix, "seeds", "onnx")
        for value in result.graph.input:
            if value.name.startswith(self._prefix):
                value.type.tensor_type.shape.dim[-1].dim_value = 1
        reverse = Graph(result)
        reverse.tensors.update(weights)
        reverse.inputs = [value for value in reverse.inputs if value.name not in weights]
        return reverse

    def _feed(self, values: Feed, cotangents: Feed) -> Feed:
        feed = {tap: np.zeros(values[name].shape, values[name].dtype) for name, tap in self._taps.items()}
        feed |= {name: values[name] for name in self._inputs}
        return feed | {self._prefix + name: vector[..., None] for name, vector in cotangents.items()}

    def __call__(self, values: Feed, cotangents: Feed) -> Feed:
        """The gradient of `Σ output · cotangent` at each tensor, for one sample's inputs and tensors."""
        results = self._session(self._feed(values, cotangents))
        return {
            name: np.nan_to_num(results[self._prefix + tap][..., 0], False, 0, 0, 0) for name, tap in self._taps.items()
        }


def _without_strided_slices(model: onnx.ModelProto) -> onnx.ModelProto:
    """The library has no rule for them, but has one for a plain Slice and a Gather of every n-th element."""
    graph = Graph(model)
    for node in graph.nodes:
        axes, steps = (graph.constant(node.input(index)) for index in (3, 4))
        if node.op == "Slice" and axes is not None and steps is not None and steps.min() > 0 and steps.max() > 1:
            result = graph.emit("Slice", node.inputs[:4], "unstrided")
            for axis, step in zip(axes.tolist(), steps.tolist(), strict=True):
                size = graph.emit("Gather", [graph.emit("Shape", [result], "shape"), np.array(axis)], "size")
                every = graph.emit("Range", [np.array(0), size, np.array(step)], "every")
                result = graph.emit("Gather", [result, every], "strided", axis=axis)
            graph.emit("Identity", [result], "strided", node.output)
    return graph.to_model()


def _streamline(graph: Graph, shapes: Trace) -> None:
    """Halve the reverse graph's time: it is written for many cotangents at once, and we feed one."""
    for node in graph.nodes:
        before, after = (shapes.shapes.get(name, ()) for name in (node.input(0), node.output))
        if node.op in ("ReduceSum", "Expand") and before == after and before:
            graph.add(Node.make("Identity", node.inputs[:1], node.outputs))
        elif node.op == "Transpose" and (moved := _moved_unit_axis(node, before)):
            squeezed = graph.emit("Squeeze", [node.inputs[0], np.array(moved[:1])], "unit")
            graph.emit("Unsqueeze", [squeezed, np.array(moved[1:])], "unit", node.output)
        elif node.op == "ConvTranspose":
            _mend_transposed(graph, node, before[2:])
    graph.prune()


def _moved_unit_axis(node: Node, shape: Sequence[int]) -> tuple[int, int] | None:
    """Where the cotangents' axis goes from and to, if a Transpose does nothing but move it between the ends."""
    order, last = node.attributes.get("perm"), len(shape) - 1
    if order == [last, *range(last)] and shape[last] == 1:
        return last, 0
    return (0, last) if order == [*range(1, last + 1), 0] and shape[0] == 1 else None


def _mend_transposed(graph: Graph, node: Node, sizes: Shape) -> None:
    """The library gives both `pads` and `output_shape`, of which ONNX heeds only the second, and so misplaces
    uneven padding. And at stride 1 it is a Conv with the kernel flipped, for which onnxruntime has far faster code."""
    weight = graph.constant(node.inputs[1])
    if weight is None or "output_shape" not in node.attributes or "pads" not in node.attributes:
        return
    geometry = ConvGeometry.of(node, weight.shape[2:])
    spans, before = (np.array(geometry.kernel) - 1) * geometry.dilations, np.array(geometry.before)
    after = (np.array(sizes) - 1) * geometry.strides + spans + 1 - before - node.attributes["output_shape"]
    pads = np.concatenate([spans - before, spans - after])
    if max(geometry.strides) == 1 and pads.min() >= 0 and node.attributes.get("group", 1) == 1:
        flipped = np.flip(weight.swapaxes(0, 1), tuple(range(2, weight.ndim)))
        graph.emit(
            "Conv", [node.inputs[0], flipped], "flipped", node.output, pads=pads.tolist(), dilations=geometry.dilations
        )
    else:
        pads, extra = np.concatenate([before, after.clip(0)]), (-after).clip(0)
        graph.add(node.edited(output_shape=None, pads=pads.tolist(), output_padding=extra.tolist()))
