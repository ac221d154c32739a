"""KCPStack, at its paper's ranks unless there is something to search for."""

from collections.abc import Sequence

from hssvd_onnx.compression.methods.hssvd import TwoLevelMethod
from hssvd_onnx.passes import ExactPass, LossyPass
from hssvd_onnx.passes.factorization.kcpstack import AddShortcuts, KcpstackForms


class Kcpstack(TwoLevelMethod):
    name, parameters = "kcpstack", ("ranks", "shortcut")

    @property
    def fixes_ranks(self) -> bool:
        return super().fixes_ranks or not self._has_goal

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [KcpstackForms(self.settings)]

    def preparing_passes(self) -> Sequence[ExactPass]:
        return [AddShortcuts()] if self.options.shortcut else []
