"""Comparing other models' outputs with the original's: the verdict on held-out samples, and the loss that steers."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product

import numpy as np

from hssvd_onnx.arrays import Array, Feed, is_float
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.data.streaming import CHAIN, chained, concatenated, length
from hssvd_onnx.drift.events import Events, Margins
from hssvd_onnx.drift.evidence import further_metrics, hiding_nodes, thin_outputs
from hssvd_onnx.drift.metrics import DriftMetric
from hssvd_onnx.drift.output_kinds import Reading, read_outputs
from hssvd_onnx.drift.results import OutputDrift, worst
from hssvd_onnx.drift.rounding import Run, as_tensors
from hssvd_onnx.drift.tally import BROKEN, Tally, is_broken
from hssvd_onnx.drift.traits import OutputTraits
from hssvd_onnx.errors import DataError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import trace
from hssvd_onnx.system.threads import parallel

_log = logging.getLogger(__name__)

Step = tuple[Feed, Feed, Feed]
"""Inputs, the original's outputs, and the new ones."""
_EXAMPLES, _SMALL_OUTPUTS, _BYTES = (64, 512), 256, 2**27
_MOST_EMPHASIS = 15
_LEAST_STEPS = 8
_SPLICED = 4
"""Sequences that are run as one may drift this many times as far. The cuts between them upset both models."""
_VIEWS, _VIEW_RUNS, _LOOSE = 12, 1536, 1.45
"""Views are run once a bound is this many times its drift, as it is when some 14 samples decide it."""


