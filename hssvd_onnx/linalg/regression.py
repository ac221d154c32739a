"""Fitting a chain of factors to what a layer should have produced, on the patches that it really receives."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np

from hssvd_onnx.arrays import Array, Shape
from hssvd_onnx.linalg.forms import Chain, apply
from hssvd_onnx.linalg.moments import Moments, Weighting, damped, scarcity
from hssvd_onnx.linalg.spectra import solve

_WIDEST_SOLVE = 1600
_JUDGED_OUTPUTS = 64
_RIDGES = 8, 1, 0.15, 0.02, 0.002
_GROUP_RIDGE, _GROUP_ROWS = 0.02, 100
"""A group is fitted on about this many rows for each of its columns."""
_MOST_GAIN = 1.5
_ONE = np.ones((1, 1), np.float32)


class Regression:
    """Weighted least squares from `patches` to `targets`, both overwritten, with a ridge towards the starting weight.

    Rows of one sample are alike, and a few may carry most of the weight, so their number can't set the ridge. It is
    chosen on the rows from `split` on, which must come from samples of their own.
    """

    def __init__(
        self, patches: Array, targets: Array, weights: Array, kernel: Shape, split: int, variances: Array | None = None
    ) -> None:
        """With `variances`, each output is scaled up to its own."""
        self._variances = variances
        weights = weights / weights.sum()
        roots = np.sqrt(weights)
        self.mean, self._target_mean = weights @ patches, weights @ targets
        for rows, mean in ((patches, self.mean), (targets, self._target_mean)):
            rows -= mean
            rows *= roots[:, None]
        self.patches, self._targets, self._split = patches, targets, split
        self._moments = Moments(kernel)
        self._moments.add_centred(patches, roots)

    @property
    def covariance(self) -> Array:
        """Of one strip of the patches, damped for how few they are."""
        return damped(self._moments.gram, scarcity(len(self._moments.gram), self._moments.rows))

    def refine(self, weight: Array) -> tuple[Array, Array]:
        """A weight of the same shape that is no worse, and its bias."""
        (weight,) = self._restored([self._solved(weight)])
        return weight, self.bias(weight)

    def _solved(self, weight: Array) -> Array:
        return self._improved(weight, self.patches, self._moments.gram, self._moments.correlation)

    def _restored(self, chain: Chain) -> Chain:
        if self._variances is None:
            return chain
        return [*chain[:-1], chain[-1] * _gains(self._variances, np.square(apply(chain, self.patches)).sum(0))[:, None]]

    def bias(self, weight: Array) -> Array:
        """The best one for a weight."""
        return np.asarray(self._target_mean - weight @ self.mean)

    def factorize(
        self,
        weight: Array,
        metric: Array,
        project: Callable[[Array, Weighting], Chain],
        by_outputs: bool = False,
        constrained: bool = False,
    ) -> tuple[Chain, Array]:
        """A chain and its bias. `project` finds the chain nearest to a weight, perhaps `by_outputs`' true covariance.

        For a matrix this is reduced-rank regression. A kernel's projection is approximate, like a `constrained` one, so
        its last factor is then solved again on the true patches.
        """
        weight, weighting = self._solved(weight), replace(self._moments.weighting(_ONE), metric=metric)
        approximate = len(weighting.across) > 1
        if approximate and by_outputs:
            outputs = self.patches @ weight.T
            weighting = replace(
                weighting, response=damped(outputs.T @ outputs, scarcity(len(weight), self._moments.rows))
            )
        chain = project(weight, weighting)
        if (approximate or constrained) and chain[-1].shape[1] <= _WIDEST_SOLVE:
            features = apply(chain[:-1], self.patches)
            chain[-1] = self._improved(chain[-1], features, features.T @ features, _ONE)
        chain = chain if constrained else self._restored(chain)
        return chain, self._target_mean - apply(chain, self.mean[None])[0]

    def _improved(self, weight: Array, rows: Array, gram: Array, across: Array) -> Array:
        """One damped Newton step, with `across ⊗ gram` as the Gram matrix of the rows."""
        spread = np.linalg.inv(across)

        def newton(gradient: Array, strip: Array, ridge: float) -> Array:
            step = solve(damped(strip, ridge), gradient.reshape(-1, len(strip)).T).T
            return (spread @ step.reshape(len(gradient), len(across), -1)).reshape(gradient.shape)

        residual = self._targets - rows @ weight.T
        gradient = residual.T @ rows
        some = slice(None, None, -(-len(weight) // _JUDGED_OUTPUTS))
        left_out, wanted = rows[self._split :], residual[self._split :, some]
        middle = left_out.reshape(len(left_out), len(across), len(gram))[:, len(across) // 2]
        fewer, pull = gram - middle.T @ middle, gradient[some] - wanted.T @ left_out

        @cache
        def trial(index: int) -> tuple[float, float]:
            """What a ridge gains, at the best length: where the Kronecker model is wrong, a full step overshoots."""
            moved = left_out @ newton(pull, fewer, _RIDGES[index]).T
            along, size = float(np.vdot(moved, wanted)), float(np.vdot(moved, moved))
            length = float(np.clip(along / size, 0, 1)) if size > 0 else 0.0
            return length * (2 * along - length * size), length

        best = 2
        for direction in (-1, 1):
            while 0 <= best + direction < len(_RIDGES) and trial(best + direction)[0] > trial(best)[0]:
                best += direction
        (gain, length), ridge = trial(best), _RIDGES[best]
        return weight + np.float32(length) * newton(gradient, gram, ridge) if gain > 0 else weight


def _gains(wanted: Array, variances: Array) -> Array:
    """The scales that give outputs their variance back, as in REPAIR (Jordan et al., arXiv:2211.08403).

    Least squares shrinks what it can't predict. Fewer values then pass the next activation, and layer after layer the
    signal dies away.
    """
    return np.asarray(np.sqrt(wanted / np.maximum(variances, 1e-30)).clip(1, _MOST_GAIN), np.float32)


def refine_groups(
    weight: Array,
    patches: Array,
    targets: Array,
    weights: Array,
    taps: int,
    groups: int,
    variances: Array | None = None,
) -> tuple[Array, Array, Array]:
    """The same regression for all groups of a layer at once, since a depthwise one has a thousand of nine weights each.

    It returns the weight, and for each output its mean patch and its mean target.
    """
    weights = (weights / weights.sum()).astype(np.float32)
    mean, wanted = weights @ patches, weights @ targets
    if variances is not None:  # as a share of the targets' own, which holds for a part of the rows too
        variances = variances / np.maximum(weights @ np.square(targets - wanted), 1e-30)
    some = slice(None, None, max(len(patches) // (_GROUP_ROWS * weight.shape[1]), 1))
    patches, targets, roots = patches[some], targets[some], np.sqrt(weights[some])[:, None]

    def grouped(rows: Array) -> Array:
        """`[groups, columns, rows]`."""
        by_column = np.ascontiguousarray(rows.T).reshape(taps, groups, -1, len(rows))
        return np.ascontiguousarray(by_column.swapaxes(0, 1)).reshape(groups, -1, len(rows))

    x, start = grouped((patches - mean) * roots), weight.reshape(groups, -1, weight.shape[1])
    y = ((targets - wanted) * roots).T.reshape(groups, -1, len(targets))
    residual = y - start @ x
    gram = (x @ x.swapaxes(1, 2)).astype(np.float64)
    ridge = np.einsum("gkk->g", gram) / weight.shape[1] * max(_GROUP_RIDGE, 2 * weight.shape[1] / len(patches))
    step = np.linalg.solve(gram + (ridge[:, None, None] + 1e-20) * np.eye(weight.shape[1]), x @ residual.swapaxes(1, 2))
    means = np.repeat(grouped(mean[None])[:, :, 0], len(weight) // groups, 0)
    fitted = start + step.swapaxes(1, 2)
    result = fitted.reshape(weight.shape).astype(np.float32)
    if variances is not None:
        own = np.einsum("gok,gkl,gol->go", fitted, gram, fitted).ravel()
        result *= _gains(variances * np.square(y).sum(2).ravel(), own)[:, None]
    return result, means, wanted
