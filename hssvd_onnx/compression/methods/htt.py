"""Hybrid tensor-trains: a share of each layer's outputs stays dense, and the rest is a tensor-train."""

from collections.abc import Sequence

from hssvd_onnx.compression.methods.base import Method
from hssvd_onnx.errors import UsageError
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes import LossyPass
from hssvd_onnx.passes.factorization.tensor_train import HypoformerForms, TensorTrainSettings


class Htt(Method):
    name, parameters, default_saving, expects_training = "htt", ("ranks", "alpha"), "size", True

    def __init__(self, options: CompressionOptions, budget: str | None) -> None:
        super().__init__(options, budget)
        self.ranks = self._ranks(2)
        self.alpha = TensorTrainSettings.alpha if options.alpha is None else options.alpha
        if not 0 <= self.alpha < 1:
            raise UsageError(f"--alpha is the share that stays dense, from 0 to below 1, not {self.alpha}")

    @property
    def fixes_ranks(self) -> bool:
        return bool(self.ranks) and not self.budget

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [HypoformerForms(TensorTrainSettings(self.alpha, self.ranks, self.fixes_ranks))]
