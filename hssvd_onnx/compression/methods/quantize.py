"""int8 alone: every layer keeps its shape."""

from collections.abc import Sequence

from hssvd_onnx.compression.methods.auto import Recipe
from hssvd_onnx.errors import UsageError
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes import LossyPass


class Unchanged(Recipe):
    """For an export, which may quantize but has nothing else to choose."""

    name = "quantize"

    def lossy_passes(self) -> Sequence[LossyPass]:
        return []


class QuantizeOnly(Unchanged):
    def __init__(self, options: CompressionOptions, budget: str | None) -> None:
        super().__init__(options, budget)
        if options.dtype != "i8" or options.target != "cpu":
            raise UsageError("--method quantize needs --dtype i8 and the target cpu: for an NPU, use `export`")
        if budget or any(isinstance(rewrite, LossyPass) for rewrite in options.rewrites):
            raise UsageError("--method quantize changes no layer's shape, so it takes no budget and no lossy pass")

    def check_without_data(self) -> None:
        """Dynamic quantization needs none."""
