"""Choosing among the restructuring changes, at the same price of drift as ranks and widths, and making them."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.statistics import LayerStatistics, Statistics
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.search import Search
from hssvd_onnx.compression.working import Contribution, WorkingModel
from hssvd_onnx.passes import Refit, RewriteState, Skip
from hssvd_onnx.passes.restructuring.base import Change, ProbedModel, edited
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.system.progress import track

_log = logging.getLogger(__name__)
_REFITTED = 0.7
"""The share of a change's measured drift that is left once the later layers have been refitted."""
_STEP, _STEPS = 5e-4, 8000
"""Costs are counted in steps of their logarithm, which is additive, since each axis saves a share of what is left."""


class Restructuring:
    """The measured changes of one model. `search` has the same model's ranks and widths, which they compete with."""

    def __init__(self, context: Context, search: Search) -> None:
        self._context, self._search = context, search
        self.skipped: dict[str, str] = {}

    @cached_property
    def groups(self) -> list[Sequence[Change]]:
        """One change of each may be taken."""
        context, calibrated, trials = self._context, self._search.calibrated, self._search.trials
        if not (trials and (passes := context.method.restructuring_passes())):
            return []
        cost = budgets.cost_of(context.method.saves, calibrated.target)
        model = ProbedModel(**calibrated.fields, trials=trials, cost=cost, is_gated=context.method.limits_drift)
        matches = []
        for restructuring in passes:
            for found in restructuring.find(model):
                if isinstance(found, Skip):
                    _log.debug("%s leaves %s, because %s", restructuring.name, found.layer, found.reason)
                    self.skipped.setdefault(found.layer, found.reason)
                else:
                    matches.append(found)
        groups = [match.apply() for match in track(matches, "trying other structures", context.options.progress)]
        trials.rest()
        for x in (change for group in groups for change in group):
            _log.debug("%s at %s saves %.3g for a drift of %.3g", x.description, x.layers[0], x.saving, x.drift)
        moving = [change for group in groups for change in group if change.moves_positions]
        return [
            group for group in (moving, *([x for x in group if not x.moves_positions] for group in groups)) if group
        ]

    def for_share(self, share: float, curve: tuple[Array, Array]) -> tuple[Change, ...]:
        """The changes in the plan with the least drift that keeps this share. `curve` is that of ranks and widths."""
        drifts, picks = self._table(curve)
        return self._changes(
            picks, min(int(np.ceil(-np.log(min(share, 1)) / _STEP)), int(np.isfinite(drifts).sum()) - 1)
        )

    def for_drift(self, drift: float, curve: tuple[Array, Array]) -> tuple[Change, ...]:
        """The changes in the cheapest plan with at most this predicted drift."""
        drifts, picks = self._table(curve)
        return self._changes(picks, int(np.searchsorted(drifts, drift, "right")) - 1)

    def _table(self, curve: tuple[Array, Array]) -> tuple[Array, list[Array]]:
        """A knapsack: the least drift that saves at least each number of steps, and each group's pick for that."""
        places, picks = np.arange(_STEPS), []
        drifts = np.interp(places, -np.log(curve[0]) / _STEP, np.sqrt(curve[1]), right=np.inf) ** 2
        for group in self.groups:
            options = np.array(
                [drifts, *(_REFITTED * x.drift + drifts[np.maximum(places - _steps(x), 0)] for x in group)]
            )
            drifts = options.min(0)
            picks.append(options.argmin(0))
        return drifts, picks

    def _changes(self, picks: Sequence[Array], place: int) -> tuple[Change, ...]:
        changes: list[Change] = []
        for group, pick in zip(self.groups[::-1], picks[::-1], strict=True):
            if option := pick[place]:
                changes.insert(0, group[option - 1])
                place = max(place - _steps(changes[0]), 0)
        _log.info(
            "restructuring saves %s for a drift of %.3g",
            [round(x.saving, 3) for x in changes],
            sum(x.drift for x in changes),
        )
        return tuple(changes)

    def apply(self, model: WorkingModel, changes: Sequence[Change]) -> WorkingModel:
        """Positions change first, since the layers on new positions can only be fitted to a model that has them too."""
        analysis, contributions = model.analysis, list(model.contributions)
        for part in ([x for x in changes if x.moves_positions == moves] for moves in (True, False)):
            if part:
                changed = analysis.of(edited(analysis, (change.apply for change in part)))
                each = budgets.time_saved(analysis, changed) / sum(change.saving for change in part)
                contributions += [
                    Contribution(x.axis, [x.description], each * x.saving, _REFITTED * x.drift) for x in part
                ]
                analysis = self._refitted(changed, _mirrored(analysis, part), {x for c in part for x in c.layers})
        return replace(
            model,
            analysis=analysis,
            teacher=_mirrored(model.teacher or model.analysis, changes),
            changes=(*model.changes, *changes),
            contributions=tuple(contributions),
            quantized=None,
        )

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


def _steps(change: Change) -> int:
    return round(-math.log1p(-min(change.saving, 0.99)) / _STEP)


def _mirrored(teacher: ModelAnalysis, changes: Sequence[Change]) -> ModelAnalysis:
    mirrors, graph = [change.mirror for change in changes if change.mirror], teacher.graph.copy()
    for mirror in mirrors:
        mirror(graph)
    return teacher.of(graph) if mirrors else teacher
