"""Tucker-2 and its variant that adds no layer, at the ranks of VBMF unless there is something to search for."""

from collections.abc import Sequence

from hssvd_onnx.compression.methods.base import Method
from hssvd_onnx.errors import UsageError
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes import LossyPass
from hssvd_onnx.passes.factorization.tucker import TuckerForms, TuckerPcaForms


class Tucker(Method):
    name, expects_training = "tucker", True

    @property
    def fixes_ranks(self) -> bool:
        return not self._has_goal

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [TuckerForms(self.fixes_ranks)]


class TuckerPca(Tucker):
    name = "tucker-pca"

    def __init__(self, options: CompressionOptions, budget: str | None) -> None:
        super().__init__(options, budget)
        if options.finetune is None:
            raise UsageError("--method tucker-pca changes the basis across activations, so it needs --finetune")

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [TuckerPcaForms(self.fixes_ranks)]
