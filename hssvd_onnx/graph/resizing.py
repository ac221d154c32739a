"""Changing the size of an axis along a path of nodes, without disturbing the shape arithmetic around it."""

from collections.abc import Collection, Mapping

import numpy as np

from hssvd_onnx.arrays import Shape
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node


def pinned(graph: Graph, shape: str, length: int, sizes: Mapping[int, int], output: str = "") -> str:
    """A shape vector with some entries set to `sizes`."""
    keep, fixed = np.ones(length, np.int64), np.zeros(length, np.int64)
    keep[list(sizes)], fixed[list(sizes)] = 0, list(sizes.values())
    if not output and (value := graph.constant(shape)) is not None:
        return graph.store("shape", value * keep + fixed)
    maker = graph.producers.get(shape)
    if (
        maker
        and maker.op == "Concat"
        and len(maker.inputs) == length
        and all(_is_one_size(graph, x) for x in maker.inputs)
    ):
        # In this form onnxruntime still sees which sizes are only copied, and drops their arithmetic.
        entries = [fixed[place : place + 1] if place in sizes else name for place, name in enumerate(maker.inputs)]
        return graph.emit("Concat", entries, "shape", output, axis=0)
    return graph.emit("Add", [graph.emit("Mul", [shape, keep], "shape"), fixed], "shape", output)


def _is_one_size(graph: Graph, name: str) -> bool:
    value, maker = graph.constant(name), graph.producers.get(name)
    return value.size == 1 if value is not None else bool(maker and maker.op == "Unsqueeze")


def _reads_any(graph: Graph, shape: str, length: int, places: Collection[int]) -> bool:
    """Whether anything may use these entries of a shape vector."""
    picks = [graph.constant(node.inputs[1]) if node.op == "Gather" else None for node in graph.readers(shape)]
    return shape in graph.outputs or any(x is None or np.isin(x % length, list(places)).any() for x in picks)


def resized(graph: Graph, node: Node, before: Shape, vector: Shape, sizes: Mapping[int, int]) -> Node:
    """A Reshape or Expand whose output, once of shape `before`, has `sizes`. `vector` is the shape of its shape."""
    missing = len(before) - vector[0]
    return node.with_input(
        1, pinned(graph, node.inputs[1], vector[0], {a - missing: n for a, n in sizes.items() if a >= missing})
    )


def hide_resize(graph: Graph, name: str, before: Shape, axes: Shape, stand_in: str = "") -> None:
    """Have every `Shape` of a tensor go on reporting its old size along `axes`.

    Exporters derive other things from it, such as the softmax scale of attention, and those must keep their values.
    """
    graph.forget_shapes([name])
    for node in graph.readers(name):
        if node.op == "Shape":
            reported = range(len(before))[node.attributes.get("start", 0) : node.attributes.get("end")]
            old = {reported.index(axis): before[axis] for axis in axes if axis in reported}
            if not (stand_in or _reads_any(graph, node.output, len(reported), old)):
                continue
            true = graph.add(node.edited([stand_in or name], [graph.fresh("resized_shape")])).output
            graph.remove(node)
            pinned(graph, true, len(reported), old, node.output)
