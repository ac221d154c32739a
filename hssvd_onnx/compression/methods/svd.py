"""A baseline: the SVD of each weight, with ranks that keep the most energy. It needs no data."""

from collections.abc import Sequence

import numpy as np

from hssvd_onnx.compression.methods.base import Method
from hssvd_onnx.linalg.forms import Forms
from hssvd_onnx.passes import CalibratedModel, Layer, LossyPass, Proposals, propose
from hssvd_onnx.passes.factorization import low_rank


class SvdForms(LossyPass):
    """One SVD for each layer, offered at every rank."""

    name = "svd"

    def find(self, model: CalibratedModel) -> Proposals:
        for layer in low_rank.factorizable(model):
            yield propose([layer], self._offers, model, layer)

    def _offers(self, model: CalibratedModel, layer: Layer) -> list[low_rank.LowRank]:
        ranks = np.arange(1, min(layer.outputs // layer.groups, layer.columns))
        form = low_rank.pair_form(layer.geometry)
        return [low_rank.LowRank(model, [layer], form, self._weighted(model, layer), [ranks])]

    def _weighted(self, model: CalibratedModel, layer: Layer) -> list[Forms]:
        return low_rank.by_groups(model, layer)


class Svd(Method):
    name, learns = "svd", "nothing"

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [SvdForms()]
