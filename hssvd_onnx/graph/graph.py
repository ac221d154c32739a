"""An editable view of a model that gives back everything it was not asked to change."""

import copy
import hashlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hssvd_onnx.arrays import Array
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.constants import evaluate, is_foldable, literal
from hssvd_onnx.graph.node import Node, defined, nested


class Graph:
    """Nodes indexed by the tensors they write and read, and constants as arrays.

    Nodes and arrays are never changed in place, so `copy` is cheap. The order of nodes is derived, and a node that
    no output needs is not part of the model.
    """

    def __init__(self, model: onnx.ModelProto, folder: str = "") -> None:
        """`folder` holds any external data."""
        self.shell = without(model, {"graph"})
        """The model without its nodes and initializers: the interface, the opsets and all metadata."""
        self.shell.graph.CopyFrom(without(model.graph, {"node", "initializer"}))
        self.tensors: dict[str, Array] = {t.name: _array(t, folder) for t in model.graph.initializer}
        self._notes = {
            t.name: onnx.TensorProto(doc_string=t.doc_string, metadata_props=t.metadata_props)
            for t in model.graph.initializer
            if t.doc_string or t.metadata_props
        }
        self.inputs = [value for value in self.shell.graph.input if value.name not in self.tensors]
        self.outputs: list[str] = [value.name for value in model.graph.output]
        self.producers: dict[str, Node] = {}
        self._readers: dict[str, tuple[Node, ...]] = {}
        self._reshaped: set[str] = set()
        self._origins: dict[str, tuple[str, ...]] = {}
        self._rewriting: tuple[str, ...] = ()
        self._places = {name: place for place, node in enumerate(model.graph.node) for name in node.output}
        scopes = [model.graph, *(body for node in model.graph.node for body in nested(node))]
        self._names = {name for scope in scopes for name in (*defined(scope), *(node.name for node in scope.node))}
        for proto in model.graph.node:
            # A copy, since a reference to one node would keep the whole proto in memory.
            node = Node(copy.deepcopy(proto))
            if (value := literal(node)) is not None and node.output not in self.outputs:
                self.tensors[node.output] = value
            else:
                self.add(node)
        self.prune()

    @property
    def opset(self) -> int:
        return max((entry.version for entry in self.shell.opset_import if entry.domain in ("", "ai.onnx")), default=1)

    @property
    def defaults(self) -> list[onnx.ValueInfoProto]:
        """The stored tensors that callers may feed. IR 3 lists every one as an input, and lets none be fed."""
        return [value for value in self.shell.graph.input if value.name in self.tensors and self.shell.ir_version > 3]

    @property
    def nodes(self) -> list[Node]:
        """The nodes that the outputs need, in topological order and as near to the file's as that allows."""
        needed = self.upstream(self.outputs)
        placed = sorted((node.output for node in needed if node.output in self._places), key=self._places.__getitem__)
        return self.upstream([*placed, *self.outputs])

    @property
    def rebuilding(self) -> list[Node]:
        """The products that rebuild weights from stored factors."""
        return [node for node in self.nodes if node.op == "MatMul" and self.is_constant(node.output)]

    def upstream(self, wanted: Iterable[str], given: Collection[str] = ()) -> list[Node]:
        """The nodes that compute `wanted` from `given`, the inputs and the constants, in topological order."""
        order: list[Node] = []
        seen: set[Node] = set()
        stack: list[str | Node] = [*reversed(list(wanted))]
        while stack:
            item = stack.pop()
            if isinstance(item, Node):
                order.append(item)
            elif item not in given and (node := self.producers.get(item)) and node not in seen:
                seen.add(node)
                stack += [node, *reversed(node.reads)]
        return order

    def readers(self, name: str) -> tuple[Node, ...]:
        return self._readers.get(name, ())

    def only_reader(self, name: str) -> Node | None:
        """The one node that needs a tensor, if nothing else does."""
        readers = self.readers(name)
        return readers[0] if len(readers) == 1 and name not in self.outputs else None

    def is_constant(self, name: str) -> bool:
        names, seen = [name], {name}
        while names:
            node = self.producers.get(name := names.pop())
            if not (is_foldable(node) if node else name in self.tensors):
                return False
            new = [read for read in node.reads if read not in seen] if node else []
            names += new
            seen.update(new)
        return True

    def constant(self, name: str) -> Array | None:
        """A tensor's value, looking through casts and changes of layout, or `None` when it isn't constant."""
        if not self.is_constant(name):
            return None
        values = ChainMap[str, Array]({}, self.tensors)
        for node in self.upstream([name]):
            results = evaluate(node, {read: values[read] for read in node.reads}, self.opset)
            values.update(zip(node.outputs, results, strict=False))
        return values[name]

    def is_shared(self, name: str) -> bool:
        """Whether a constant, or one it is made from, has another use, so that replacing this one frees nothing."""
        while self.only_reader(name):
            if not (node := self.producers.get(name)) or not (name := node.input(0)):
                return False
        return True

    def fresh(self, stem: str) -> str:
        """A name that no tensor or node of any scope has."""
        name, count = stem, 1
        while name in self._names:
            count += 1
            name = f"{stem}_{count}"
        self._names.add(name)
        if self._rewriting:
            self._origins[name] = self._rewriting
        return name

    @contextmanager
    def rewriting(self, layers: Iterable[str]) -> Iterator[None]:
        """Record that the nodes which are made meanwhile come from these layers."""
        self._rewriting = tuple(name for layer in layers for name in self.lineage(layer))
        try:
            yield
        finally:
            self._rewriting = ()

    def lineage(self, name: str) -> tuple[str, ...]:
        """A node's name, and those of all the layers that rewrites have made it from."""
        return name, *self._origins.get(name, ())

    def store(self, stem: str, value: Array) -> str:
        """Add a constant and return its name."""
        name = self.fresh(stem)
        self.tensors[name] = np.asarray(value, order="C")
        return name

    def emit(self, op: str, inputs: Sequence[str | Array], stem: str, output: str = "", **attributes: Any) -> str:
        """Add a node with one output, storing any arrays among its inputs, and return the output's name."""
        name = self.fresh(stem)
        names = [x if isinstance(x, str) else self.store(f"{name}.{index}", x) for index, x in enumerate(inputs)]
        return self.add(Node.make(op, names, [output or self.fresh(f"{name}_out")], name, **attributes)).output

    def part(self, name: str, axis: int, start: int, end: int, output: str = "") -> str:
        """Add a Slice along one axis."""
        if self.opset < 10:
            return self.emit("Slice", [name], f"{name}/part", output, starts=[start], ends=[end], axes=[axis])
        return self.emit("Slice", [name, *np.array([[start], [end], [axis]], np.int64)], f"{name}/part", output)

    def reduce(self, op: str, name: str, axis: int) -> str:
        """Add a reduction along one axis, which is kept."""
        return self.on_axis(op, name, axis, f"{name}/reduce")

    def on_axis(self, op: str, name: str, axis: int, stem: str, output: str = "") -> str:
        """Add a node whose axes are an attribute in some opsets, and an input in others."""
        if "axes" in onnx.defs.get_schema(op, self.opset).attributes:
            return self.emit(op, [name], stem, output, axes=[axis])
        return self.emit(op, [name, np.array([axis], np.int64)], stem, output)

    def rewire(self, nodes: Iterable[Node], old: str, new: str) -> None:
        """Have these nodes read one tensor in place of another."""
        for node in nodes:
            self.add(node.edited([new if name == old else name for name in node.inputs]))

    def add(self, node: Node) -> Node:
        """Add a node in place of whatever wrote its outputs."""
        for name in filter(None, node.outputs):
            self.tensors.pop(name, None)
            if name in self.producers:
                self.remove(self.producers[name])
        self.producers.update((name, node) for name in node.outputs if name)
        for name in node.reads:
            self._readers[name] = (*self.readers(name), node)
        return node

    def remove(self, node: Node) -> None:
        for name in node.outputs:
            self.producers.pop(name, None)
        for name in node.reads:
            self._readers[name] = tuple(reader for reader in self.readers(name) if reader is not node)

    def forget_shapes(self, names: Iterable[str]) -> None:
        """Drop the declared shapes of tensors that a rewrite has resized."""
        self._reshaped.update(names)

    def prune(self) -> None:
        """Drop the nodes and constants that no output needs."""
        for node in set(self.producers.values()).difference(self.upstream(self.outputs)):
            self.remove(node)
        self.tensors = {name: v for name, v in self.tensors.items() if self.readers(name) or name in self.outputs}

    def copy(self) -> "Graph":
        twin = copy.copy(self)
        for field in ("tensors", "producers", "_readers", "_names", "_reshaped", "_origins"):
            setattr(twin, field, getattr(self, field).copy())
        return twin

    def assign(self, other: "Graph") -> None:
        """Take over all of another graph's content."""
        vars(self).update(vars(other.copy()))

    def is_resized(self, name: str, since: "Graph") -> bool:
        """Whether a rewrite has changed a tensor's channels since this graph was copied from an earlier one."""
        return name in self._reshaped and name not in since._reshaped

    def digest(self) -> str:
        """A hash of what it computes."""
        digest = hashlib.sha256(repr((self.opset, self.outputs)).encode())
        for node in self.nodes:
            digest.update(node.proto.SerializeToString())
        for name, value in self.tensors.items():
            digest.update(repr((name, value.shape, value.dtype)).encode())
            digest.update(repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes())
        return digest.hexdigest()

    def to_model(self) -> onnx.ModelProto:
        self.prune()
        model: onnx.ModelProto = copy.deepcopy(self.shell)
        graph = model.graph
        graph.node.extend(node.proto for node in self.nodes)
        for name, value in self.tensors.items():
            graph.initializer.append(numpy_helper.from_array(value, name))
            graph.initializer[-1].MergeFrom(self._notes.get(name, onnx.TensorProto()))
        fed = {value.name for value in (*self.inputs, *self.defaults)}
        model.ir_version = max(model.ir_version, 4)
        graph.ClearField("input")
        graph.input.extend(value for value in self.shell.graph.input if value.name in fed)
        known = (self.producers.keys() | self.tensors.keys()) - self._reshaped
        graph.ClearField("value_info")
        graph.value_info.extend(value for value in self.shell.graph.value_info if value.name in known)
        return model


