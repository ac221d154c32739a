"""The search for a budget or a limit: allocate and probe, then rewrite and refit."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.op_shapes import count_parameters
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.trials import SequenceTrials, Trials
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.allocator import Allocator, Objective, Plan
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.proposals import Proposed
from hssvd_onnx.compression.sensitivity import SensitivityProbes
from hssvd_onnx.errors import BudgetError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes.candidates import LayerCandidates, WidthCandidates
from hssvd_onnx.passes.quantization.finder import chosen_kernels
from hssvd_onnx.passes.quantization.quantizer import round_plainly
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.system.progress import track
from hssvd_onnx.targets.base import Target
from hssvd_onnx.targets.timing import TimedCpu, time_graphs

_log = logging.getLogger(__name__)

_CORRECTIONS, _REBUILDS = 6, 3
_AIM = 0.985
"""A timed budget is aimed at a little short, for the noise in the next timing."""
_LIKELY = 0.75
"""Where other axes can help, ranks and widths are likely to make this share of the saving."""
_MEASURED_SAMPLES, _FAR, _TINY = 64, 4, 1e-12
_SOUGHT, _CLOSE_ENOUGH = 0.92, 0.8
"""A search for the drift limit aims at the first share of it, and ends at a model that uses the second."""


@dataclass(frozen=True)
class Outcome:
    graph: Graph
    plan: Plan
    allocator: Allocator
    budget: str
    """What the allocator counted, if it had a choice, and on which target."""
    target: Target


def timed_share(original: ModelAnalysis, graph: Graph) -> float:
    """How much of the original's time a graph takes on this machine."""
    before, after = time_graphs([original.graph, graph], original.trace.feed, seconds=1)
    return after / before


def _next_goal(trials: Sequence[tuple[float, float]], stride: float) -> float:
    """The predicted drift to try next, from each earlier build's and the share of the limit that it used.

    The share follows a power of the prediction, often well under one, which the last two builds show.
    """
    (drift, limit_ratio), power = trials[-1], 1.0
    if len(trials) > 1 and trials[-2][0] != drift:
        power = float(np.clip(np.log(limit_ratio / trials[-2][1]) / np.log(drift / trials[-2][0]), 0.4, 1.5))
    goal = drift * float(np.clip((_SOUGHT / limit_ratio) ** (1 / power), 1 / stride, stride))
    low = max((drift for drift, limit_ratio in trials if limit_ratio <= 1), default=0)
    high = min((drift for drift, limit_ratio in trials if limit_ratio > 1), default=np.inf)
    return goal if low < goal < high else float(np.sqrt(max(low, high / 100) * high))


