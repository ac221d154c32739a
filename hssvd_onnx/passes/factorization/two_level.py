"""`W ≈ B·A`, with each row of `A` and column of `B` stored as a product of two small matrices that folds at load.

HSSVD's second level and KCPStack's CP-factored filters are this one structure. It shrinks the file, and nothing else.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.analysis.layers import Factor, Layer
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.balance import balanced
from hssvd_onnx.linalg.folding import Folds, fold_shape, true_errors
from hssvd_onnx.linalg.forms import Chain, Forms, Split
from hssvd_onnx.linalg.moments import Weighting
from hssvd_onnx.passes.candidates import Sizes
from hssvd_onnx.passes.factorization.low_rank import LowRank, pair_form, stacked
from hssvd_onnx.targets.base import Op

_LEVELS = 5
_STRUCTURED = 0.9
"""`auto` folds a factor only if its first vectors keep this share of their energy in half of their parameters."""


@dataclass(frozen=True)
class TwoLevelSettings:
    """What a user or a paper has fixed about the ranks, where the allocator would otherwise choose."""

    for_size: bool = False
    """Whether parameters are what is to be saved."""
    fixed: bool = False
    """Whether each layer gets one option."""
    screens: bool = False
    """Whether a second level is offered only to weights that show its structure."""
    rank: int | None = None
    levels: Sequence[Sequence[int] | Array] | None = None
    """For each side, the second ranks to offer, best first."""
    mse: float | None = None

    @property
    def choices(self) -> int | None:
        """How many of `levels` compete: only a budget on size can tell them apart."""
        return None if self.for_size and not self.fixed else 1


class SecondLevel:
    """The options `R, R_A, R_B` of one weight. `R_A` is on the side of its inputs, and 0 leaves a side unfolded."""

    def __init__(
        self, forms: Forms, split: Split, geometry: ConvGeometry, ranks: Array, settings: TwoLevelSettings
    ) -> None:
        self._geometry, self._values = geometry, forms.weight.size
        weight, sample = forms.weight, self._folds(balanced(split.chain(8)))
        levels = self.levels = [_levels(folds, settings, side) for side, folds in enumerate(sample)]
        grid = np.stack([x.ravel() for x in np.meshgrid(*levels, ranks, indexing="ij")], 1)
        self.ranks = grid[:, [2, 0, 1]]
        self.stored = [self.ranks[:, 0] * folds.parameters(self.ranks[:, side]) for side, folds in enumerate(sample, 1)]
        self.errors = split.errors[self.ranks[:, 0]]
        if self.ranks[:, 1:].any():
            first, second = self._folds(balanced(split.chain(ranks.max())))
            firsts = [self._unfolded(first.vectors(level)) for level in levels[0]]
            errors = true_errors(weight, forms.weighting, firsts, [second.vectors(level).T for level in levels[1]])
            self.errors = errors[..., ranks].ravel()

    def offered(self, errors: Array, settings: TwoLevelSettings) -> Array:
        """Which options to offer. Under `--mse` that is Algorithm 2's: the smallest whose true error is within it."""
        if settings.mse is None:  # those that fold, unless none can and nothing else offers plain factors
            folding = self.ranks[:, 1:].any(1)
            return np.flatnonzero(folding | (not settings.screens and not folding.any()))
        within = np.flatnonzero(2 * errors <= settings.mse * self._values)
        return within[np.argsort(np.sum(self.stored, 0)[within], kind="stable")[:1]]

    def _folds(self, chain: Chain) -> tuple[Folds, Folds]:
        first, taps = self._geometry.to_onnx(chain[0]), self._geometry.taps
        return (
            Folds(first.reshape(len(first), -1), fold_shape(first.shape[1], taps)),
            Folds(chain[1].T, fold_shape(len(chain[1]))),
        )

    def _unfolded(self, rows: Array) -> Array:
        return self._geometry.from_onnx(rows.reshape(len(rows), -1, *self._geometry.kernel))

    def rounded(self, chain: Chain, levels: Sequence[int] | Array) -> Chain:
        """What is left of a chain once it is folded."""
        first, second = self._folds(chain)
        return [self._unfolded(first.vectors(levels[0])), second.vectors(levels[1]).T]

    def store(self, graph: Graph, stem: str, chain: Chain, levels: Array, dtype: DTypeLike) -> list[str]:
        """Tensors that equal the factors, the first with a kernel's columns in ONNX's order."""
        names = []
        for index, (folds, level) in enumerate(zip(self._folds(chain), levels, strict=True)):
            name = f"{stem}.{'AB'[index]}"
            if level:
                folded = folds.at(level)
                product = graph.emit("MatMul", [folded.left.astype(dtype), folded.right.astype(dtype)], name)
                rows = graph.emit("Reshape", [product, np.array([len(folds.rows), -1])], f"{name}/unfold")
                rows = rows if np.prod(folds.shape) == folded.length else graph.part(rows, 1, 0, folded.length)
            else:
                rows = graph.store(name, folds.rows.astype(dtype))
            names.append(graph.emit("Transpose", [rows], f"{name}/columns", perm=[1, 0]) if index else rows)
        return names


