"""An immutable node, cheap to share between copies of a graph."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import onnx
from onnx import helper


class Node:
    def __init__(self, proto: onnx.NodeProto) -> None:
        self.proto = proto
        self.op: str = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        self.inputs: tuple[str, ...] = tuple(proto.input)
        self.outputs: tuple[str, ...] = tuple(proto.output)
        captured = [name for body in bodies(proto) for name in _captured(body)]
        self.reads: tuple[str, ...] = tuple(name for name in dict.fromkeys([*self.inputs, *captured]) if name)
        """Its inputs, and the outer tensors that its subgraphs use."""

    @classmethod
    def make(cls, op: str, inputs: Sequence[str], outputs: Sequence[str], name: str = "", **attributes: Any) -> "Node":
        return cls(helper.make_node(op, inputs, outputs, name, **attributes))

    @property
    def output(self) -> str:
        return next(name for name in self.outputs if name)

    @property
    def name(self) -> str:
        return self.proto.name or self.output

    @cached_property
    def attributes(self) -> dict[str, Any]:
        values = {attribute.name: helper.get_attribute_value(attribute) for attribute in self.proto.attribute}
        return {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()}

    def input(self, index: int) -> str:
        """An optional input's name, empty when it is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def edited(
        self, inputs: Sequence[str] | None = None, outputs: Sequence[str] | None = None, op: str = "", **attributes: Any
    ) -> "Node":
        """A copy, with its metadata, in which the given parts differ. An attribute of `None` is removed."""
        proto = onnx.NodeProto()
        proto.CopyFrom(self.proto)
        proto.op_type = op or proto.op_type
        proto.input[:] = self.inputs if inputs is None else inputs
        proto.output[:] = self.outputs if outputs is None else outputs
        del proto.attribute[:]
        proto.attribute.extend(old for old in self.proto.attribute if old.name not in attributes)
        proto.attribute.extend(helper.make_attribute(k, v) for k, v in attributes.items() if v is not None)
        return Node(proto)

    def with_input(self, index: int, name: str) -> "Node":
        return self.edited([*self.inputs[:index], name, *self.inputs[index + 1 :]])

    def __repr__(self) -> str:
        return f"{self.op} {self.name}"


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """The subgraphs of an `If`, `Loop` or `Scan`."""
    return (attribute.g for attribute in node.attribute if attribute.type == onnx.AttributeProto.GRAPH)


def nested(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    """A node's subgraphs at every depth."""
    for body in bodies(node):
        yield body
        for inner in body.node:
            yield from nested(inner)


def defined(graph: onnx.GraphProto) -> set[str]:
    """The tensor names that a graph itself defines."""
    return {
        *(value.name for value in graph.input),
        *(tensor.name for tensor in graph.initializer),
        *(name for node in graph.node for name in node.output),
    }


def _captured(body: onnx.GraphProto) -> list[str]:
    local = defined(body)
    used = [*(name for node in body.node for name in Node(node).reads), *(value.name for value in body.output)]
    return [name for name in used if name not in local]
