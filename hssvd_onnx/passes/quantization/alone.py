"""Quantization as a pass that runs by itself."""

from collections.abc import Iterator
from functools import partial

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.lossy import OptimizingPass
from hssvd_onnx.passes.quantization.finder import find_kernels
from hssvd_onnx.passes.quantization.kernels import Kernel


class Quantize(OptimizingPass[ModelAnalysis, list[Kernel]]):
    """Compute in int8 wherever that is faster on onnxruntime and the drift limit allows."""

    name = "quantize"

    def find(self, model: ModelAnalysis) -> Iterator[Match[list[Kernel]] | Skip]:
        """A match gives an int8 kernel that could be chosen."""
        for found in find_kernels(model, has_data=True):
            yield found if isinstance(found, Skip) else Match([found.name], partial(list, [found]))
