"""Choosing among the restructuring changes, at the same price of drift as ranks and widths, and making them."""

import logging
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.statistics import LayerStatistics, Statistics
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.proposals import find_all
from hssvd_onnx.compression.search import Search
from hssvd_onnx.compression.working import Contribution, WorkingModel, apply_exact
from hssvd_onnx.passes import Refit, RewriteState, merge_linear_layers
from hssvd_onnx.passes.restructuring.base import Change, ProbedModel, edited
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.system.progress import track

_log = logging.getLogger(__name__)
_REFITTED = 0.7
"""The share of a change's measured drift that is left once the later layers have been refitted."""
_COMPOUNDS = 4
_STEP = 2e-4
"""Savings that differ by less than this count as equal."""

Curve = tuple[Array, Array]
"""The shares of the cost that ranks and widths can keep, from 1 down, and the drift at each."""


class _Bundle(NamedTuple):
    """Some changes together."""

    kept: float
    drift: float
    changes: tuple[Change, ...]


def expected_drift(changes: Sequence[Change]) -> float:
    return _REFITTED * sum(change.drift for change in changes)


class Restructuring:
    """The measured changes of one model. `search` has the same model's ranks and widths, which they compete with."""

    def __init__(self, context: Context, search: Search) -> None:
        self._context, self._search = context, search
        self.skipped: dict[str, str] = {}
        self._compounded: dict[float, float] = {}
        """The drift of some changes together, by the sum of their own."""

    @cached_property
    def _groups(self) -> list[Sequence[Change]]:
        """One change of each may be taken."""
        context, calibrated, trials = self._context, self._search.calibrated, self._search.trials
        if not (trials and (passes := context.method.restructuring_passes())):
            return []
        cost = budgets.cost_of(context.method.saves, calibrated.target)
        model = ProbedModel(**calibrated.fields, trials=trials, cost=cost, is_gated=context.method.limits_drift)
        matches, self.skipped = find_all(passes, model)
        groups = [match.apply() for match in track(matches, "trying other structures", context.options.progress)]
        trials.rest()
        for x in (change for group in groups for change in group):
            _log.debug("%s at %s saves %.3g for a drift of %.3g", x.description, x.layers[0], x.saving, x.drift)
        return groups

    @cached_property
    def _bundles(self) -> list[_Bundle]:
        """A change of positions keeps a share of whatever the others leave."""
        moving = [change for group in self._groups for change in group if change.moves_positions]
        others = _frontier([[x for x in group if not x.moves_positions] for group in self._groups])
        moved = (
            _Bundle(y.kept * (1 - x.saving), y.drift + expected_drift([x]), (x, *y.changes))
            for x in moving
            for y in others
        )
        return [*others, *moved]

    @property
    def has_changes(self) -> bool:
        return len(self._bundles) > 1

    def for_share(self, share: float, curve: Curve) -> tuple[Change, ...]:
        """Those in the plan with the least drift that keeps this share, or failing that the cheapest."""
        kept = np.array([bundle.kept for bundle in self._bundles])
        rest = np.interp(-share / kept, -curve[0], np.sqrt(curve[1]), right=np.inf) ** 2
        if not np.isfinite(rest).any():
            return self._bundles[int(kept.argmin())].changes
        for _ in range(_COMPOUNDS):
            if not self._try_together(self._bundles[int((self._drifts() + rest).argmin())].changes):
                break
        return self._bundles[int((self._drifts() + rest).argmin())].changes

    def _try_together(self, changes: Sequence[Change]) -> bool:
        """Changes that are harmless alone may compound, as dropped blocks do. Returns whether anything was learnt."""
        part, trials = [x for x in changes if not x.moves_positions], self._search.trials
        if not trials or len(part) < 2 or (alone := expected_drift(part)) in self._compounded or alone <= 0:
            return False
        graph = edited(self._search.calibrated, (change.apply for change in part))
        together = _REFITTED * float(trials.losses(graph, graph.inputs[0].name, trials.usual).mean())
        _log.info("%d changes add up to a drift of %.3g, and together have %.3g", len(part), alone, together)
        self._compounded[alone] = max(together, alone)
        return True

    def _drifts(self) -> Array:
        """Of each bundle. The excess of a sum grows with its square, at the rate of the nearest that were measured."""
        alone = np.array([expected_drift([x for x in y.changes if not x.moves_positions]) for y in self._bundles])
        counts = np.array([sum(not x.moves_positions for x in y.changes) for y in self._bundles])
        sums, together = np.array(sorted(self._compounded.items()) or [(1, 1)]).T
        excess = alone**2 * np.interp(alone, sums, (together - sums) / sums**2) * (counts > 1)
        return np.asarray([bundle.drift for bundle in self._bundles] + excess)

    def for_drift(self, drift: float, curve: Curve) -> tuple[Change, ...]:
        """Those in the cheapest plan with at most this predicted drift."""
        kept, drifts = np.array([bundle[:2] for bundle in self._bundles]).T
        totals = kept * np.interp(np.sqrt((drift - drifts).clip(0)), np.sqrt(curve[1]), curve[0])
        return self._bundles[int(np.where(drifts <= drift, totals, np.inf).argmin())].changes

    def apply(self, model: WorkingModel, changes: Sequence[Change]) -> WorkingModel:
        """Positions change first, since the layers on new positions can only be fitted to a model that has them too."""
        _log.info("restructuring: %s", dict(Counter(change.description for change in changes)))
        analysis, contributions = model.analysis, list(model.contributions)
        for moves in (True, False):
            if not (part := [x for x in changes if x.moves_positions == moves]):
                continue
            changed = analysis.of(edited(analysis, (change.apply for change in part)))
            each = budgets.time_saved(analysis, changed) / sum(change.saving for change in part)
            contributions += [Contribution(x.axis, [x.description], each * x.saving, expected_drift([x])) for x in part]
            if moves and self._context.method.budget:  # only the last layers could be fitted, and the search does that
                analysis = changed
            else:
                analysis = self._refitted(changed, _mirrored(analysis, part), {x for c in part for x in c.layers})
        restructured = replace(
            model,
            analysis=analysis,
            unrestructured=model.unrestructured or model.analysis,
            teacher=_mirrored(model.teacher or model.analysis, changes),
            changes=(*model.changes, *changes),
            contributions=tuple(contributions),
            quantized=None,
        )
        return apply_exact(self._context, restructured, [merge_linear_layers])

    def _refitted(self, model: ModelAnalysis, teacher: ModelAnalysis, changed: set[str]) -> ModelAnalysis:
        """In a hurry, since the search for ranks that follows refits every layer again."""
        before, options = self._search.calibrated, self._context.options
        known = {x.name: (before.op(x).positions, before.statistics.layers[x.name]) for x in before.sites}
        layers = [layer for layer in model.layers if layer.name in known]
        statistics = {
            x.name: known[x.name][1] if known[x.name][0] == model.op(x).positions else LayerStatistics([], [])
            for x in layers
        }
        calibrated = replace(before, **vars(model), sites=layers, statistics=Statistics(statistics), teacher=teacher)
        first = min((place for place, x in enumerate(before.sites) if x.name in changed), default=0)
        later = {site.name for site in before.sites[first:]}
        if not (fitted := [x for x in layers if x.name in later and calibrated.is_in_teacher(x.output)]):
            return model
        state = RewriteState.of(model.graph, layers)
        refit = Refit(calibrated, state, options.seed, hurried=True)
        for layer in track(fitted, "refitting", options.progress):
            with state.graph.rewriting([layer.name]):
                Whole(calibrated, layer).build(state, 0, refit)
        return model.of(state.graph)


def _frontier(groups: Sequence[Sequence[Change]]) -> list[_Bundle]:
    """A knapsack: for each saving, the changes with the least drift, one from each group at most."""
    frontier = [_Bundle(1, 0, ())]
    for group in filter(None, groups):
        grown = (
            _Bundle(y.kept - x.saving, y.drift + expected_drift([x]), (*y.changes, x)) for x in group for y in frontier
        )
        ordered, frontier = sorted([*frontier, *grown], key=lambda bundle: bundle.drift), []
        for bundle in ordered:
            if not frontier or 0 < bundle.kept <= frontier[-1].kept - _STEP:
                frontier.append(bundle)
    return frontier


def _mirrored(teacher: ModelAnalysis, changes: Sequence[Change]) -> ModelAnalysis:
    mirrors, graph = [change.mirror for change in changes if change.mirror], teacher.graph.copy()
    for mirror in mirrors:
        mirror(graph)
    return teacher.of(graph) if mirrors else teacher
