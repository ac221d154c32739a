"""Turning inputs into constants. The model's metadata records their values."""

import copy
import json
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike
from onnx import ValueInfoProto

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.errors import ModelError, UsageError
from hssvd_onnx.graph.branches import BRANCHES, conditionals, inline
from hssvd_onnx.graph.graph import Graph, declared_shape, element_type
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import fits

_KEY = "fixed_inputs"


def fixed_inputs(graph: Graph) -> Feed:
    """The inputs that a model once had, each with the value that it was fixed at."""
    text = next((entry.value for entry in graph.shell.metadata_props if entry.key == _KEY), "{}")
    try:
        return {name: np.array(value) for name, value in json.loads(text).items()}
    except (ValueError, AttributeError) as error:
        raise ModelError(f"the model's metadata {_KEY!r} is not a JSON object of inputs and values") from error


def describe_fixed(graph: Graph) -> list[str]:
    """A note for each."""
    values = fixed_inputs(graph).items()
    return [f"the input {name!r} is fixed at {value.tolist()}, and can no longer be fed" for name, value in values]


def fix_inputs(graph: Graph, given: Mapping[str, ArrayLike]) -> Graph:
    """A copy without these inputs, and without the branches that they rule out."""
    if not given:
        return graph
    inputs = {value.name: value for value in graph.inputs}
    if unknown := [name for name in given if name not in inputs]:
        raise UsageError(f"--fix names {unknown[0]!r}, but the model's inputs are {list(inputs)}")
    if len(given) == len(inputs):
        raise UsageError("--fix must leave the model at least one input")
    values = {name: _conformed(inputs[name], value) for name, value in given.items()}
    record = {name: value.tolist() for name, value in (fixed_inputs(graph) | values).items()}
    graph = graph.copy()
    shell = graph.shell = copy.deepcopy(graph.shell)
    for value in [value for value in shell.graph.input if value.name in values]:
        shell.graph.input.remove(value)
    entry = next((entry for entry in shell.metadata_props if entry.key == _KEY), None)
    (entry or shell.metadata_props.add(key=_KEY)).value = json.dumps(record)
    graph.inputs = [value for value in graph.inputs if value.name not in values]
    graph.tensors.update(values)
    _take_constant_branches(graph)
    return graph


def _conformed(declared: ValueInfoProto, given: ArrayLike) -> Array:
    """A single number fills the input."""
    value, dtype, shape = np.asarray(given), element_type(declared), declared_shape(declared)
    with np.errstate(all="ignore"):
        cast = value.astype(dtype) if value.dtype.kind in "fiub" else None
    if cast is None or not (np.isfinite(cast).all() if dtype.kind == "f" else np.array_equal(cast, value)):
        raise UsageError(f"--fix gives {declared.name!r} the value {value.tolist()!r}, but it takes {dtype.name}")
    sizes = [size if isinstance(size, int) else 1 for size in shape or ()]
    if not cast.ndim:
        return np.full(sizes, cast)
    cast = cast.reshape(sizes) if shape is not None and cast.size == np.prod(sizes) else cast
    if not fits(cast.shape, shape):
        raise UsageError(f"--fix gives {declared.name!r} {cast.size} values, but it has the shape {shape}")
    return cast


def _take_constant_branches(graph: Graph) -> None:
    fed = {value.name for value in graph.inputs}

    def is_known(name: str) -> bool:
        return fed.isdisjoint([name, *(read for node in graph.upstream([name]) for read in node.reads)])

    while node := next((x for x in conditionals(graph) if is_known(x.inputs[0])), None):
        inline(graph, node, BRANCHES[Session(graph, node.inputs)({})[node.inputs[0]].item()])