class Search:
    """Chooses among the proposed candidates and builds the choice. What its probes measure serves all later budgets."""

    def __init__(self, context: Context, proposed: Proposed) -> None:
        self.proposed, self.calibrated, self.curves = proposed, proposed.model, proposed.candidates
        self._method, self._original = context.method, context.original
        self._seed, self._progress = context.options.seed, context.options.progress
        self.trials, self._probes, self._hurried = None, None, False
        self._predicted_per_goal = 1.0
        """What the last search for a limit found, from which the next one starts."""
        self._measured: list[tuple[float, float]] = []
        self._allocators: dict[str, list[Allocator]] = {}
        evaluator = context.reference.evaluator
        if evaluator and self.calibrated.samples and self._method.learns == "gradients":
            self.trials = (SequenceTrials if self.calibrated.sequences else Trials)(self.calibrated, evaluator)
            self._probes = SensitivityProbes(self.calibrated, self.curves, self.trials)
        else:
            for curve in self.curves:
                curve.drift = curve.drift / max(curve.energy, 1e-30)

    def hurry(self, budget: str, shares: Sequence[float]) -> None:
        """Get ready for many budgets: probe once for all of them, and from now on refit on fewer samples."""
        (whole, now), allocator = self._spent(budget), self._allocators_for(budget)[0]
        for share in np.quantile(shares, [0.5, 0.15, 0.85]):
            self._probe(allocator, partial(allocator.saving, now - share * whole), rounds=1)
        self._hurried = True

    def inherit(self, earlier: "Search") -> None:
        """Go on from a search of the same model, before it was restructured."""
        self._hurried, self._measured = earlier._hurried, earlier._measured
        if self._probes and earlier._probes:
            self._probes.inherit(earlier._probes)

    def share_of_now(self, budget: str, share: float) -> float:
        """A share of what the original costs, as one of what this model does."""
        whole, now = self._spent(budget)
        return share * whole / now

    def curve(self, share: float | None = None, drift: float = 0) -> tuple[Array, Array]:
        """The shares of this model's cost that plans keep, and their drifts, best known near this `share` or `drift`.

        Probes of single layers miss what a refit wins back, and how errors compound, so two whole plans are built.
        """
        budget = self._method.saves
        allocator, now = self._allocators_for(budget)[0], self._spent(budget)[1]

        def likely() -> Plan:
            if share is None:
                return allocator.within(drift)
            return allocator.saving(min(1 - share, allocator.most_saved() / now) * _LIKELY * now)

        if not self._measured:
            self._probe(allocator, likely, rounds=1)
            self._measured = [self._measure(plan) for plan in (allocator.saving(likely().saved / 2), likely())]
        elif (plan := likely()).drift > _FAR * max(self._measured)[0]:  # a sweep has moved on
            self._measured = [*self._measured, self._measure(plan)]
        points = {max(1 - plan.saved / now, 1e-3): plan.drift for plan in allocator.curve()[::-1]} | {1.0: 0.0}
        shares = np.array(sorted(points, reverse=True))
        return shares, np.maximum.accumulate(self._corrected(np.array([points[share] for share in shares])))

    def _corrected(self, drifts: Array) -> Array:
        """Predictions and measurements are sorted apart, so that noise can't make the correction run backwards."""
        predicted, measured = np.log(np.sort(self._measured or [(1, 1)], 0)).T
        return np.asarray(drifts * np.exp(np.interp(np.log(drifts + _TINY), predicted, measured - predicted)))

    def drifts(self, plan: Plan) -> tuple[float, float]:
        """What a plan's widths, and then its ranks, are expected to add."""
        widths = sum(curve.drift[option] for curve, option in plan.choices if isinstance(curve, WidthCandidates))
        scale = float(self._corrected(np.array(plan.drift))) / max(plan.drift, _TINY)
        return float(widths * scale), float((plan.drift - widths) * scale)

    def _measure(self, plan: Plan) -> tuple[float, float]:
        """Its predicted drift, and that of a hurried build."""
        if not (self.trials and plan.drift):
            return _TINY, _TINY
        graph = self.build(plan, hurried=True)
        loss = float(self.trials.losses(graph, graph.inputs[0].name, _MEASURED_SAMPLES).mean())
        _log.info("a plan with a predicted drift of %.3g has %.3g", plan.drift, loss)
        return plan.drift, loss + _TINY

    def to_budget(self, budget: str, share: float) -> Outcome:
        """The least drift that keeps at most this share of what the original costs."""
        timed, (whole, now) = self._is_timed(budget), self._spent(budget)

        def kept(plan: Plan) -> float:
            if timed:
                return self._timed_share(self.build(plan, refit=False))
            return self._parameters(plan) / whole if budget == "size" else (now - plan.saved) / whole

        for allocator in self._allocators_for(budget):
            needed = now - share * whole
            if not self._hurried and (timed or allocator.most_saved() >= needed):
                self._probe(allocator, partial(allocator.saving, needed))
            # The allocator's sums miss a few biases and shapes, and its times are a model: check, and correct.
            tried: dict[Plan, float] = {}
            for _ in range(_CORRECTIONS):
                plan = allocator.saving(needed)
                tried[plan] = result = kept(plan)
                _log.info("a plan keeps %.3g of the original's %s", result, budget)
                wasteful = timed and result < 0.96 * share and needed > 0
                if not wasteful and (result <= share or plan.saved < needed):
                    break
                needed = plan.saved + (result - share * (_AIM if timed else 1)) * whole + 1
            if not (fitting := [plan for plan, result in tried.items() if result <= share]):
                continue
            plan = min(fitting, key=lambda plan: plan.drift)
            for _ in range(_REBUILDS):
                graph = self.build(plan)
                if timed:  # a refit may add biases, and a plan may have been timed luckily
                    tried[plan] = self._timed_share(graph)
                if tried[plan] <= share:
                    return Outcome(graph, plan, allocator, budget, self._target(budget))
                plan = allocator.saving(plan.saved + (tried[plan] - _AIM * share) * whole + 1)
            tried = {plan: result for plan, result in tried.items() if result > share}
        slower = " without making a layer slower" if budget == "flops" and self._method.seeks_speed else ""
        if all(isinstance(curve, Whole) for curve in self.curves) and not self.calibrated.teacher:
            slower = ", since no layer can be changed (`hssvd-onnx inspect` says why)"
        least = np.ceil(1000 * min(tried.values())) / 1000
        raise BudgetError(f"--{budget} {share:g} can't be met{slower}: the least that can is {least:g}")

    def to_ranks(self) -> Outcome | None:
        """Each offer has one option, which is taken wherever it saves parameters."""
        allocator = Allocator(self.curves, Objective(budgets.parameters, budgets.parameters, None))
        plan = allocator.saving(np.inf)
        return Outcome(self.build(plan), plan, allocator, "", self.calibrated.target) if plan.saved > 0 else None

    def to_limit(self, goal: float, check: Callable[[Graph], float], noisy: bool, is_retry: bool) -> Outcome | None:
        """The cheapest model for which `check`, the share of a limit that it uses, is at most 1.

        `goal` is a first guess at its predicted drift, and each build shows how far off that is. A `noisy` check, which
        isn't proportional to the drift, is followed in smaller steps. A retry settles for less of the limit.
        """
        budget = self._method.saves
        allocator = self._allocators_for(budget)[0]
        asked, goal = goal, goal * self._predicted_per_goal
        self._probe(allocator, lambda: allocator.within(goal))
        best, trials, stride = None, list[tuple[float, float]](), 4 if noisy else 50
        enough = _CLOSE_ENOUGH / 2 if is_retry else _CLOSE_ENOUGH
        for attempt in range(8 if noisy else 6):
            plan = allocator.within(goal)
            if plan.saved <= (best.plan.saved if best else 0) and (attempt or not plan.drift):
                if any(limit_ratio > 1 for _, limit_ratio in trials) or allocator.most_saved() <= plan.saved:
                    break
                goal *= 4
                continue
            graph = self.build(plan)
            limit_ratio = check(graph)
            _log.info("a build with a predicted drift of %.3g uses %.3g of the limit", plan.drift, limit_ratio)
            if limit_ratio <= 1:
                best = Outcome(graph, plan, allocator, budget, self.calibrated.target)
            if best and (enough <= limit_ratio <= 1 or attempt >= (5 if noisy else 3)):
                break
            trials.append((plan.drift or goal, max(limit_ratio, 1e-9)))
            goal = _next_goal(trials, stride)
        if best and best.plan.drift:
            self._predicted_per_goal = best.plan.drift / asked
        return best

    def build(self, plan: Plan, refit: bool = True, hurried: bool = False) -> Graph:
        calibrated = self.calibrated
        state = RewriteState.of(calibrated.graph, calibrated.sites)
        place = {site.name: index for index, site in enumerate(calibrated.sites)}
        choices = sorted(
            plan.choices, key=lambda choice: (not isinstance(choice[0], WidthCandidates), place[choice[0].names[0]])
        )
        first = min((place[curve.names[0]] for curve, _ in choices if not isinstance(curve, Whole)), default=len(place))
        if calibrated.teacher:  # any layer may have something to make up for
            first = 0
        fitter = Refit(calibrated, state, self._seed, hurried or self._hurried) if refit and self._probes else None
        for curve, option in track(choices, "refitting" if fitter else "rewriting", self._progress):
            if place[curve.names[0]] >= first:
                with state.graph.rewriting(curve.names):
                    curve.build(state, option, fitter)
        state.graph.prune()
        return state.graph

    def _probe(self, allocator: Allocator, plan: Callable[[], Plan], rounds: int = 2) -> None:
        """The second round looks again where the first one has moved the ranks."""
        if self._probes:
            for _ in range(rounds):
                self._probes.probe(list(allocator.contenders(plan())), self._progress)
                for other in (allocator, *chain(*self._allocators.values())):
                    other.refresh()

    def _allocators_for(self, budget: str) -> list[Allocator]:
        if budget not in self._allocators:
            objectives = budgets.objectives(budget, self.calibrated, self._target(budget), self._method.seeks_speed)
            self._allocators[budget] = [Allocator(self.curves, objective) for objective in objectives]
        return self._allocators[budget]

    def _timed_share(self, graph: Graph) -> float:
        """Of a float graph, in the precisions that it will have."""
        if self.calibrated.in_int8:
            analysis = self.calibrated.of(graph.copy())
            graph = round_plainly(analysis, chosen_kernels(analysis))
        return timed_share(self._original, graph)

    def _is_timed(self, budget: str) -> bool:
        return budget == self._method.budget == "latency" and self.calibrated.capabilities.is_this_machine

    def _target(self, budget: str) -> Target:
        return self._timed_target if self._is_timed(budget) else self.calibrated.target

    def _spent(self, budget: str) -> list[float]:
        """By the original, and after the exact rewrites."""
        whole, now = (
            max(budgets.spent(budget, x, self._target(budget)), 1e-9) for x in (self._original, self.calibrated)
        )
        # The cost model doesn't know what the runtime would have done to the original by itself.
        return [now / self._own_timed_share if self._is_timed(budget) else whole, now]

    @cached_property
    def _own_timed_share(self) -> float:
        return self._timed_share(self.calibrated.graph)

    def _parameters(self, plan: Plan) -> int:
        """Those of the plan's graph, and the biases that a refit may add to it."""
        count = count_parameters(self.build(plan, refit=False), self.calibrated.target)
        return count + (sum(curve.refit_parameters(option) for curve, option in plan.choices) if self._probes else 0)

    @cached_property
    def _timed_target(self) -> Target:
        self._progress("timing candidates", 0, 1)
        sizes = {site.name: (site.inputs, site.outputs) for site in self.calibrated.sites}
        return TimedCpu(op for offer in self.curves if isinstance(offer, LayerCandidates) for op in offer.ops(sizes))
