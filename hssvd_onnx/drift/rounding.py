"""Comparing the outputs of two models that should differ by no more than rounding."""

from collections.abc import Callable, Sequence

import numpy as np

from hssvd_onnx.arrays import Array, Feed, is_float
from hssvd_onnx.system.threads import parallel

Run = Callable[[Feed], Feed]


_MASKED = -1e4


def as_tensors(outputs: Feed) -> Feed:
    """Outputs of any type as arrays, with their floats in float32."""
    result = {}
    for name, output in outputs.items():
        value = output if isinstance(output, np.ndarray) else _flattened(output)
        if value.dtype.kind == "f":
            value = value.astype(np.float32, copy=False)
            if value.min(initial=0) == -np.inf:  # a masked score
                value = np.maximum(value, _MASKED)
        result[name] = value
    return result


def _flattened(output: object) -> Array:
    """The values in a sequence, a map or an optional."""
    if isinstance(output, list | dict):
        parts = output.values() if isinstance(output, dict) else output
        return np.concatenate([*map(_flattened, parts)] or [np.empty(0)])
    return np.empty(0) if output is None else np.ravel(np.asarray(output))


def relative_change(original: Run, new: Run, samples: Sequence[Feed]) -> float:
    """The worst output's error as a share of its size. It checks rewrites that are exact to rounding.

    An output with nothing finite in it has not been checked, so its change is infinite.
    """
    sums: dict[str, Array] = {}
    for outputs in parallel(lambda feed: (original(feed), new(feed)), samples):
        before, after = map(as_tensors, outputs)
        for name, value in before.items():
            if value.shape != after[name].shape:
                return np.inf
            if is_float(value):
                finite = np.isfinite(value)
                error, size = (
                    np.square(x, dtype=np.float64).sum() for x in (after[name][finite] - value[finite], value[finite])
                )
                parts = error, size, finite.sum(), value.size
            else:
                parts = np.sum(value != after[name]) ** 2, value.size**2, value.size, value.size
            sums[name] = sums.get(name, 0) + np.array(parts, np.float64)
    changes = [
        np.sqrt(error / max(size, 1e-30)) if seen or not count else np.inf for error, size, seen, count in sums.values()
    ]
    return float(np.nan_to_num(np.max(changes, initial=0), nan=np.inf, posinf=np.inf))
