"""The lossy stage: calibrate, propose, allocate and probe, then rewrite and refit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from hssvd_onnx import budgets
from hssvd_onnx.allocation import Allocator, Plan
from hssvd_onnx.arrays import Feed
from hssvd_onnx.calibration.augment import augmented
from hssvd_onnx.calibration.drift import Judge, excess
from hssvd_onnx.calibration.samples import Dataset
from hssvd_onnx.calibration.statistics import Statistics, collect
from hssvd_onnx.errors import BudgetError
from hssvd_onnx.graph.layers import Layer
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.graph.runtime import Session, parallel
from hssvd_onnx.graph.sites import Table, find_sites
from hssvd_onnx.methods import Method
from hssvd_onnx.passes.lowrank import LowRank, Whole, why_not
from hssvd_onnx.passes.offer import Curve, Draft, Narrowing, Offer, Survey
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.scene import Scene
from hssvd_onnx.probes import Prober
from hssvd_onnx.progress import Progress, track
from hssvd_onnx.targets.base import Target
from hssvd_onnx.targets.census import count_parameters
from hssvd_onnx.targets.timing import TimedCpu, time_sessions

_GRADIENT_SAMPLES = 128, 512
_PROBE_MACS = 3e10
"""Each probe runs on as many samples as this buys, within the bounds below."""
_PROBE_SAMPLES = 16, 96
_CORRECTIONS = 6
_CLOSE_ENOUGH = 0.75
"""A search for the drift limit ends at a model that uses this much of it."""


@dataclass(frozen=True)
class Outcome:
    graph: Graph
    plan: Plan | None


def survey_of(
    scene: Scene, method: Method, fit: Sequence[Feed], judge: Judge | None, tables: bool, seed: int, progress: Progress
) -> Survey:
    others = [] if method.published else find_sites(scene.graph, list(scene.ops))
    found = [
        *(layer for layer in scene.layers if not (layer.groups > 1 and why_not(layer))),
        *(site for site in others if scene.selection.allows(site.name) and (tables or not isinstance(site, Table))),
    ]
    place = {node: index for index, node in enumerate(scene.ops)}
    sites = sorted(found, key=lambda site: place[site.nodes[0]])
    if not fit or not method.needs_data or not sites:
        return Survey(**vars(scene), sites=sites, statistics=Statistics({}), samples=[])
    samples = fit if method.published else augmented(fit, seed)
    used = samples if method.published else samples[: _gradient_samples(scene, sites, samples)]
    statistics = collect(scene.graph, sites, used, None if method.published else judge, seed, progress)
    return Survey(**vars(scene), sites=sites, statistics=statistics, samples=samples)


def _gradient_samples(scene: Scene, sites: Sequence[Layer], samples: Sequence[Feed]) -> int:
    """Enough for four rows to each column of the widest covariance. Layers that see one row a sample get what comes."""
    sizes = [sum(value.size for value in feed.values()) for feed in (scene.trace.feed, *samples[:16])]
    trimmed = min(float(np.mean(sizes[1:])) / max(sizes[0], 1), 1)
    positions = [(site.strip, scene.op(site).positions) for site in sites]
    needs = [4 * strip / (count * trimmed) for strip, count in positions if count > 1]
    return int(np.clip(max(needs, default=np.inf), *_GRADIENT_SAMPLES))


class Compressor:
    def __init__(self, survey: Survey, method: Method, judge: Judge | None, seed: int, progress: Progress) -> None:
        self.survey, self._method, self._seed, self._progress = survey, method, seed, progress
        self.curves: list[Curve] = [Whole(survey, site) for site in survey.sites]
        proposals = [proposal for propose in method.proposals for proposal in propose(survey)]
        with threadpool_limits(1):
            results = parallel(lambda proposal: proposal(), proposals)
            for _, curves in zip(track(proposals, "decomposing", progress), results, strict=True):
                self.curves += curves
        self._prober = None
        if judge and survey.samples and not method.published:
            affordable = _PROBE_MACS / max(budgets.total(budgets.macs, survey.ops.values()), 1)
            samples = survey.samples[-int(np.clip(affordable, *_PROBE_SAMPLES)) :]
            self._prober = Prober(survey, self.curves, judge, samples)

    def to_budget(self, budget: str, share: float, original: Scene) -> Outcome:
        """The least drift that keeps at most this share of what `original` costs."""
        timed = budget == "latency" and self.survey.target.name == "cpu"
        target = self._timed_target() if timed else self.survey.target
        whole, now = (max(budgets.spent(budget, scene, target), 1e-9) for scene in (original, self.survey))

        def kept(plan: Plan) -> float:
            if timed:
                return self._measured_share(plan, original)
            return self._parameters(plan) / whole if budget == "size" else (now - plan.saved) / whole

        for economy in budgets.economies(budget, self.survey, target, self._method.published):
            allocator, needed = Allocator(self.curves, economy), now - share * whole
            if timed or allocator.saving(needed).saved >= needed:
                self._probe(allocator, partial(allocator.saving, needed))
            # The allocator's sums miss a few biases and shapes, and its times are a model: check, and correct.
            tried: dict[Plan, float] = {}
            for _ in range(_CORRECTIONS):
                plan = allocator.saving(needed)
                tried[plan] = result = kept(plan)
                wasteful = timed and result < 0.96 * share and needed > 0
                if not wasteful and (result <= share or plan.saved < needed):
                    break
                needed = plan.saved + (result - share * (0.985 if timed else 1)) * whole + 1
            if fitting := [plan for plan, result in tried.items() if result <= share]:
                plan = min(fitting, key=lambda plan: plan.drift)
                return Outcome(self.build(plan), plan)
        slower = " without making a layer slower" if economy.time and budget == "flops" else ""
        least = np.ceil(1000 * min(tried.values())) / 1000
        raise BudgetError(f"--{budget} {share:g} can't be met{slower}: the least that can is {least:g}")

    def to_drift(self, judge: Judge, data: Dataset) -> Outcome:
        """The fastest model whose drift on the held-out samples is within every output's limit."""
        budget = "flops" if self._method.published else "latency"
        allocator = Allocator(
            self.curves, budgets.economies(budget, self.survey, self.survey.target, self._method.published)[0]
        )
        # Predicted drift is in units of the default limits, and each build shows how far off it is.
        goal = min(judge.limits[measure.name] / measure.limit for measure in judge.measures)
        self._probe(allocator, lambda: allocator.within(goal))
        best, low, high = Outcome(self.survey.graph, None), 0.0, np.inf
        for attempt in range(6):
            plan = allocator.within(goal)
            if plan.saved <= (best.plan.saved if best.plan else 0) and (attempt or not plan.drift):
                if np.isfinite(high) or allocator.within(np.inf).saved <= plan.saved:
                    break
                goal *= 4
                continue
            graph = self.build(plan)
            used = excess(judge.measure(Session(graph), data.held_out, data.stream))
            if used <= 1:
                best, low = Outcome(graph, plan), plan.drift
            else:
                high = plan.drift
            if best.plan and (_CLOSE_ENOUGH <= used <= 1 or attempt >= 2):
                break
            goal = (plan.drift or goal) * float(np.clip(0.9 / max(used, 1e-9), 0.02, 50))
            goal = goal if low < goal < high else float(np.sqrt(max(low, high / 100) * high))
        return best

    def build(self, plan: Plan, refit: bool = True) -> Graph:
        survey = self.survey
        draft = Draft.of(survey.graph, survey.sites)
        place = {site.name: index for index, site in enumerate(survey.sites)}
        choices = sorted(
            plan.choices, key=lambda choice: (not isinstance(choice[0], Narrowing), place[choice[0].names[0]])
        )
        first = min((place[curve.names[0]] for curve, _ in choices if not isinstance(curve, Whole)), default=len(place))
        fitter = Refit(survey, draft, self._seed) if refit and self._prober else None
        for curve, option in track(choices, "refitting" if fitter else "rewriting", self._progress):
            if place[curve.names[0]] >= first:
                curve.build(draft, option, fitter)
        draft.graph.prune()
        return draft.graph

    def _probe(self, allocator: Allocator, plan: Callable[[], Plan]) -> None:
        """The second round looks again where the first one has moved the ranks."""
        if self._prober:
            for _ in range(2):
                self._prober.probe(list(allocator.contenders(plan())), self._progress)
                allocator.refresh()

    def _measured_share(self, plan: Plan, original: Scene) -> float:
        sessions = [Session(original.graph), Session(self.build(plan, refit=False))]
        before, after = time_sessions(sessions, original.trace.feed, seconds=1)
        return after / before

    def _parameters(self, plan: Plan) -> int:
        """Those of the plan's graph, and the biases that a refit may add to it."""
        count = count_parameters(self.build(plan, refit=False))
        for curve, option in plan.choices if self._prober else ():
            layer = curve.layers[0]
            if isinstance(curve, Whole) and curve.refits and layer.bias is None:
                count += layer.outputs
            elif isinstance(curve, LowRank) and self.survey.target.rounding:
                count += int(curve.ranks[option, -1]) * layer.groups
        return count

    def _timed_target(self) -> Target:
        self._progress("timing candidates", 0, 1)
        sizes = {site.name: (site.inputs, site.outputs) for site in self.survey.sites}
        return TimedCpu(op for offer in self.curves if isinstance(offer, Offer) for op in offer.ops(sizes))
