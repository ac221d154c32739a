"""The rank of a noisy matrix, by the analytic solution of empirical variational Bayes (Nakajima et al., 2013)."""

from collections.abc import Sequence

import numpy as np

from hssvd_onnx.arrays import Array

_TRIALS = 512


def vbmf_rank(matrix: Array) -> int:
    """The number of singular values over the threshold, at the noise variance of least free energy."""
    wide = np.asarray(matrix if len(matrix) <= matrix.shape[1] else matrix.T, np.float64)
    (short, long), powers = wide.shape, np.linalg.eigvalsh(wide @ wide.T)[::-1]
    if not powers[0] > 0:
        return 0
    powers, ratio = np.maximum(powers, 1e-14 * powers[0]) / long, short / long
    edge = 2.5129 * np.sqrt(ratio)
    threshold = (1 + edge) * (1 + ratio / edge)
    noise = powers[min(int(np.ceil(short / (1 + ratio))) - 1, short - 1) :]
    # The free energy has several local minima between these bounds, so look at all of the range.
    variances = np.geomspace(max(noise[0] / threshold, noise.mean()), powers.mean(), _TRIALS)
    x = powers / variances[:, None]
    gap = np.maximum(x, threshold) - 1 - ratio
    tau = (gap + np.sqrt(gap**2 - 4 * ratio)) / 2
    energies = x - np.log(x) + (x > threshold) * (np.log1p(tau) + ratio * np.log1p(tau / ratio) - tau)
    return int((x[energies.sum(1).argmin()] > threshold).sum())


def joined(unfoldings: Sequence[Array]) -> Array:
    """Matrices with the same rows, side by side and at one scale, so that one noise variance fits them all."""
    return np.hstack([x / max(np.sqrt(np.square(x, dtype=np.float64).mean()), 1e-30) for x in unfoldings])
