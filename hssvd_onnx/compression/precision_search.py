"""The search for the fastest mix of precisions within the drift limit: predict, build, measure, and correct."""

import logging
from collections.abc import Sequence

from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.working import Quantized, WorkingModel
from hssvd_onnx.drift.results import excess
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.passes.quantization.precision import PrecisionChoice
from hssvd_onnx.passes.quantization.quantizer import measure_ranges, round_fitted, round_plainly

_log = logging.getLogger(__name__)
_PRICE, _LEAST_PRICE = 0.04, 0.01
"""The share of the time that int8 must save for each drift limit that it uses. The first is about what the last of the
limit would buy in pruning and factors on a lean model, and the second applies where neither will follow."""
_FIRST_ALLOWANCE, _AIM, _ATTEMPTS = 2.0, 0.85, 4
"""The first choice may be predicted at this many limits, as fitting removes drift. Later ones aim at the second."""
_ENOUGH, _CLOSE = 0.6, 0.98
"""The search ends at a choice that uses the first share of its room, or has the second share of the best speed."""
_NEARLY, _SLOWER = 1.25, 1.1
"""A compressed model within the first many limits may take the second many times as long, to get within one."""
_HARMLESS = {None: 0.2, "latency": 0.5, "flops": 1.0, "size": 1.0}
"""Plain rounding that uses less of the limit isn't fitted yet, since the smaller model that follows will be. A budget
has no use for the rest of the limit, but one for time may be met by int8 alone."""


class PrecisionSearch:
    """Making one measures the ranges of all these kernels."""

    def __init__(self, context: Context, model: WorkingModel, kernels: Sequence[Kernel]) -> None:
        assert context.reference.evaluator
        self._context, self._model, self._evaluator = context, model, context.reference.evaluator
        self._seed, self._progress = context.options.seed, context.options.progress
        self._wide, self._tight = measure_ranges(model.analysis, kernels, self._evaluator, self._seed, self._progress)
        self._choice, self._is_last = PrecisionChoice(model.analysis, kernels), not context.method.is_lossy
        self._price = self._choice.time(kernels) * (_LEAST_PRICE if self._is_last else _PRICE)

    def within(self, room: float) -> Quantized | None:
        """The fastest model that uses at most this share of the limits, unless that would have no layer in int8."""
        if harmless := self._rounded_plainly(room * _HARMLESS[self._context.method.budget]):
            return harmless
        time, noise, is_tight = self._choice.time, self._wide.noise, False
        best_time = time(self._choice.at(self._tight.noise, self._price))
        best, tried, allowed = None, list[Sequence[Kernel]](), _FIRST_ALLOWANCE * room
        for attempt in range(_ATTEMPTS):
            chosen = self._choice.within(noise, allowed, self._price)
            if chosen in tried or not _has_layers(chosen) or (best and time(chosen) >= time(best.kernels)):
                break
            tried.append(chosen)
            built, is_fastest = self.build(chosen, is_tight), time(chosen) * _CLOSE <= best_time
            if attempt == 0 and self._wide.grids and not (is_fastest and built.limit_ratio <= room):
                tighter = self.build(chosen, is_tight=True)
                if tighter.limit_ratio < built.limit_ratio:
                    built, noise, is_tight = tighter, self._tight.noise, True
            if built.limit_ratio <= room:
                best = built
                if is_fastest or built.limit_ratio > _ENOUGH * room:
                    break
            caution = 1 if best else 2**attempt
            allowed = noise.of(chosen) * _AIM * room / max(built.limit_ratio, 1e-3) / caution
        return best

    def mended(self, over: Quantized) -> Quantized:
        """Move the noisiest kernels of a model that is over the limit to floating point, if that costs little time."""
        noise, time = (self._tight if over.is_tight else self._wide).noise, self._choice.time
        chosen = self._choice.within(noise, noise.of(over.kernels) / 2, self._price)
        if over.limit_ratio > _NEARLY or not _has_layers(chosen) or time(chosen) > _SLOWER * time(over.kernels):
            return over
        built = self.build(chosen, over.is_tight)
        return built if built.limit_ratio <= 1 else over

    def build(self, kernels: Sequence[Kernel], is_tight: bool) -> Quantized:
        """Fit and round these kernels, and measure the model that results."""
        model, ranges = self._model, self._tight if is_tight else self._wide
        graph = round_fitted(
            model.analysis, model.teacher, kernels, ranges, self._evaluator, self._seed, self._progress
        )
        ratio, predicted = self._limit_ratio(graph), ranges.noise.of(kernels)
        _log.info(
            "%d int8 kernels are predicted at %.3g of the limit, and the model uses %.3g",
            len(kernels),
            predicted,
            ratio,
        )
        return Quantized(graph, kernels, ratio, is_tight)

    def _rounded_plainly(self, most: float) -> Quantized | None:
        chosen = self._choice.at(self._wide.noise, self._price)
        if self._is_last or not _has_layers(chosen) or self._wide.noise.of(chosen) > most:
            return None
        graph = round_plainly(self._model.analysis, chosen, self._wide)
        ratio = self._limit_ratio(graph)
        _log.info("%d int8 kernels use %.3g of the limit before any fit", len(chosen), ratio)
        return Quantized(graph, chosen, ratio) if ratio <= most else None

    def _limit_ratio(self, graph: Graph) -> float:
        """A budget lifts the limit for the compression that it asks for, but not for int8."""
        verdict = self._context.gate(graph)
        return verdict.limit_ratio if self._context.options.max_drop else excess(verdict.drifts)


def _has_layers(kernels: Sequence[Kernel]) -> bool:
    return any(kernel.site for kernel in kernels)
