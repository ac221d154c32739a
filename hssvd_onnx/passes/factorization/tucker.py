"""Tucker-2 as 1×1, k×k, 1×1, and with its factors multiplied into the cores so that each layer stays one layer."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy import linalg

from hssvd_onnx.analysis.channel_groups import ChannelGroup
from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.linalg.forms import Forms, input_metric
from hssvd_onnx.linalg.spectra import principal, tail_errors
from hssvd_onnx.linalg.vbmf import joined, vbmf_rank
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.candidates import Candidates
from hssvd_onnx.passes.factorization import low_rank
from hssvd_onnx.passes.lossy import LossyPass, Proposals, propose
from hssvd_onnx.passes.pruning.channels import GroupWidth, find_groups
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState

_ITERATED = replace(low_rank.TUCKER, split=partial(Forms.tucker, steps=4))
"""Without data nothing is refitted, so the bases are refined against each other."""


def _boundary(writers: Sequence[Layer], readers: Sequence[Layer]) -> Array:
    """The writers' output unfoldings beside the readers' input unfoldings."""
    return joined([*(x.weight for x in writers), *(x.weight.reshape(-1, x.inputs).T for x in readers)])


def _rank(calibrated: CalibratedModel, boundary: Array) -> int:
    """Trained weights have no clean noise floor, so VBMF can find next to nothing. It gets the target's least step."""
    step = calibrated.target.rank_step(len(boundary))
    return min(-(-max(vbmf_rank(boundary), 1) // step) * step, len(boundary))


def _neighbours(calibrated: CalibratedModel) -> Iterator[tuple[Layer, Layer]]:
    """Each layer, after the nearest one before it that writes as many channels as it reads."""
    plain = {layer.output: layer for layer in (*calibrated.layers, *calibrated.frozen) if layer.groups == 1}
    for reader in plain.values():
        names = [reader.input]
        for name in names:
            if (writer := plain.get(name)) and writer.outputs == reader.inputs:
                yield writer, reader
                break
            if not writer and (node := calibrated.graph.producers.get(name)):
                names += [read for read in node.reads if read in calibrated.trace.live and read not in names]


class TuckerForms(LossyPass):
    """Tucker-2 for kernels, and plain low rank for matrices. With `fixed`, only kernels, at the ranks of joint VBMF."""

    name = "tucker"

    def __init__(self, fixed: bool) -> None:
        self._fixed = fixed

    def find(self, model: CalibratedModel) -> Proposals:
        pairs = list(_neighbours(model)) if self._fixed else []

        def offers(layer: Layer) -> list[Candidates]:
            form = low_rank.MATRIX if layer.geometry.taps == 1 else low_rank.TUCKER if model.samples else _ITERATED
            ranks = None
            if self._fixed:
                before = _boundary([writer for writer, reader in pairs if reader is layer], [layer])
                after = _boundary([layer], [reader for writer, reader in pairs if writer is layer][:1])
                ranks = [np.array([_rank(model, boundary)]) for boundary in (before, after)]
            return [low_rank.LowRank(model, [layer], form, low_rank.by_groups(model, layer), ranks)]

        for layer in low_rank.factorizable(model):
            if self._fixed and (layer.geometry.taps == 1 or layer.groups > 1):
                yield Skip(layer.name, "VBMF gives ranks only for k×k convolutions with one group")
            else:
                yield propose([layer], offers, layer)


class PrincipalChannels(GroupWidth):
    """Both layers move to the principal components of their boundary, which the activation between them doesn't
    commute with. So they take the basis of that subspace which is nearest to a subset of the channels."""

    form = "tucker-pca"

    def __init__(self, calibrated: CalibratedModel, group: ChannelGroup, fixed: bool) -> None:
        super().__init__(calibrated, group)
        boundary, weighting = _boundary(group.writers, group.readers), calibrated.weighting(group.readers[0])
        metric = sum(input_metric(layer.weight, calibrated.weighting(layer)) for layer in group.readers)
        grams = [weighting.channels, metric] if calibrated.samples else [boundary @ boundary.T]
        gram = np.array([x / max(np.trace(x), 1e-30) for x in grams], np.float32).mean(0)
        self._basis = principal(gram, np.eye(group.width, dtype=np.float32))
        if fixed:
            self.ranks = np.unique([_rank(calibrated, boundary), group.width])[:, None]
        self.energy = float(np.sum(metric * weighting.channels) / 2)
        self.drift = 2 * self.energy * tail_errors(self._basis.energies)[self.ranks[:, 0]]

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        components = self._basis.encode[: self.ranks[option, 0]]
        kept = np.sort(linalg.qr(components, mode="r", pivoting=True)[1][: len(components)])
        self.narrow(state, kept, linalg.polar(components[:, kept].T)[0] @ components)


class TuckerPcaForms(LossyPass):
    """Move the channels between two layers to their principal components, and keep the first."""

    name = "tucker-pca"

    def __init__(self, fixed: bool) -> None:
        self._fixed = fixed

    def find(self, model: CalibratedModel) -> Proposals:
        return find_groups(model, lambda group: PrincipalChannels(model, group, self._fixed))
