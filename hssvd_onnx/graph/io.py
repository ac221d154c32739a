"""Reading and writing model files."""

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import uses_external_data

from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.files import atomic
from hssvd_onnx.graph.model import Graph

ModelSource = str | os.PathLike[str] | onnx.ModelProto
_PROTOBUF_LIMIT = 2**31 - 2**26  # leaves room for the nodes


def load_model(source: ModelSource) -> onnx.ModelProto:
    if isinstance(source, onnx.ModelProto):
        model, label = source, "the model"
        if any(map(uses_external_data, model.graph.initializer)):
            raise ModelError("the model's external data is not loaded: pass its path")
    else:
        label = os.fspath(source)
        try:
            model = onnx.load(source, format="protobuf")
        except OSError as error:
            raise ModelError(f"can't read {label}: {error.strerror or one_line(error)}") from error
        except DecodeError as error:
            raise ModelError(f"{label} is not an ONNX model, or is truncated") from error
        except (onnx.checker.ValidationError, ValueError) as error:
            raise ModelError(f"can't read the external data of {label}: {one_line(error)}") from error
    if not model.graph.output or not model.opset_import:
        raise ModelError(f"{label} is not an ONNX model, or is truncated: it has no outputs or no opset")
    return model


def load_graph(source: ModelSource) -> Graph:
    model = load_model(source)
    try:
        return Graph(model)
    except (ValueError, TypeError, KeyError) as error:
        raise ModelError(f"the model holds a damaged tensor: {one_line(error)}") from error


def model_files(path: Path) -> list[Path]:
    """A model's file, and those that hold its external data."""
    try:
        tensors = onnx.load(path, format="protobuf", load_external_data=False).graph.initializer
    except (OSError, DecodeError):
        return [path]  # loading it says what is wrong
    return [path, *{path.parent / e.value for t in tensors for e in t.external_data if e.key == "location"}]


def stored_bytes(model: onnx.ModelProto) -> int:
    """The size of the model's files. Protobuf can't measure a message of over 2 GB, so large ones are summed."""
    weights = sum(tensor.ByteSize() for tensor in model.graph.initializer)
    return model.ByteSize() if weights < _PROTOBUF_LIMIT else weights


def save_model(model: onnx.ModelProto, path: Path) -> None:
    """Write a model atomically. One too large for a single file keeps its weights in `NAME.data`."""
    large = stored_bytes(model) >= _PROTOBUF_LIMIT
    with atomic(path) as scratch:
        onnx.save(model, scratch, format="protobuf", save_as_external_data=large, location=f"{path.name}.data")
