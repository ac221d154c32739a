"""What all budgets on one model and one set of data share: the samples, the exact rewrites, and the offers."""

from dataclasses import replace
from functools import cached_property

from hssvd_onnx import budgets
from hssvd_onnx.acceptance import Acceptance
from hssvd_onnx.calibration.data import load_data
from hssvd_onnx.calibration.drift import Judge
from hssvd_onnx.calibration.samples import MIN_SAMPLES
from hssvd_onnx.calibration.sources import Calibration, takes_images
from hssvd_onnx.compression import Compressor, Outcome
from hssvd_onnx.finetuning import require_training
from hssvd_onnx.graph.heads import cut
from hssvd_onnx.graph.io import ModelSource, load_sized
from hssvd_onnx.graph.runtime import Session, check_provider
from hssvd_onnx.graph.trace import made_up_feed, made_up_feeds
from hssvd_onnx.methods import choose_method
from hssvd_onnx.options import Options
from hssvd_onnx.passes.batchnorm import fold_batch_normalization
from hssvd_onnx.passes.exact import ExactRewrites, Rewrite
from hssvd_onnx.passes.hoist import hoist_token_selection
from hssvd_onnx.passes.pairing import pair_columns
from hssvd_onnx.passes.published import add_shortcuts
from hssvd_onnx.passes.query_key import fold_query_key
from hssvd_onnx.passes.redundancy import remove_dead_channels, split_low_rank
from hssvd_onnx.passes.scene import Scene, look
from hssvd_onnx.passes.stem import rearrange_thin_convolutions
from hssvd_onnx.passes.unfuse import unfuse_projections
from hssvd_onnx.progress import Progress
from hssvd_onnx.surveying import survey_of
from hssvd_onnx.targets import choose_dtype, choose_target

_CHECKS = 4


class Job:
    def __init__(self, source: ModelSource, calibration: Calibration, options: Options, progress: Progress) -> None:
        self.options, self.progress = options, progress
        self.method = choose_method(options, calibration is not None)
        check_provider(options.provider)
        if options.training:
            require_training(calibration is not None)
        progress("reading", 0, 1)
        graph, self.bytes = load_sized(source)
        graph = cut(graph, options.outputs, options.head, options.input_shapes)
        self.dtype = choose_dtype(options.dtype, calibration is not None and takes_images(graph))
        target = choose_target(options.target, self.dtype)
        self.session, self.data, self.all_data, self.judge = Session(graph), None, None, None
        if calibration is None:
            self.checks = made_up_feeds(graph, self.session, options.input_shapes, 2)
            feed = self.checks[0]
        else:
            self.all_data = load_data(graph, self.session, calibration, options, whole=bool(options.training))
            self.data = data = self.all_data.usual
            if self.method.learns != "nothing" or options.limits_drift or options.training:
                data.require(MIN_SAMPLES, "a lossy rewrite")
            self.judge = Judge(graph, self.session, data.fit, options.output_kinds, options.max_drift)
            self.checks, feed = list(data.fit[:_CHECKS]), made_up_feed(graph, options.input_shapes, like=data.first)
        self.original = look(graph, feed, target, options.selection)
        self.original.check_globs()
        self.accept = Acceptance(graph, self.judge, self.data, options)
        progress("reading", 1, 1)
        self.exact = ExactRewrites(self.session, self.checks)
        self.scene = self.exact.apply(self.exact.apply_outside(self.original, options.rewrites), self._rewrites())
        self._preparing = ExactRewrites(self.session, self.checks)

    def _rewrites(self) -> list[Rewrite]:
        if self.method.published:
            return [fold_batch_normalization]
        rewrites: list[Rewrite] = [
            fold_batch_normalization,
            remove_dead_channels,
            hoist_token_selection,
            split_low_rank,
        ]
        if self.original.target.name != "cpu" and not (self.options.flops or self.options.size):
            rewrites += [pair_columns, rearrange_thin_convolutions]  # these trade MACs for an NPU's time
        return rewrites + self._folds()

    def _folds(self) -> list[Rewrite]:
        """The fold adds parameters, and whether it pays depends on the true lengths of the sequences."""
        wanted = not self.method.published or (self.method.name == "hssvd" and self.options.budget)
        return [fold_query_key] if wanted and self.data and self.options.size is None else []

    @cached_property
    def compressor(self) -> Compressor:
        rewrites = [add_shortcuts] * self.options.shortcut if self.method.published else [unfuse_projections]
        scene, samples = self._preparing.apply(self.scene, rewrites), self.data.fit if self.data else []
        survey = survey_of(scene, self.method, samples, self.judge, self.options, self.progress)
        return Compressor(survey, self.method, self.judge, self.options.seed, self.progress)

    def compress(self, options: Options) -> Outcome | None:
        """`None` where no lossy rewrite is needed or allowed."""
        if options.budget:
            name, share = options.budget
            now, whole = (budgets.spent(name, x, self.original.target) for x in (self.scene, self.original))
            is_met = now <= share * whole and (whole > 0 or share == 1)
            return None if is_met else self.compressor.to_budget(name, share, self.original)
        if options.fixes_ranks:
            return self.compressor.to_ranks()
        if not self.judge:
            return None
        limits = min(self.judge.limits[measure.name] / measure.limit for measure in self.judge.measures)
        return self.compressor.to_limit(limits, lambda graph: self.accept(graph).used, bool(options.max_drop))

    def finish(self, outcome: Outcome | None) -> tuple[Scene, ExactRewrites]:
        """The result, and all the exact rewrites that are in it."""
        if outcome is None:
            return self.scene, self.exact
        scene, both = self.scene.of(outcome.graph), self.exact + self._preparing
        if folds := self._folds():
            scene = replace(both, original=Session(scene.graph)).apply(scene, folds)
        return scene, both
