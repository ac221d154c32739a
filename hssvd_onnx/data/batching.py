"""Which axis counts samples. An axis is the batch only if a joined run gives what separate runs do."""

import logging
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.errors import ModelError, one_line

_log = logging.getLogger(__name__)


def are_independent(run: Callable[[Feed], Feed], parts: Sequence[Feed], axes: Mapping[str, int]) -> bool:
    """Whether feeds can be joined along these axes of their inputs, without changing each other's outputs."""
    try:
        apart = list(map(run, parts))
    except ModelError as error:
        _log.info("the samples don't run apart: %s", one_line(error))
        return False
    joined = parts[0] | {name: np.concatenate([part[name] for part in parts], axis) for name, axis in axes.items()}
    try:
        together = run(joined)
    except ModelError as error:
        _log.info("the model takes one sample at a time, whatever it declares: %s", one_line(error))
        return not any(axes.values())
    tensors = {name: value for name, value in together.items() if isinstance(value, np.ndarray)}
    return all(_is_joined(value, [outputs[name] for outputs in apart]) for name, value in tensors.items())


def _is_joined(whole: Array, parts: Sequence[Array]) -> bool:
    """Whether an output holds those of the separate runs, along any axis, or doesn't depend on the sample."""
    if all(part.shape == whole.shape for part in parts):
        return all(is_close(whole, part) for part in parts)
    for axis in range(whole.ndim):
        if all(part.ndim == whole.ndim and _others(part, axis) == _others(whole, axis) for part in parts):
            return is_close(whole, np.concatenate(parts, axis))
    return is_close(whole, np.stack(parts)) if len({part.shape for part in parts}) == 1 else False


def _others(value: Array, axis: int) -> tuple[int, ...]:
    return value.shape[:axis] + value.shape[axis + 1 :]


def is_close(value: Array, other: Array) -> bool:
    """Whether two results differ by no more than rounding explains."""
    if value.shape != other.shape or value.dtype.kind != "f":
        return np.array_equal(value, other)
    finite = np.isfinite(value) & (np.abs(value) < 1e9)  # masked scores would set the scale
    size, moved = (np.linalg.norm(x.astype(np.float64)) for x in (value[finite], value[finite] - other[finite]))
    return bool(moved <= (5e-3 if value.dtype.itemsize == 2 else 1e-4) * size)
