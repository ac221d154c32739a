"""Comparing other models' outputs with the original's: the verdict on held-out samples, and the loss that steers."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import numpy as np

from hssvd_onnx.arrays import Array, Feed, is_float
from hssvd_onnx.calibration.bounds import by_group, ratio_bound
from hssvd_onnx.calibration.drift import OutputDrift, Run, as_tensors
from hssvd_onnx.calibration.events import FIRES, Events, Margins, Scores
from hssvd_onnx.calibration.kinds import Reading, check_kinds, classes, infer, read_outputs
from hssvd_onnx.calibration.measures import EVIDENCE, FEW_COLUMNS, Measure
from hssvd_onnx.calibration.samples import Dataset
from hssvd_onnx.calibration.traits import Traits
from hssvd_onnx.errors import DataError
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.outputs import DECIDING, SQUASHING, softmax_axis
from hssvd_onnx.graph.runtime import Session, parallel
from hssvd_onnx.graph.trace import trace

Step = tuple[Feed, Feed, Feed]
"""Inputs, the original's outputs, and the new ones."""
BROKEN = 100.0
"""The drift of an output that has changed shape, or is no longer finite."""
_EXAMPLES, _SMALL_OUTPUTS, _BYTES = (64, 512), 256, 2**27
_MOST_EMPHASIS = 15
_VIEWS, _VIEW_RUNS, _LOOSE = 12, 1536, 1.25
"""Views of held-out images are run once a bound is this many times its drift."""


@dataclass
class _Tally:
    """One measure's terms and agreement, for each sample."""

    measure: Measure
    terms: list[Array]
    agreements: list[Array]
    broken: bool = False


