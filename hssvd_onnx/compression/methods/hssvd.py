"""HSSVD, at given ranks, within a weight's squared error, or at ranks that the allocator chooses."""

import math
from collections.abc import Sequence

from hssvd_onnx import passes
from hssvd_onnx.compression.methods.base import Method
from hssvd_onnx.errors import UsageError
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes import ExactPass, LossyPass
from hssvd_onnx.passes.factorization.hssvd import HssvdForms
from hssvd_onnx.passes.factorization.two_level import TwoLevelSettings


class TwoLevelMethod(Method):
    """One whose `--ranks` are `RA,RB` for the second level, or `R,RA,RB` for both."""

    expects_training = True

    def __init__(self, options: CompressionOptions, budget: str | None) -> None:
        super().__init__(options, budget)
        self.ranks, mse = self._ranks(2, 3), options.mse
        if mse is not None and (self.ranks or not 0 < mse < math.inf):
            raise UsageError("--mse must be above 0, and can't go with --ranks")
        if budget and (mse or len(self.ranks) == 3):
            raise UsageError(f"--{budget} chooses the first rank: give --ranks RA,RB, or no budget")

    @property
    def fixes_ranks(self) -> bool:
        return bool(self.options.mse) or len(self.ranks) == 3

    @property
    def settings(self) -> TwoLevelSettings:
        return TwoLevelSettings(
            for_size=self.saves == "size",
            fixed=self.fixes_ranks,
            rank=self.ranks[0] if len(self.ranks) == 3 else None,
            levels=[[rank] for rank in self.ranks[-2:]] or None,
            mse=self.options.mse,
        )


class Hssvd(TwoLevelMethod):
    name, parameters, default_saving = "hssvd", ("ranks", "mse"), "size"

    def __init__(self, options: CompressionOptions, budget: str | None) -> None:
        super().__init__(options, budget)
        if options.mse:  # that bound is on the weights themselves
            self.learns = "nothing"

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [HssvdForms(self.settings)]

    def finishing_passes(self) -> Sequence[ExactPass]:
        return [] if self.saves == "size" else [passes.fold_query_key]