def check_interfaces(graph: Graph, other: Graph) -> None:
    for side, names in (
        ("inputs", [[v.name for v in g.inputs] for g in (graph, other)]),
        ("outputs", [graph.outputs, other.outputs]),
    ):
        if set(names[0]) != set(names[1]):
            raise ModelError(f"the models' {side} differ: {names[0]} and {names[1]}")


def element_type(value: onnx.ValueInfoProto) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type))


def declared_shape(value: onnx.ValueInfoProto) -> tuple[int | str, ...] | None:
    """Sizes, with a name or "?" for each dynamic axis, or `None` when even the rank is unknown."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(d.dim_value if d.dim_value > 0 else d.dim_param or "?" for d in value.type.tensor_type.shape.dim)


def has_fixed_sizes(graph: Graph) -> bool:
    """Whether the inputs declare every size but their first, which may be the batch."""
    shapes = list(map(declared_shape, graph.inputs))
    return all(shape is not None and all(isinstance(size, int) for size in shape[1:]) for shape in shapes)


def _array(tensor: onnx.TensorProto, folder: str) -> Array:
    """External data is loaded into a copy, so that the model doesn't hold it a second time."""
    return numpy_helper.to_array(copy.deepcopy(tensor) if tensor.external_data else tensor, folder)


def without(message: Any, fields: set[str]) -> Any:
    """A copy of a protobuf message that never reads these fields."""
    kept = {f.name: getattr(message, f.name) for f in message.DESCRIPTOR.fields if f.name not in fields}
    present = {name: v for name, v in kept.items() if hasattr(v, "extend") or message.HasField(name)}
    return type(message)(**present)