class Judge:
    def __init__(
        self,
        graph: Graph,
        session: Session,
        data: Dataset,
        kinds: Mapping[str, str] | None = None,
        max_drift: float | None = None,
        states: Collection[str] = (),
    ) -> None:
        check_kinds(graph.outputs, kinds or {})
        self.session, self.data, self._max_drift = session, data, max_drift
        self._originals: dict[int, list[tuple[Feed, Feed]]] = {}
        self._room = _BYTES
        examples = self._examples()
        needs_shapes = any(value.ndim > 2 for value in examples[0].values())
        traits = partial(Traits, graph, trace(graph, data.fit[0]).shapes if needs_shapes else {})
        self.readings = read_outputs([traits(name, examples) for name in graph.outputs], examples, kinds or {}, states)
        self.thin = self._thin() if data.is_real else {}
        """The outputs with rare events that the held-out samples hardly show, and whether that is so of all of them."""
        inner = {x.traits.name: _inner(graph, x.traits, x.traits.name in self.thin) for x in self.readings}
        if hidden := [node.inputs[0] for nodes in inner.values() for node in nodes if data.is_real]:
            self.session, self._originals, self._room = Session(graph, [*graph.outputs, *hidden]), {}, _BYTES
            examples = self._examples()
        for reading in self.readings:
            x = reading.traits
            if x.name in self.thin and x.is_linear and not x.is_bounded:
                competing = any(isinstance(m, Scores) and m.link.function == "softmax" for m in reading.all)
                reading.measures.append(Margins(x.name, x.values, x.axis, competing))
            for node in inner[x.name] if hidden else ():
                before = traits(node.inputs[0], examples)
                if node.op in DECIDING:
                    reading.measures += _before_a_decision(before, node.op.startswith("Arg"))
                else:
                    axis = softmax_axis(graph, node) if node.op == "Softmax" else before.axis
                    reading.measures.append(Margins(before.name, before.values, axis, node.op == "Softmax"))
            x.release()
        self.measures = [measure for reading in self.readings for measure in reading.all]

    @property
    def allowance(self) -> float:
        """How many times the default limits are allowed."""
        return min(self._limit(x) / x.measures[0].limit for x in self.readings)

    def _limit(self, reading: Reading) -> float:
        return self._max_drift or reading.measures[0].limit

    def _examples(self) -> list[Feed]:
        """The original's outputs on some samples. Small ones need more samples to show their rare values."""
        examples: list[Feed] = []
        size = 0
        for example in parallel(lambda feed: self._real(feed, self.session(feed)), self.data.fit[: _EXAMPLES[1]]):
            if bad := [name for name, v in example.items() if is_float(v) and not np.isfinite(v).all()]:
                raise DataError(f"the model's own output {bad[0]!r} is NaN or infinite on this data")
            examples.append(example)
            size += sum(value.nbytes for value in example.values())
            is_large = min(value.size for value in example.values()) > _SMALL_OUTPUTS
            if (size > _BYTES and len(examples) >= 8) or (is_large and len(examples) >= _EXAMPLES[0]):
                break
        return examples

    def _thin(self) -> dict[str, bool]:
        counted = [(x.traits.name, m) for x in self.readings for m in x.all if isinstance(m, Events) and m.steering]
        counted = [(name, measure) for name, measure in counted if measure.watched.any()]

        def fired(index: int) -> list[Array]:
            steps = [self._real(feed, outputs) for feed, outputs in self._original(index)]
            return [np.max([m.peaks(step) for step in steps], 0)[m.watched] > FIRES for _, m in counted]

        samples = list(parallel(fired, range(len(self.data.held_out)))) if counted else []
        thin: dict[str, bool] = {}
        for place, (name, _) in enumerate(counted):
            groups = by_group(np.array([sample[place] for sample in samples]), self.data.groups) > 0
            needed, counts = min(EVIDENCE, len(groups) / 2), groups.sum(0)
            is_neglected = (
                len(counts) <= FEW_COLUMNS and ((counts < needed) & (counts < len(groups) / FEW_COLUMNS)).any()
            )
            if (is_unseen := bool(groups.any(1).sum() < needed)) or is_neglected:
                thin[name] = thin.get(name, False) or is_unseen
        return thin

    def _original(self, index: int) -> list[tuple[Feed, Feed]]:
        """The steps of a held-out sample, with the original's outputs, which are remembered while there is room."""
        sample = self.data.held_out[index]
        if index in self._originals:
            return [(feed or sample, outputs) for feed, outputs in self._originals[index]]
        steps = self._rolled(self.session, sample)
        self._room -= sum(value.nbytes for _, outputs in steps for value in as_tensors(outputs).values())
        if self._room > 0:
            self._originals[index] = steps if self.data.stream else [({}, steps[0][1])]
        return steps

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

        def steps(sample: Feed, known: list[tuple[Feed, Feed]] | None = None) -> list[Step]:
            pairs = zip(known or self._rolled(original or self.session, sample), self._rolled(run, sample), strict=True)
            return [(feed, old, new) for (feed, old), (_, new) in pairs]

        def real(index: int) -> list[Step]:
            return steps(held_out[index], self._original(index) if samples is None and original is None else None)

        groups = self.data.groups[: len(held_out)]
        drifts, views = self._drifts(self._tallies(parallel(real, range(len(held_out)))), groups), self.data.views
        if not views or not any(_is_unsteady(drift) for drift in drifts):
            return drifts
        count = min(_VIEW_RUNS // len(held_out), _VIEWS)
        shifted = (views.shifted(sample, index) for index in range(count) for sample in held_out)
        both = chain(parallel(real, range(len(held_out))), parallel(steps, shifted))
        steadier = self._drifts(self._tallies(both, by_exposure=True), np.tile(groups, count + 1))
        return [
            replace(x, upper=max(x.drift, y.upper), limited_by=y.limited_by)
            for x, y in zip(drifts, steadier, strict=True)
        ]

    def compare(self, samples: Iterable[Sequence[Step]]) -> list[OutputDrift]:
        """The drift of outputs that are at hand, from independent samples."""
        tallies = self._tallies(samples)
        return self._drifts(tallies, np.arange(len(tallies[0].terms)))

    def _tallies(self, samples: Iterable[Sequence[Step]], by_exposure: bool = False) -> list[_Tally]:
        """With padding that is only suspected, there are two tallies for each measure: without it, then with it.

        Views may be harder or easier than real samples, which counting them `by_exposure` makes up for.
        """
        padding = self.data.padding
        versions: list[Callable[[Feed, Feed], Feed]] = [self._real]
        if padding and not padding.proved:
            versions.append(lambda _, outputs: as_tensors(outputs))
        tallies = [[_Tally(measure, [], []) for measure in self.measures] for _ in versions]
        shown = {reading.measures[0] for reading in self.readings}
        for steps in samples:
            for version, row in zip(versions, tallies, strict=True):
                pairs = [(version(feed, original), version(feed, new)) for feed, original, new in steps]
                for tally in (tally for tally in row if tally.measure.name in pairs[0][1]):
                    measure = tally.measure
                    values = [(original, new[measure.name]) for original, new in pairs]
                    tally.broken |= any(_is_broken(original[measure.name], value) for original, value in values)
                    values = [pair for pair in values if pair[1].size and not tally.broken]
                    tally.terms.append(sum((measure.terms(*pair) for pair in values), np.zeros((2, 1))))
                    if by_exposure and values:
                        tally.terms[-1][1, 0] *= measure.exposure(values[0][0])
                    agreements = (measure.agreement(*pair) for pair in values if measure in shown)
                    tally.agreements.append(sum(agreements, np.zeros((2, 1))))
        return [tally for row in tallies for tally in row]

    def _drifts(self, tallies: Sequence[_Tally], groups: Array) -> list[OutputDrift]:
        drifts = []
        for reading in self.readings:
            first, limit = reading.measures[0], self._limit(reading)
            own = [tally for tally in tallies if tally.measure in reading.all and tally.terms]
            if any(tally.broken for tally in own):
                count = len(groups)
                drifts.append(
                    OutputDrift(first.name, first.kind, BROKEN, BROKEN, limit, first.agreement_name, None, count, count)
                )
                continue
            # Every measure is given in the units of the first, so that one limit holds them all.
            tables = [np.array(np.broadcast_arrays(*tally.terms)) for tally in own]
            scales = [first.limit / tally.measure.limit for tally in own]
            bounds = np.array(
                [
                    np.max(ratio_bound(by_group(table, groups), tally.measure.prior, tally.measure.least_groups), 1)
                    * scale
                    for tally, table, scale in zip(own, tables, scales, strict=True)
                ]
            )
            binding = own[bounds[:, 1].argmax()].measure
            totals = np.sum(np.broadcast_arrays(*own[0].agreements), 0)
            if first.counts_answers:
                changed, answers = totals[1].sum() - totals[0].sum(), totals[1].sum()
            else:
                ratios = [
                    (x[:, 0] / np.maximum(x[:, 1] + t.measure.prior, 1e-30)).max(1) * scale
                    for t, x, scale in zip(own, tables, scales, strict=True)
                ]
                changed, answers = (np.max(ratios, 0) > limit).sum(), len(groups)
            drift, upper = map(float, bounds.max(0))
            drifts.append(
                OutputDrift(
                    name=first.name,
                    kind=first.kind,
                    drift=drift,
                    upper=upper,
                    limit=limit,
                    agreement_name=first.agreement_name,
                    agreement=first.figure(totals) if totals[1].any() else None,
                    changed=int(changed),
                    answers=int(answers),
                    limited_by=binding.kind if binding in reading.doubts and binding.kind != first.kind else "",
                )
            )
        return drifts

    def loss(self, feed: Feed, original: Feed, new: Feed, count: int = 1) -> float:
        """The mean steering loss of a feed's `count` samples, summed over measures in units of their default limits."""
        original, new = self._real(feed, original), self._real(feed, new)
        return sum(
            (BROKEN if _is_broken(original[m.name], new[m.name]) else m.loss(original, new[m.name])) * _weight(m, count)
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

        def gradient(measure: Measure, value: Array) -> Array:
            if value.shape != answers[measure.name].shape:
                return np.zeros_like(value)
            return np.asarray(measure.gradient(answers, value) * _weight(measure, count))

        return self._vectors(feed, new, gradient)

    def cotangents(self, feed: Feed, outputs: Feed, rng: np.random.Generator) -> Feed:
        """A random vector for each output, whose covariance is the Hessian of `loss`."""
        original = self._real(feed, outputs)

        def cotangent(measure: Measure, value: Array) -> Array:
            noise = rng.standard_normal(value.shape, np.float32)
            return np.asarray(measure.cotangent(original, noise) * np.sqrt(_weight(measure, 1)))

        return self._vectors(feed, outputs, cotangent)

    def _steering(self, original: Feed, new: Feed) -> Iterator[Measure]:
        return (m for m in self.measures if m.steering and m.name in new and original[m.name].size)

    def _vectors(self, feed: Feed, outputs: Feed, make: Callable[[Measure, Array], Array]) -> Feed:
        """A vector at each output of floats, which is zero at padding tokens."""
        values = self._real(feed, outputs)
        vectors = {name: np.zeros_like(outputs[name]) for name in self.session.wanted if is_float(outputs.get(name))}
        for measure in (m for m in self._steering(values, values) if m.name in vectors):
            vector, result = vectors[measure.name], make(measure, values[measure.name])
            if (real := self._real_rows(feed, measure.name, vector)) is None:
                vector += result
            else:
                vector[real] += result[0]
        return vectors

    def _real(self, feed: Feed, outputs: Feed) -> Feed:
        """The outputs as tensors, without their padding tokens."""
        return {
            name: value if (real := self._real_rows(feed, name, value)) is None else value[real][None]
            for name, value in as_tensors(outputs).items()
        }

    def _real_rows(self, feed: Feed, name: str, value: Array) -> Array | None:
        padding = self.data.padding
        return padding.rows(feed, value.shape) if padding and name in padding.outputs else None


def _inner(graph: Graph, output: Traits, is_thin: bool) -> list[Node]:
    """The nodes whose inputs are judged too: a decision hides how near it was, and a sigmoid how far."""
    ops = DECIDING if output.is_discrete else SQUASHING if is_thin else set()
    return [node for node in output.sources if node.op in ops and node.inputs[0] in graph.producers]


def _before_a_decision(x: Traits, competing: bool) -> list[Measure]:
    if x.is_discrete:
        return []
    return classes(x) if competing and x.axis is not None and x.width > 1 else infer(x).all


def _is_unsteady(drift: OutputDrift) -> bool:
    """Whether a bound rests on a few samples, and so may be far out either way, and is near enough to matter."""
    return drift.upper > max(_LOOSE * drift.drift, drift.limit / 1000) and drift.drift < 1.5 * drift.limit


def _weight(measure: Measure, count: int) -> float:
    return float(measure.steering / (measure.limit * count**measure.summed))


def _is_broken(original: Array, new: Array) -> bool:
    return original.shape != new.shape or (is_float(new) and not np.isfinite(new).all())
