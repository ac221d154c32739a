"""What all budgets on one model and one set of data share: the samples, the exact rewrites, and the offers."""

from dataclasses import replace
from functools import cached_property

from hssvd_onnx.analysis.model import ModelAnalysis, analyze
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.calibrate import calibrate
from hssvd_onnx.compression.gate import AccuracyGate
from hssvd_onnx.compression.methods import choose_method
from hssvd_onnx.compression.reference import Reference, load_reference
from hssvd_onnx.compression.search import Outcome, Search, timed_share
from hssvd_onnx.data.dataset import MIN_SAMPLES
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.io import ModelSource
from hssvd_onnx.graph.runtime import Session, check_provider
from hssvd_onnx.options import OptimizeOptions
from hssvd_onnx.passes.exact.batch_normalization import fold_batch_normalization
from hssvd_onnx.passes.exact.column_pairs import pair_columns
from hssvd_onnx.passes.exact.guard import ExactRewrites, Rewrite
from hssvd_onnx.passes.exact.query_key import fold_query_key
from hssvd_onnx.passes.exact.redundancy import remove_dead_channels, split_low_rank
from hssvd_onnx.passes.exact.thin_convolutions import rearrange_thin_convolutions
from hssvd_onnx.passes.exact.token_selection import hoist_token_selection
from hssvd_onnx.passes.exact.unfuse import unfuse_projections
from hssvd_onnx.passes.factorization.published import add_shortcuts
from hssvd_onnx.system.progress import Progress
from hssvd_onnx.targets import choose_dtype, choose_target
from hssvd_onnx.targets.timing import own_share
from hssvd_onnx.training.entry import require_training
from hssvd_onnx.training.labels import Supervision

LEAST_SPEEDUP = 1.05
"""Without a budget, a lossy model must be this much faster than the exact one."""


def reference_for(
    source: ModelSource, calibration: Calibration, options: OptimizeOptions, progress: Progress, exporting: bool = False
) -> Reference:
    """Read the model and the samples, and refuse the options that don't go with them."""
    method = choose_method(options, calibration is not None)
    choose_target(options.target, "fp")
    check_provider(options.provider)
    if options.provider != "cpu" and calibration is None:
        raise UsageError("--provider is where statistics are gathered, so it needs sample inputs: give --calib")
    if options.training:
        require_training(calibration is not None)
    progress("reading", 0, 1)
    reference = load_reference(
        source,
        calibration,
        options,
        outputs=options.outputs,
        head=options.head,
        whole=bool(options.training),
        exporting=exporting,
    )
    if reference.data and (method.learns != "nothing" or options.limits_drift or options.training):
        reference.data.require(MIN_SAMPLES, "a lossy rewrite")
    if options.labels is not None and reference.evaluator and reference.all_data:
        Supervision(options.labels, reference.evaluator, reference.all_data)
    progress("reading", 1, 1)
    return reference


class Job:
    def __init__(self, reference: Reference, options: OptimizeOptions, progress: Progress) -> None:
        self.reference, self.options, self.progress = reference, options, progress
        self.evaluator, self.data = reference.evaluator, reference.data
        self.method = choose_method(options, self.data is not None)
        self.dtype = choose_dtype(options.dtype, bool(self.data and reference.images))
        self.original = analyze(
            reference.graph, reference.feed, choose_target(options.target, self.dtype), options.selection
        )
        self.original.check_globs()
        self.gate = AccuracyGate(reference, options)
        self.exact = ExactRewrites(reference.session, reference.checks)
        self.analysis = self.exact.apply(self.exact.apply_outside(self.original, options.rewrites), self._rewrites())
        self._preparing = ExactRewrites(reference.session, reference.checks)
        self.forgone: float | None = None
        """The speedup of the last lossy model that wasn't worth its loss."""

    @property
    def searches(self) -> bool:
        """Whether the loss is ours to choose."""
        return self.data is not None and not (self.options.budget or self.options.fixes_ranks)

    def _rewrites(self) -> list[Rewrite]:
        if self.method.published:
            return [fold_batch_normalization]
        rewrites: list[Rewrite] = [
            fold_batch_normalization,
            remove_dead_channels,
            hoist_token_selection,
            split_low_rank,
        ]
        if self.original.capabilities.pads_channels and not (self.options.flops or self.options.size):
            rewrites += [pair_columns, rearrange_thin_convolutions]  # these trade MACs for an NPU's time
        return rewrites + self._folds()

    def _folds(self) -> list[Rewrite]:
        """The fold adds parameters, and whether it pays depends on the true lengths of the sequences."""
        wanted = not self.method.published or (self.method.name == "hssvd" and self.options.budget)
        return [fold_query_key] if wanted and self.data and self.options.size is None else []

    @cached_property
    def search(self) -> Search:
        rewrites = [add_shortcuts] * self.options.shortcut if self.method.published else [unfuse_projections]
        calibrated = calibrate(
            self._preparing.apply(self.analysis, rewrites), self.method, self.evaluator, self.options, self.progress
        )
        return Search(calibrated, self.method, self.evaluator, self.options.seed, self.progress)

    def compress(self, options: OptimizeOptions, room: float = 1) -> Outcome | None:
        """`None` where no lossy rewrite is needed or allowed. A search may use the share `room` of the limits."""
        if options.budget:
            name, share = options.budget
            return None if self._is_met(name, share) else self.search.to_budget(name, share, self.original)
        if options.fixes_ranks:
            return self.search.to_ranks()
        if not self.evaluator or not room:
            return None
        self.forgone = None
        goal, noisy = room * self.evaluator.allowance, bool(options.max_drop)
        outcome = self.search.to_limit(goal, lambda graph: self.gate(graph).limit_ratio / room, noisy)
        if outcome and not self.method.published:
            speedup = 1 / max(self._time_kept(self.analysis.of(outcome.graph)), 1e-3)
            self.forgone = speedup if speedup < LEAST_SPEEDUP else None
        return None if self.forgone else outcome

    def _is_met(self, budget: str, share: float) -> bool:
        if budget == "latency" and self.analysis.capabilities.is_this_machine:
            return share == 1 or timed_share(self.original, self.analysis.graph) <= share
        now, whole = (budgets.spent(budget, analysis, analysis.target) for analysis in (self.analysis, self.original))
        return now <= share * whole and (whole > 0 or share == 1)

    def _time_kept(self, lossy: ModelAnalysis) -> float:
        """As a share of the exact model's."""
        if lossy.capabilities.is_this_machine:
            return own_share(self.analysis.graph, lossy.graph, lossy.trace.feed)
        exact, now = (budgets.spent("latency", analysis, analysis.target) for analysis in (self.analysis, lossy))
        return now / exact if exact else 1

    def finish(self, outcome: Outcome | None) -> tuple[ModelAnalysis, ExactRewrites]:
        """The result, and all the exact rewrites that are in it."""
        if outcome is None:
            return self.analysis, self.exact
        analysis, both = self.analysis.of(outcome.graph), self.exact + self._preparing
        if folds := self._folds():
            analysis = replace(both, original=Session(analysis.graph, self.reference.session.wanted)).apply(
                analysis, folds
            )
        return analysis, both
