"""Adding up one output's errors over the held-out samples, into its drift and the figure that people know."""

from collections.abc import Sequence

import numpy as np

from hssvd_onnx.arrays import Array, Feed, is_float
from hssvd_onnx.drift.bounds import by_group, ratio_bound
from hssvd_onnx.drift.metrics import DriftMetric
from hssvd_onnx.drift.output_kinds import Reading
from hssvd_onnx.drift.results import OutputDrift

BROKEN = 100.0
"""The drift of an output that has changed shape, or is no longer finite."""
Pair = tuple[Feed, Feed]
"""The original's outputs, and the new ones."""


def is_broken(original: Array, new: Array) -> bool:
    return original.shape != new.shape or (is_float(new) and not np.isfinite(new).all())


class Tally:
    """Views may be harder or easier than real samples, which counting them `by_exposure` makes up for."""

    def __init__(self, reading: Reading, limit: float, by_exposure: bool = False) -> None:
        self._reading, self._limit, self._by_exposure = reading, limit, by_exposure
        self._terms: dict[DriftMetric, list[Array]] = {}
        self._agreement, self._is_broken = np.zeros((2, 1)), False

    def add(self, steps: Sequence[Pair]) -> None:
        """One sample: a single step, or all the steps of a sequence. An inner tensor that is missing is passed over."""
        for metric in (metric for metric in self._reading.all if metric.name in steps[0][1]):
            values = [(original, new[metric.name]) for original, new in steps]
            self._is_broken |= any(is_broken(original[metric.name], value) for original, value in values)
            values = [pair for pair in values if pair[1].size and not self._is_broken]
            terms = sum((metric.terms(*pair) for pair in values), np.zeros((2, 1)))
            if self._by_exposure and values:
                terms[1, 0] *= metric.exposure(values[0][0])
            self._terms.setdefault(metric, []).append(terms)
            if metric is self._reading.metrics[0]:
                self._agreement = sum((metric.agreement(*pair) for pair in values), self._agreement)

    def drift(self, groups: Array | None = None) -> OutputDrift:
        """`groups` has a number for each sample. Without it they are all independent."""
        first = self._reading.metrics[0]
        count = len(self._terms[first])
        if self._is_broken:
            return OutputDrift(
                first.name, first.kind, BROKEN, BROKEN, self._limit, first.agreement_name, None, count, count
            )
        bounds, are_over = {}, np.zeros(count, bool)
        for metric, terms in self._terms.items():
            table = np.array(np.broadcast_arrays(*terms))
            table[:, 0] *= first.limit / metric.limit  # in the units of the first, so that one limit holds them all
            grouped = table if groups is None else by_group(table, groups)
            bounds[metric] = np.max(ratio_bound(grouped, metric.prior, metric.least_groups), 1)
            are_over |= (table[:, 0] > self._limit * (table[:, 1] + metric.prior)).any(1)
        binding = max(bounds, key=lambda metric: float(bounds[metric][1]))
        same, answers = self._agreement.sum(1) if first.counts_answers else (count - are_over.sum(), count)
        return OutputDrift(
            name=first.name,
            kind=first.kind,
            drift=float(max(drift for drift, _ in bounds.values())),
            upper=float(bounds[binding][1]),
            limit=self._limit,
            agreement_name=first.agreement_name,
            agreement=first.figure(self._agreement) if self._agreement[1].any() else None,
            changed=int(answers - same),
            answers=int(answers),
            limited_by=binding.kind if binding in self._reading.doubts and binding.kind != first.kind else "",
        )