class DriftEvaluator:
    def __init__(
        self,
        graph: Graph,
        session: Session,
        data: Dataset,
        kinds: Mapping[str, str] | None = None,
        max_drift: float | None = None,
        states: Collection[str] = (),
    ) -> None:
        self.session, self.data, self._max_drift = session, data, max_drift
        self._originals: dict[tuple[int, int | None], list[tuple[Feed, Feed]]] = {}
        self._room = _BYTES
        examples = self._examples()
        needs_shapes = any(value.ndim > 2 for value in examples[0].values())
        shapes = trace(graph, data.fit[0]).shapes if needs_shapes else {}
        outputs = [OutputTraits(graph, shapes, examples, name) for name in _judged(graph, data, kinds or {})]
        self.readings = read_outputs(outputs, examples, kinds or {}, states, streams=bool(data.stream))
        self.thin: dict[str, bool] = {}
        """The outputs with rare events that the held-out samples hardly show, and whether that is so of all of them."""
        if data.is_real:
            held_out = parallel(lambda n: [self._real(*step) for step in self._original(n)], range(len(data.held_out)))
            self.thin = thin_outputs(self.readings, held_out, data.groups)
            if inner := [node.inputs[0] for x in outputs for node in hiding_nodes(graph, x, x.name in self.thin)]:
                self.session, self._originals, self._room = Session(graph, [*graph.outputs, *inner]), {}, _BYTES
                examples = self._examples()
            traits = partial(OutputTraits, graph, shapes, examples)
            for reading in self.readings:
                reading.metrics += further_metrics(graph, reading, reading.traits.name in self.thin, traits)
        for output in outputs:
            output.release()
        for reading in self.readings:
            _log.info("the output %r is judged as %s", reading.traits.name, ", ".join(x.kind for x in reading.all))
        self.metrics = [metric for reading in self.readings for metric in reading.all]

    @property
    def allowance(self) -> float:
        """How many times the default limits are allowed."""
        return min(self._limit(x) / x.metrics[0].limit for x in self.readings)

    @property
    def unseen(self) -> list[str]:
        """The outputs that the held-out samples say next to nothing about, so that only their logits can be judged."""
        return [x.traits.name for x in self.readings if self.thin.get(x.traits.name) and x.traits.is_squashed]

    def _limit(self, reading: Reading) -> float:
        return self._max_drift or reading.metrics[0].limit

    def _examples(self) -> list[Feed]:
        """The original's outputs on some samples. Small ones need more samples to show their rare values."""
        examples: list[Feed] = []
        size = 0
        for example in parallel(lambda feed: self._real(feed, self.session(feed)), self.data.fit[: _EXAMPLES[1]]):
            _check_finite(example)
            examples.append(example)
            size += sum(value.nbytes for value in example.values())
            is_large = min(value.size for value in example.values()) > _SMALL_OUTPUTS
            if (size > _BYTES and len(examples) >= 8) or (is_large and len(examples) >= _EXAMPLES[0]):
                break
        return examples

    def _original(self, index: int, view: int | None = None) -> list[tuple[Feed, Feed]]:
        """The steps of a held-out sample, with the original's outputs, which are remembered while there is room."""
        sample = self.viewed(self.data.held_out[index], view)
        if (index, view) in self._originals:
            return [(feed or sample, outputs) for feed, outputs in self._originals[index, view]]
        steps = self._rolled(self.session, sample)
        for tensors in (self._real(*step) for step in steps):
            _check_finite(tensors)
            self._room -= sum(value.nbytes for value in tensors.values())
        if self._room > 0:
            self._originals[index, view] = steps if self.data.stream else [({}, steps[0][1])]
        return steps

    def viewed(self, sample: Feed, view: int | None) -> Feed:
        return sample if view is None or not self.data.views else self.data.views.shifted(sample, view)

    def _rolled(self, run: Run, sample: Feed) -> list[tuple[Feed, Feed]]:
        return list(self.data.stream.roll(run, sample)) if self.data.stream else [(sample, run(sample))]

    def open(self, graph: Graph) -> Session:
        """A session that also gives the inner tensors that are judged, as far as the graph has them."""
        return Session(graph, self.watched(graph))

    def watched(self, graph: Graph) -> list[str]:
        return [name for name in self.session.wanted if name in graph.outputs or name in graph.producers]

    def measure(
        self, run: Run, samples: Sequence[Feed] | None = None, original: Run | None = None
    ) -> list[OutputDrift]:
        """The drift of each output. A streaming model runs whole sequences on its own states.

        `samples` stand in for the first held-out ones, and `original` for the original.
        """
        held_out = self.data.held_out if samples is None else samples

        def steps(view: int | None, index: int) -> list[Step]:
            sample, is_usual = self.viewed(held_out[index], view), samples is None and original is None
            before = self._original(index, view) if is_usual else self._rolled(original or self.session, sample)
            return [(feed, old, new) for (feed, old), (_, new) in zip(before, self._rolled(run, sample), strict=True)]

        def all_steps(*views: int | None) -> Iterator[list[Step]]:
            return parallel(lambda which: steps(*which), product(views, range(len(held_out))))

        groups = self.data.groups[: len(held_out)]
        drifts = self.compare(all_steps(None), groups)
        if self.data.stream and self.data.stream.goes_on and samples is None:
            longer = self.compare(self._run_on(run, original), groups)
            eased = (replace(x, drift=x.drift / _SPLICED, upper=x.upper / _SPLICED) for x in longer)
            return list(map(worst, zip(drifts, eased, strict=True)))
        count = min(max(map(_views_needed, drifts)), _VIEW_RUNS // len(held_out))
        if not (self.data.views and count):
            return drifts
        steadier = self.compare(all_steps(None, *range(count)), np.tile(groups, count + 1), by_exposure=True)
        return [
            replace(x, upper=max(x.drift, y.upper), limited_by=y.limited_by)
            for x, y in zip(drifts, steadier, strict=True)
        ]

    def _run_on(self, run: Run, original: Run | None) -> Iterator[list[Step]]:
        """The steps of each held-out sequence, where both models keep their states from the one before."""
        for chain in chained(self.data.held_out, CHAIN):
            before, after = (self._rolled(model, concatenated(chain)) for model in (original or self.session, run))
            steps = ((feed, old, new) for (feed, old), (_, new) in zip(before, after, strict=True))
            yield from (list(islice(steps, length(sequence))) for sequence in chain)

    def compare(
        self, samples: Iterable[Sequence[Step]], groups: Array | None = None, by_exposure: bool = False
    ) -> list[OutputDrift]:
        """The drift of outputs that are at hand. Padding that is only suspected is left out, and also counted."""
        versions: list[Callable[[Feed, Feed], Feed]] = [self._real]
        if self.data.padding and not self.data.padding.proved:
            versions.append(lambda _, outputs: as_tensors(outputs))
        tallies = [[Tally(x, self._limit(x), by_exposure) for x in self.readings] for _ in versions]
        for steps in samples:
            for version, row in zip(versions, tallies, strict=True):
                pairs = [(version(feed, original), version(feed, new)) for feed, original, new in steps]
                for tally in row:
                    tally.add(pairs)
        return [worst(tally.drift(groups) for tally in column) for column in zip(*tallies, strict=True)]

    def loss(self, feed: Feed, original: Feed, new: Feed, count: int = 1) -> float:
        """The mean steering loss of a feed's `count` samples, summed over metrics in units of their default limits."""
        original, new = self._real(feed, original), self._real(feed, new)
        return sum(
            (BROKEN if is_broken(original[m.name], new[m.name]) else m.loss(original, new[m.name])) * _weight(m, count)
            for m in self._steering(original, new)
        )

    def emphasis(self, feed: Feed, outputs: Feed) -> float:
        """A sample's weight in the statistics: more than one if it holds rare events, and else about one."""
        original = self._real(feed, outputs)
        emphases = [m.emphasis(original) for m in self._steering(original, original) if isinstance(m, Events | Margins)]
        return (1 + min(max(emphases), _MOST_EMPHASIS)) / 2 if emphases else 1

    def gradients(self, feed: Feed, original: Feed, new: Feed, count: int) -> Feed:
        """Of `loss`, at each of the new outputs."""
        answers = self._real(feed, original)

        def gradient(metric: DriftMetric, value: Array) -> Array:
            if value.shape != answers[metric.name].shape:
                return np.zeros_like(value)
            return np.asarray(metric.gradient(answers, value) * _weight(metric, count))

        return self._vectors(feed, new, gradient)

    def cotangents(self, feed: Feed, outputs: Feed, rng: np.random.Generator, count: int = 1) -> Feed:
        """A random vector for each output, whose covariance is the Hessian of `loss`."""
        original = self._real(feed, outputs)

        def cotangent(metric: DriftMetric, value: Array) -> Array:
            noise = rng.standard_normal(value.shape, np.float32)
            return np.asarray(metric.cotangent(original, noise) * np.sqrt(_weight(metric, count)))

        return self._vectors(feed, outputs, cotangent)

    def _steering(self, original: Feed, new: Feed) -> Iterator[DriftMetric]:
        return (m for m in self.metrics if m.steering and m.name in new and original[m.name].size)

    def _vectors(self, feed: Feed, outputs: Feed, make: Callable[[DriftMetric, Array], Array]) -> Feed:
        """A vector at each output of floats, which is zero at padding tokens."""
        values = self._real(feed, outputs)
        vectors = {
            name: np.zeros(outputs[name].shape, np.float32)
            for name in self.session.wanted
            if is_float(outputs.get(name))
        }
        for metric in (m for m in self._steering(values, values) if m.name in vectors):
            vector, result = vectors[metric.name], make(metric, values[metric.name])
            if (real := self._real_rows(feed, metric.name, vector)) is None:
                vector += result
            else:
                vector[real] += result[0]
        ranges = {name: np.finfo(outputs[name].dtype) for name in vectors}
        return {
            name: np.asarray(x.clip(ranges[name].min, ranges[name].max), ranges[name].dtype)
            for name, x in vectors.items()
        }

    def _real(self, feed: Feed, outputs: Feed) -> Feed:
        """The outputs as tensors, without their padding tokens."""
        return {
            name: value if (real := self._real_rows(feed, name, value)) is None else value[real][None]
            for name, value in as_tensors(outputs).items()
        }

    def _real_rows(self, feed: Feed, name: str, value: Array) -> Array | None:
        padding = self.data.padding
        return padding.rows(feed, value.shape) if padding and name in padding.outputs else None


def _judged(graph: Graph, data: Dataset, kinds: Collection[str]) -> list[str]:
    """A state counts through its effect on later outputs, where there are such outputs and steps enough to show it."""
    if not data.stream or np.median(list(map(length, data.held_out))) < _LEAST_STEPS:
        return graph.outputs
    others = [name for name in graph.outputs if name not in data.stream.states]
    return [name for name in graph.outputs if name in others or name in kinds or not others]


def _views_needed(drift: OutputDrift) -> int:
    """A bound that rests on a few samples may be far out either way. Views steady one that is near enough to matter."""
    if drift.upper <= max(_LOOSE * drift.drift, drift.limit / 1000) or drift.drift > 1.5 * drift.limit:
        return 0
    margin = drift.upper / max(drift.drift, 1e-30) - 1
    return int(min((4 * margin) ** 2, _VIEWS))


def _check_finite(outputs: Feed) -> None:
    if bad := [name for name, value in outputs.items() if is_float(value) and not np.isfinite(value).all()]:
        raise DataError(f"the model's own output {bad[0]!r} is NaN or infinite on this data")


def _weight(metric: DriftMetric, count: int) -> float:
    return float(metric.steering / (metric.limit * count**metric.summed))
