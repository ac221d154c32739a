"""Reading and writing model files."""

import logging
import math
import os
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import load_external_data_for_tensor, uses_external_data
from onnx.inliner import inline_local_functions

from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.graph.graph import Graph, without
from hssvd_onnx.graph.node import bodies, nested
from hssvd_onnx.graph.operators import holds_layers
from hssvd_onnx.system.files import SIGNATURE_BYTES, atomic, signed
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

ModelSource = str | os.PathLike[str] | onnx.ModelProto
MAX_DEPTH, MAX_NODES, MAX_VALUES = 24, 500_000, 16 * 10**9
_PROTOBUF_LIMIT = 2**31 - 2**26  # leaves room for the nodes
_SIGNATURE_FIELD = bytes([0xFA, 0x7F, SIGNATURE_BYTES])  # protobuf's tag for the bytes of field 2047, and their length


def load_model(source: ModelSource) -> onnx.ModelProto:
    """The model's structure. A file's external data stays where it is."""
    if isinstance(source, onnx.ModelProto):
        model, label = source, "the model"
        if any(map(uses_external_data, _tensors(model))):
            raise ModelError("the model's external data is not loaded: pass its path")
    else:
        label = os.fspath(source)
        try:
            if Path(source).stat().st_size >= 2**31:
                raise ModelError(f"{label} is not an ONNX model: those are under 2 GB, apart from their external data")
            model = onnx.load(source, format="protobuf", load_external_data=False)
        except OSError as error:
            raise ModelError(f"can't read {label}: {error.strerror or one_line(error)}") from error
        except DecodeError as error:
            raise ModelError(f"{label} is not an ONNX model, or is truncated or nested too deeply") from error
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{label} is not an ONNX model, or is truncated: it has no outputs or no opset")
    _check_limits(model, label)
    return model


def _check_limits(model: onnx.ModelProto, label: str) -> None:
    level, depth, nodes = [model.graph], -1, 0
    while level:
        nodes, depth = nodes + sum(len(graph.node) for graph in level), depth + 1
        level = [body for graph in level for node in graph.node for body in bodies(node)]
    values = sum(math.prod(tensor.dims) for tensor in _tensors(model))
    for number, most, what in (
        (depth, MAX_DEPTH, "levels of subgraphs"),
        (nodes, MAX_NODES, "nodes"),
        (values, MAX_VALUES, "parameters"),
    ):
        if number > most:
            raise ModelError(f"{label} has {number:,} {what}, and the limit is {most:,}")


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    graphs = [model.graph, *(body for node in model.graph.node for body in nested(node))]
    yield from (tensor for graph in graphs for tensor in graph.initializer)
    nodes = [*(node for graph in graphs for node in graph.node), *(x for f in model.functions for x in f.node)]
    yield from (attribute.t for node in nodes for attribute in node.attribute if attribute.HasField("t"))


def load_graph(source: ModelSource) -> Graph:
    return load_sized(source)[0]


def load_sized(source: ModelSource) -> tuple[Graph, int]:
    """A graph, and the bytes that its model took."""
    model, folder = load_model(source), ""
    size = stored_bytes(model)
    try:
        if not isinstance(source, onnx.ModelProto):
            # onnx refuses external data outside this folder. The main graph's is read a tensor at a time, later.
            folder = str(Path(source).absolute().parent)
            for tensor in filter(uses_external_data, islice(_tensors(model), len(model.graph.initializer), None)):
                load_external_data_for_tensor(tensor, folder)
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
        external = [tensor.name for tensor in model.graph.initializer if uses_external_data(tensor)]
        if size < _PROTOBUF_LIMIT and any(map(holds_layers, model.functions)):
            model = inline_local_functions(model)
        graph = Graph(model, folder)
    except (onnx.checker.ValidationError, OSError) as error:
        raise ModelError(
            f"can't read the model's external data, which must be in its folder: {one_line(error)}"
        ) from error
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise ModelError(f"the model holds a damaged tensor or function: {one_line(error)}") from error
    return graph, size + sum(graph.tensors[name].nbytes for name in external if name in graph.tensors)


def model_files(path: Path) -> list[Path]:
    """A model's file, and those that hold its external data."""
    tensors = _tensors(load_model(path))
    return [path, *{path.parent / e.value for t in tensors for e in t.external_data if e.key == "location"}]


def stored_bytes(model: onnx.ModelProto) -> int:
    """The size of the model's file. Protobuf would make a copy to measure it, and can't for one of over 2 GB."""

    def field(size: int) -> int:
        return 1 + -(-max(size.bit_length(), 1) // 7) + size

    weights = sum(field(tensor.ByteSize()) for tensor in model.graph.initializer)
    rest: int = without(model, {"graph"}).ByteSize()
    return rest + field(without(model.graph, {"initializer"}).ByteSize() + weights)


def save_model(model: onnx.ModelProto, path: Path, sign: bool = False) -> None:
    """Write a model atomically. One too large for a single file keeps its weights in `NAME.data`.

    `sign` is for a file that the user didn't name. The signature goes in a field that ONNX lacks and readers skip.
    """
    with atomic(path) as scratch:
        if stored_bytes(model) >= _PROTOBUF_LIMIT:
            model = _with_external_data(model, scratch.with_name(_data_name(path)))
        content = model.SerializeToString()
        scratch.write_bytes(signed(content + _SIGNATURE_FIELD) if sign else content)


def _data_name(path: Path) -> str:
    """One that is free, or that holds the weights of the model being replaced."""
    replaced = []
    with Tolerating(_log, "no model is being replaced, so its data takes a free name", ModelError):
        replaced = model_files(path)
    names = (f"{path.name}{f'.{number}' if number > 1 else ''}.data" for number in count(1))
    return next(name for name in names if path.with_name(name) in replaced or not os.path.lexists(path.with_name(name)))


def _with_external_data(model: onnx.ModelProto, path: Path) -> onnx.ModelProto:
    """onnx's own writer empties the model that it is given, and refuses a name that the working folder has."""
    result: onnx.ModelProto = without(model, {"graph"})
    result.graph.CopyFrom(without(model.graph, {"initializer"}))
    with path.open("wb") as file:
        for tensor in model.graph.initializer:
            if len(data := tensor.raw_data) < 1024:
                result.graph.initializer.append(tensor)
                continue
            stub = without(tensor, {"raw_data"})
            stub.data_location = onnx.TensorProto.EXTERNAL
            for key, value in (("location", path.name), ("offset", file.tell()), ("length", file.write(data))):
                stub.external_data.add(key=key, value=str(value))
            result.graph.initializer.append(stub)
    return result