def _levels(folds: Folds, settings: TwoLevelSettings, side: int) -> Array:
    """The second ranks to offer for one side: only those that save parameters."""
    most = (folds.rows.shape[1] - 1) // sum(folds.shape)
    if settings.levels is not None:
        return np.array([level for level in settings.levels[side] if level <= most] or [0])[: settings.choices]
    if settings.mse is not None:
        return np.arange(most + 1)
    spread = np.unique(np.linspace(0, most, _LEVELS + 1).round().astype(int))
    if not settings.screens:
        return spread
    kept = np.square(folds.vectors(most // 2)).sum() if most > 1 else 0
    return spread if kept > _STRUCTURED * np.square(folds.rows).sum() else spread[:1]


def first_ranks(
    calibrated: CalibratedModel, settings: TwoLevelSettings, full: int, default: int | None = None
) -> Array:
    if settings.mse is not None:
        return np.arange(1, full + 1)
    if settings.fixed:
        return np.array([min(settings.rank or default or full, full)])
    # Where only size counts, a rank need not fill the target's vectors.
    between = np.geomspace(1, full, 64).round().astype(int) if settings.for_size else np.zeros(0, int)
    return np.union1d(calibrated.steps(full + 1), between)


class TwoLevel(LowRank):
    rigid = True

    def __init__(
        self,
        calibrated: CalibratedModel,
        layers: Sequence[Layer],
        settings: TwoLevelSettings,
        name: str,
        rank: int | None = None,
    ) -> None:
        forms = stacked(calibrated, layers)
        super().__init__(calibrated, layers, pair_form(layers[0].geometry), [forms])
        split = self._splits[0]
        ranks = first_ranks(calibrated, settings, min(forms.weight.shape), rank)
        self._level = SecondLevel(forms, split, layers[0].geometry, ranks, settings)
        options = self._level.offered(self._level.errors, settings)
        self.form, self.ranks, self.drift = name, self._level.ranks[options], self._level.errors[options]
        self._stored = [stored[options] for stored in self._level.stored]

    def ops(self, sizes: Sizes) -> list[Op]:
        stored = [*self._stored, *[0] * len(self.layers)]
        return [replace(op, stored=count) for op, count in zip(super().ops(sizes), stored, strict=False)]

    def _project(self, weight: Array, weighting: Weighting, ranks: Array) -> Chain:
        """With the first factor folded, so that the refit of the second makes up for that."""
        return self._level.rounded(super()._project(weight, weighting, ranks), [ranks[1], 0])

    def _factors(self, graph: Graph, factors: list[Factor], ranks: Array) -> list[Factor]:
        first, last = factors
        chain, layer = [first.matrix, last.matrix], self.layers[0]
        rounded, mean = self._level.rounded(chain, ranks[1:]), self._weightings[0].mean
        names = self._level.store(graph, layer.name, chain, ranks[1:], layer.dtype)
        names = [name * bool(level) for name, level in zip(names, ranks[1:], strict=True)]
        inner = 0 if first.bias is None else first.bias
        shift = chain[1] @ (chain[0] @ mean + inner) - rounded[1] @ (rounded[0] @ mean + inner)
        return [replace(first, source=names[0]), replace(last, source=names[1], bias=last.bias + shift)]
