"""True shapes, found by running the graph once: files declare wrong ones, and inference gives up on dynamic ones."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import shape_inference

from hssvd_onnx.arrays import Array, Feed, Shape, is_float
from hssvd_onnx.errors import ModelError, UsageError
from hssvd_onnx.graph.graph import Graph, declared_shape, element_type
from hssvd_onnx.graph.operators import (
    SHAPE_ONLY,
)
from hssvd_onnx.graph.runtime import Session, extract
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

_SMALL = 16
_OTHER_SIZES = 48, 32, 256, 3
"""To try for dynamic axes. Files often declare a size as free although the model takes only one."""


@dataclass(frozen=True)
class Trace:
    """What every tensor looked like for one sample."""

    feed: Feed
    shapes: dict[str, Shape]
    dtypes: dict[str, np.dtype[Any]]
    values: dict[str, Array]
    """Those of scalars and shape vectors."""
    live: frozenset[str]
    """The tensors that depend on an input's values, and not only on its shape."""


def depending_on(graph: Graph, names: Iterable[str]) -> set[str]:
    """These tensors, and all that depend on their values and not only on their shapes."""
    found = set(names)
    for node in graph.nodes:
        if node.op not in SHAPE_ONLY and found.intersection(node.reads):
            found.update(filter(None, node.outputs))
    return found


def trace(graph: Graph, feed: Feed) -> Trace:
    nodes = graph.nodes
    names = [name for node in nodes for name in node.outputs if name and (graph.readers(name) or name in graph.outputs)]
    computed = Session(graph, names, optimize=False)(feed) if names else {}
    tensors = {name: v for name, v in (graph.tensors | feed | computed).items() if isinstance(v, np.ndarray)}
    return Trace(
        feed,
        {name: value.shape for name, value in tensors.items()},
        {name: value.dtype for name, value in tensors.items()},
        {name: value for name, value in tensors.items() if value.size <= _SMALL},
        frozenset(depending_on(graph, feed)),
    )


def fixed_size(graph: Graph, name: str, axis: int) -> int | None:
    """A tensor's size along an axis, if that is the same for every input that the model declares."""
    shape = inferred_shapes(graph, [name])[name]
    return size if shape and isinstance(size := shape[axis], int) else None


def inferred_shapes(graph: Graph, names: Sequence[str]) -> dict[str, tuple[int | str, ...] | None]:
    """What follows from the declared inputs alone."""
    inferred = shape_inference.infer_shapes(extract(graph, names, {})[0], data_prop=True).graph
    known = [value for value in (*inferred.input, *inferred.output, *inferred.value_info) if declared_shape(value)]
    return {name: next((declared_shape(value) for value in known if value.name == name), None) for name in names}


def check_shapes(graph: Graph, shapes: Mapping[str, Shape]) -> None:
    """Refuse an `--input-shape` that the model doesn't allow."""
    declared = {value.name: declared_shape(value) for value in graph.inputs}
    for name, shape in shapes.items():
        if name not in declared:
            raise UsageError(f"--input-shape names {name!r}, but the model's inputs are {list(declared)}")
        if not fits(shape, declared[name]) or min(shape, default=1) < 1:
            raise UsageError(f"--input-shape gives {name!r} the shape {shape}, but the model takes {declared[name]}")


def fits(shape: Shape, declared: tuple[int | str, ...] | None) -> bool:
    return declared is None or (
        len(shape) == len(declared) and all(isinstance(d, str) or d == n for n, d in zip(shape, declared, strict=True))
    )


