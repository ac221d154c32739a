"""Low-rank forms of a weight, each giving its error at every rank and its factors at any one.

A chain is a list of matrices, first to last. Each contracts the trailing axes of the patches that reach it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.linalg.moments import Weighting, damped
from hssvd_onnx.linalg.spectra import Basis, kron_apply, principal, tail_errors, weighted_svd

Chain = list[Array]


@dataclass(frozen=True)
class Split:
    errors: Array
    """Indexed by the ranks, with an axis for each bottleneck."""
    chain: Callable[..., Chain]
    """The factors at the given ranks."""


def apply(chain: Sequence[Array], patches: Array) -> Array:
    rows = len(patches)
    for matrix in chain:
        patches = patches.reshape(-1, matrix.shape[1]) @ matrix.T
    return patches.reshape(rows, -1)


def compose(chain: Sequence[Array]) -> Array:
    """The one weight that a chain equals."""
    weight = chain[-1]
    for matrix in reversed(chain[:-1]):
        weight = (weight.reshape(-1, len(matrix)) @ matrix).reshape(len(weight), -1)
    return weight


class Forms:
    """The forms of one weight under one weighting. They share their eigenproblems."""

    def __init__(self, weight: Array, weighting: Weighting) -> None:
        self.weight, self.weighting = weight, weighting

    def matrix(self) -> Split:
        """`A`, then `B`, of a matrix or of a kernel with one axis."""
        w = self.weighting
        return self._pair(*weighted_svd(self.weight, [w.metric], [w.across, w.strip]))

    def output(self) -> Split:
        """k×k to fewer channels, then 1×1."""
        basis = self._outputs
        return Split(tail_errors(basis.energies), lambda r: [basis.encode[:r] @ self.weight, basis.decode[:, :r]])

    def input(self) -> Split:
        """1×1 to fewer channels, then k×k."""
        basis = self._inputs
        return Split(tail_errors(basis.energies), lambda r: [basis.decode[:, :r].T, self._encoded(self.weight, r)])

    def spatial(self) -> Split:
        """k×1, then 1×k."""
        w = self.weighting
        return self._pair(*weighted_svd(self.weight.reshape(-1, len(w.strip)), [w.metric, w.across], [w.strip]))

    def tucker(self, steps: int = 0) -> Split:
        """1×1, k×k, 1×1: the higher-order SVD along both channel axes, then `steps` that each refit one of them."""
        inputs, outputs, taps = self._inputs, self._outputs, self.weighting.taps
        core = self._encoded(outputs.encode @ self.weight, len(inputs.energies)).reshape(
            len(self.weight), len(taps), -1
        )
        energy = np.maximum(np.einsum("oti,oti->io", taps @ core, core), 0)
        kept = np.pad(energy.cumsum(0, dtype=np.float64).cumsum(1), ((1, 0), (1, 0)))
        # The tails of the two bases bound the error from below, and that of the outputs is measured, not modelled.
        errors = np.maximum((kept[-1, -1] - kept) / 2, tail_errors(outputs.energies))

        def chain(first: int, second: int) -> Chain:
            left, right, w = outputs, inputs, self.weighting
            for step in range(steps):
                if step % 2:
                    kept = (self.weight.reshape(-1, len(w.channels)) @ right.encode[:first].T).reshape(
                        *core.shape[:2], -1
                    )
                    left = principal(np.tensordot(kept, taps @ kept, ((1, 2), (1, 2))), w.metric)
                else:
                    kept = (left.encode[:second] @ self.weight).reshape(-1, *core.shape[1:])
                    right = principal(np.tensordot(kept, taps @ kept, ((0, 1), (0, 1))), w.channels)
            kept = (left.encode[:second] @ self.weight).reshape(-1, core.shape[2]) @ right.encode[:first].T
            return [right.decode[:, :first].T, kept.reshape(len(left.encode[:second]), -1), left.decode[:, :second]]

        return Split(errors, chain)

    def _pair(self, energies: Array, second: Array, first: Array) -> Split:
        return Split(tail_errors(energies), lambda r: [first[:r], second[:, :r].reshape(len(self.weight), -1)])

    def _encoded(self, weight: Array, rank: int) -> Array:
        encode = self._inputs.encode[:rank]
        return np.asarray(weight.reshape(-1, encode.shape[1]) @ encode.T).reshape(len(weight), -1)

    @cached_property
    def _outputs(self) -> Basis:
        w = self.weighting
        response = self.weight @ kron_apply([w.across, w.strip], self.weight.T) if w.response is None else w.response
        return principal(response, w.metric)

    @cached_property
    def _inputs(self) -> Basis:
        return principal(input_metric(self.weight, self.weighting), self.weighting.channels)


def low_rank(matrix: Array, rank: int, inputs: Array | None = None) -> tuple[Array, Array]:
    """`B, A` with the least error in `matrix · x ≈ B · A · x`, over the rows `x` of `inputs` or else over all `x`."""
    weight = np.asarray(matrix, np.float64)
    weighting = Weighting.plain(weight)
    if inputs is not None:
        weighting = replace(weighting, strip=damped(np.asarray(inputs.T, np.float64) @ inputs, 1e-6))
    first, second = Forms(weight, weighting).matrix().chain(rank)
    return second, first


def input_metric(weight: Array, weighting: Weighting) -> Array:
    """How much an error in the input's channels matters: `Wᵀ (metric ⊗ taps) W`."""
    unfolded = weight.reshape(-1, len(weighting.channels))
    return np.asarray(unfolded.T @ kron_apply([weighting.metric, weighting.taps], unfolded))
