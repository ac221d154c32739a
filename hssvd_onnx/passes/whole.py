"""The option that every layer has: to stay as it is."""

from dataclasses import replace

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.passes.candidates import LayerCandidates, Sizes
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op


class Whole(LayerCandidates):
    """The layer stays one product. It is still refitted, which undoes some of the error upstream for free."""

    form = "whole"

    def __init__(self, calibrated: CalibratedModel, site: Site, untouched: bool = False) -> None:
        """An `untouched` layer is refitted only if its inputs are narrowed."""
        self._untouched, self._op = untouched, calibrated.op(site)
        self.layers, self.ranks, self.drift = (site,), np.zeros((1, 0), int), np.zeros(1)
        self._refits = isinstance(site, Layer) and not (site.shared or site.addend)
        self._refits &= site.groups == 1 or site.is_depthwise

    def ops(self, sizes: Sizes) -> list[Op]:
        inputs, outputs = sizes[self.names[0]]
        return [replace(self._op, inputs=inputs, outputs=outputs) if isinstance(self.layers[0], Layer) else self._op]

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        name = self.names[0]
        if refit and self._refits and (name in state.decodings or not self._untouched):
            layer = state.layers[name]
            if layer.groups == 1:
                (regression,) = refit.regressions([layer])
                state.update(name, *regression.refine(layer.weight))
            else:
                weight, means, wanted = refit.by_groups(layer)
                state.update(name, weight, wanted - (weight * means).sum(1))

    def refit_parameters(self, option: int) -> int:
        (site,) = self.layers
        return site.outputs if self._refits and isinstance(site, Layer) and site.bias is None else 0