def synthetic_feed(
    graph: Graph, shapes: Mapping[str, Shape], seed: int = 0, like: Feed | None = None, size: int = 0
) -> Feed:
    """Random inputs at `shapes`, or at guessed ones. They may check an exact rewrite, and never justify a lossy one.

    Inputs that `shapes` doesn't name come from the real sample `like` where they can. `size` replaces the guesses.
    """
    check_shapes(graph, shapes)
    rng = np.random.default_rng(seed)
    declared = {value.name: declared_shape(value) or () for value in graph.inputs}
    named = {
        axis: n
        for name, shape in shapes.items()
        for axis, n in zip(declared[name], shape, strict=False)
        if isinstance(axis, str) and axis != "?"
    }
    feed = {}
    for value in graph.inputs:
        name, axes = value.name, declared[value.name]
        if not value.type.HasField("tensor_type"):
            raise ModelError(f"the input {name!r} is not a tensor")
        dtype = element_type(value)
        usual = (
            like[name].shape
            if like
            else tuple(_guess(axes, index, dtype.kind == "f", size) for index in range(len(axes)))
        )
        shape = shapes.get(name) or tuple(named.get(str(a), n) for a, n in zip(axes, usual, strict=False))
        if like:
            feed[name] = np.resize(like[name], shape or usual)
        elif dtype.kind == "f" and "scale" in name.lower():
            feed[name] = np.asarray(rng.uniform(0.5, 1, shape), dtype)
        elif dtype.kind == "i" and "len" in name.lower() and len(shape) < 2:
            feed[name] = np.full(shape, next((x.shape[1] for x in feed.values() if x.ndim > 1), 1), dtype)
        elif dtype.kind == "f" and "mask" not in name.lower():
            feed[name] = np.asarray(rng.standard_normal(shape), dtype)
        elif dtype == np.uint8 or _are_ids(graph, name):
            feed[name] = np.asarray(rng.integers(0, _id_limit(graph, name), shape), dtype)
        elif name in ("sr", "sample_rate"):
            feed[name] = np.full(shape, 16000, dtype)
        elif seed % 2 and shape and "mask" in name.lower():  # all ones would hide what a rewrite does to masking
            feed[name] = np.broadcast_to(np.arange(shape[-1]) <= shape[-1] // 2, shape).astype(dtype)
        else:
            feed[name] = np.ones(shape, dtype) if "type" not in name.lower() else np.zeros(shape, dtype)
    return feed


def synthetic_feeds(graph: Graph, session: Session, shapes: Mapping[str, Shape], count: int) -> list[Feed]:
    """Made-up inputs that the model is known to run on."""
    for size in (0, *_OTHER_SIZES):
        with Tolerating(_log, "the guessed input sizes don't run, so others are tried", ModelError):
            feeds = [synthetic_feed(graph, shapes, seed, size=size) for seed in range(count)]
            outputs = session(feeds[0])
            if any(is_float(value) and np.isnan(value).any() for value in outputs.values()):  # as after a logarithm
                return [{name: np.asarray(abs(x)) if is_float(x) else x for name, x in f.items()} for f in feeds]
            return feeds
    tried = {name: value.shape for name, value in synthetic_feed(graph, shapes).items()}
    raise UsageError(f"the model doesn't run on made-up inputs {tried}: give --input-shape or --calib")


def _guess(axes: tuple[int | str, ...], index: int, is_float: bool, size: int) -> int:
    axis = axes[index]
    if isinstance(axis, int):
        return axis
    if index == 0 or "batch" in axis.lower() or (len(axes) == 3 and index == 1 and axes[0] in (2, 4)):  # stacked states
        return 1
    if size:
        return size
    if len(axes) == 2 and is_float:  # a waveform
        return 512
    return 224 if len(axes) == 4 and (axes[1] in (1, 3) or axes[3] in (1, 3)) else 64


def _are_ids(graph: Graph, name: str) -> bool:
    indexes = any(node.op == "Gather" and node.inputs[0] in graph.tensors for node in graph.readers(name))
    return ("ids" in name.lower() or indexes) and "type" not in name.lower()


def _id_limit(graph: Graph, name: str) -> int:
    """The size of the table that an integer input indexes, or a number that any vocabulary exceeds."""
    tables = [graph.tensors.get(node.inputs[0]) for node in graph.readers(name) if node.op == "Gather"]
    return min((len(table) for table in tables if table is not None), default=32)
