"""Where a model will run, and what each of its nodes costs there."""

from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.targets.base import Capabilities, Op, Target, capabilities
from hssvd_onnx.targets.cpu import Cpu
from hssvd_onnx.targets.rk3588 import Rk3588

DTYPES = "i8", "fp"
__all__ = [
    "DTYPES",
    "Capabilities",
    "Cpu",
    "Op",
    "Rk3588",
    "Target",
    "as_target",
    "capabilities",
    "check_dtype",
    "choose_dtype",
    "choose_target",
]


def choose_dtype(dtype: str | None, suits_int8: bool) -> str:
    dtype = dtype or ("i8" if suits_int8 else "fp")
    one_of("--dtype", dtype, DTYPES)
    return dtype


def check_dtype(dtype: str | None, target: str | Target) -> None:
    if dtype is not None:
        one_of("--dtype", dtype, DTYPES)
    if dtype == "i8" and not isinstance(target, str):
        raise UsageError("--dtype i8 applies to the targets cpu and rk3588: your own has its `rounding`")


def as_target(found: object) -> Target:
    if not isinstance(found, Target):
        raise UsageError(f"{type(found).__name__} lacks a part of `Target`: docs/extending.md lists them")
    return found


def choose_target(name: str | Target, dtype: str) -> Target:
    if not isinstance(name, str):
        return as_target(name)
    one_of("--target", name, ("cpu", "rk3588"))
    return Cpu() if name == "cpu" else Rk3588(dtype)
