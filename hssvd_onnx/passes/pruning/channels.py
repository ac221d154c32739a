"""`W₂ · f(W₁ x) ≈ W₂ M · f(W₁[kept] x)`: drop hidden channels, and predict them from those that stay."""

from dataclasses import replace
from functools import partial

import numpy as np

from hssvd_onnx.analysis.channel_groups import Hidden, find_hidden
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import Survey
from hssvd_onnx.linalg.forms import input_metric
from hssvd_onnx.linalg.selection import eliminate
from hssvd_onnx.linalg.spectra import root
from hssvd_onnx.passes.candidates import Narrowing, Proposal
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import Draft
from hssvd_onnx.targets.base import Op


class HiddenWidth(Narrowing):
    def __init__(self, survey: Survey, hidden: Hidden) -> None:
        self._survey, self._hidden = survey, hidden
        self.layers = tuple(layer for layer in survey.layers if layer in (*hidden.writers, *hidden.readers))
        self.writers = {layer.name: 1 for layer in hidden.writers}
        self.readers = {layer.name: 1 for layer in hidden.readers}
        self.ranks = np.append(survey.steps(hidden.width), hidden.width)[:, None]

    def ops(self, widths: Array) -> list[Op]:
        ops = [self._survey.ops[node] for node in self._hidden.between]
        return [replace(op, inputs=widths, outputs=widths, groups=widths if op.kind == "conv" else 1) for op in ops]

    def narrow(self, draft: Draft, kept: Array, encode: Array) -> None:
        """The layers take `encode`, and the nodes between them keep the channels `kept`."""
        self._hidden.keep(draft.graph, kept)
        for name in self.writers:
            draft.narrow_outputs(name, encode)
        for layer in self._hidden.readers:
            draft.narrow_inputs(layer.name, encode, self._survey.weighting(layer))


class HiddenChannels(HiddenWidth):
    form = "narrowed"

    def __init__(self, survey: Survey, hidden: Hidden) -> None:
        super().__init__(survey, hidden)
        # Any matrix whose Gram is the metric on the hidden channels will do, so take the shorter of two.
        readers = [
            root(w.metric) @ layer.weight if layer.window.taps == 1 else root(input_metric(layer.weight, w))
            for layer, w in zip(hidden.readers, map(survey.weighting, hidden.readers), strict=True)
        ]
        self._order, errors = eliminate(survey.weighting(hidden.readers[0]).channels, np.concatenate(readers))
        self.drift = errors[self.ranks[:, 0]]

    def build(self, draft: Draft, option: int, refit: Refit | None) -> None:
        kept = np.sort(self._order[: self.ranks[option, 0]])
        self.narrow(draft, kept, kept)


def proposals(survey: Survey) -> list[Proposal]:
    def propose(hidden: Hidden) -> list[Narrowing]:
        return [HiddenChannels(survey, hidden)]

    return [
        partial(propose, hidden) for hidden in find_hidden(survey.graph, survey.trace, survey.layers, survey.frozen)
    ]
