"""HSSVD: `x·W ≈ x·A·B`, with each column of `A` and row of `B` folded into a matrix and split again.

He, Zhang, Qi and Yao, 2026, doi:10.12404/j.issn.1671-1815.2503830.
"""

from collections.abc import Sequence
from dataclasses import replace

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.factorization import low_rank, recurrent
from hssvd_onnx.passes.factorization.two_level import TwoLevel, TwoLevelSettings
from hssvd_onnx.passes.lossy import LossyPass, Proposals, propose


class HssvdForms(LossyPass):
    """Two-level factors for matrices, kernels and cells. Weights that read one tensor are also tried joined."""

    name = "hssvd"

    def __init__(self, settings: TwoLevelSettings) -> None:
        self._settings = settings

    def find(self, model: CalibratedModel) -> Proposals:
        settings = self._settings
        second_level_saves = settings.for_size and not model.capabilities.stores_folded_weights
        if settings.levels is None and not second_level_saves:
            if settings.screens:  # other forms offer the first level
                return
            settings = replace(settings, levels=[[], []])

        def offers(members: Sequence[Layer]) -> list[TwoLevel]:
            return [TwoLevel(model, members, settings, self.name)]

        layers = []
        for layer in low_rank.factorizable(model):
            if layer.groups > 1 or layer.geometry.extra:
                yield Skip(layer.name, "HSSVD takes no grouped or transposed convolution")
            else:
                layers.append(layer)
        for members in (*([layer] for layer in layers), *low_rank.siblings(layers)):
            yield propose(members, offers, members)
        yield from recurrent.find_two_level(model, settings)
