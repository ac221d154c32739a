"""How sure a mean over a few held-out samples is."""

import numpy as np
from scipy.special import stdtrit

from hssvd_onnx.arrays import Array

CONFIDENCE = 0.95


def by_group(table: Array, groups: Array) -> Array:
    """The mean of the rows in each group, so that many files of one scene weigh as much as one."""
    _, places, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    sums = np.zeros((len(sizes), *table.shape[1:]))
    np.add.at(sums, places, table)
    return sums / sizes.reshape(-1, *[1] * (table.ndim - 1))


def ratio_bound(table: Array, prior: float | Array = 0, least_groups: int | Array = 0) -> tuple[Array, Array]:
    """Each term's errors over its events, and a one-sided confidence bound, from `[groups, 2, terms]`.

    This is the ratio estimator of survey sampling. With one event in each group it is Student's bound on a mean. Where
    a few groups hold most of the events, only those count as degrees of freedom.
    """
    events = table[:, 1]
    errors = table[:, 0] * (np.count_nonzero(events, 0) >= least_groups)
    total = np.maximum(events.sum(0) + prior, 1e-30)
    ratio = errors.sum(0) / total
    if len(table) < 2:
        return ratio, ratio
    count = np.clip(
        np.square(events.sum(0)) / np.maximum(np.square(events).sum(0), 1e-30), min(len(table), 3), len(table)
    )
    spread = np.sqrt(np.square(errors - ratio * events).sum(0) * count / (count - 1)) / total
    return ratio, ratio + stdtrit(count - 1, CONFIDENCE) * spread
