"""Where a model will run, and what each of its nodes costs there."""

from hssvd_onnx.errors import UsageError, one_of
from hssvd_onnx.targets.base import Op, Target
from hssvd_onnx.targets.cpu import Cpu
from hssvd_onnx.targets.rk3588 import Rk3588

__all__ = ["Cpu", "Op", "Rk3588", "Target", "choose_dtype", "choose_target"]


def choose_dtype(dtype: str | None, images_with_data: bool) -> str:
    dtype = dtype or ("i8" if images_with_data else "fp")
    one_of("--dtype", dtype, ("i8", "fp"))
    return dtype


def choose_target(name: str | Target, dtype: str) -> Target:
    if not isinstance(name, str):
        if not isinstance(name, Target):
            raise UsageError(f"{type(name).__name__} lacks a part of `Target`: docs/extending.md lists them")
        return name
    one_of("--target", name, ("cpu", "rk3588"))
    return Cpu() if name == "cpu" else Rk3588(dtype)
