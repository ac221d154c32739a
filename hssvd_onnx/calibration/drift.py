"""Drift: how far a model's outputs move from the original's, on samples that no fit has seen."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from hssvd_onnx.arrays import Array, Feed, is_float
from hssvd_onnx.calibration.kinds import choose_measures
from hssvd_onnx.calibration.measures import Measure
from hssvd_onnx.calibration.padding import real_tokens
from hssvd_onnx.calibration.streaming import Stream
from hssvd_onnx.errors import DataError
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.graph.runtime import Session, parallel

Run = Callable[[Feed], Feed]
Step = tuple[Feed, Feed, Feed]
"""Inputs, the original's outputs, and the new ones."""
BROKEN = 100.0
"""The drift of a sample whose output has changed shape, or is no longer finite."""
_MASKED = -1e4
_EXAMPLES, _EXAMPLE_BYTES = 64, 2**27


@dataclass(frozen=True)
class OutputDrift:
    name: str
    kind: str
    drift: float
    upper: float
    """The one-sided 95% confidence bound."""
    limit: float
    agreement_name: str
    agreement: float | None


def worst(drifts: Iterable[OutputDrift]) -> OutputDrift:
    """The output whose bound is the greatest multiple of its limit."""
    return max(drifts, key=lambda drift: drift.upper / drift.limit)


def excess(drifts: Iterable[OutputDrift]) -> float:
    """The worst output's bound, as a multiple of its limit."""
    return max((drift.upper / drift.limit for drift in drifts), default=0.0)


class Judge:
    """Compares other models' outputs with the original's."""

    def __init__(
        self,
        graph: Graph,
        session: Session,
        samples: Sequence[Feed],
        kinds: Mapping[str, str] | None = None,
        max_drift: float | None = None,
    ) -> None:
        self.session = session
        examples, size = [], 0
        for example in parallel(lambda feed: _comparable(feed, session(feed)), samples[:_EXAMPLES]):
            if bad := [name for name, v in example.items() if v.dtype.kind == "f" and not np.isfinite(v).all()]:
                raise DataError(f"the model's own output {bad[0]!r} is NaN or infinite on this data")
            examples.append(example)
            size += sum(value.nbytes for value in example.values())
            if size > _EXAMPLE_BYTES and len(examples) >= 8:
                break
        self.measures = choose_measures(graph, examples, kinds or {})
        self.limits = {measure.name: max_drift or measure.limit for measure in self.measures}

    def measure(self, run: Run, samples: Sequence[Feed], stream: Stream | None = None) -> list[OutputDrift]:
        """The drift of each output. With a `stream` the samples are sequences, and each model keeps its own states."""

        def both(sample: Feed) -> list[Step]:
            if stream is None:
                return [(sample, self.session(sample), run(sample))]
            rolled = zip(stream.roll(self.session, sample), stream.roll(run, sample), strict=True)
            return [(feed, original, new) for (feed, original), (_, new) in rolled]

        return self.compare(parallel(both, samples))

    def compare(self, samples: Iterable[Sequence[Step]]) -> list[OutputDrift]:
        terms: list[list[Array]] = [[] for _ in self.measures]
        counts = np.zeros((len(self.measures), 2))
        for steps in samples:
            pairs = [(_comparable(feed, original), _comparable(feed, new)) for feed, original, new in steps]
            for measure, rows, count in zip(self.measures, terms, counts, strict=True):
                values = [(original, new[measure.name]) for original, new in pairs]
                if any(_is_broken(original[measure.name], value) for original, value in values):
                    rows.append(np.array([BROKEN]))
                    count[1] += 1
                elif values := [pair for pair in values if pair[1].size]:
                    rows.append(np.mean([measure.terms(*pair) for pair in values], 0))
                    count += np.sum([measure.agreement(*pair) for pair in values], 0)
        drifts = []
        for measure, rows, (same, total) in zip(self.measures, terms, counts, strict=True):
            table = np.array(np.broadcast_arrays(*rows or [np.zeros(1)]), np.float64)
            mean, size = table.mean(0), len(table)
            margin = stdtrit(size - 1, 0.95) * table.std(0, ddof=1) / np.sqrt(size) if size > 1 else 0
            bounds = float(mean.max()), float((mean + margin).max()), self.limits[measure.name]
            agreement = float(same / total) if total else None
            drifts.append(OutputDrift(measure.name, measure.kind, *bounds, measure.agreement_name, agreement))
        return drifts

    def loss(self, feed: Feed, original: Feed, new: Feed, count: int = 1) -> float:
        """The mean steering loss of a feed's `count` samples, summed over outputs in units of their default limits."""
        original, new = _comparable(feed, original), _comparable(feed, new)
        return sum(
            (BROKEN if _is_broken(original[m.name], new[m.name]) else m.loss(original, new[m.name]))
            / (m.limit * count**m.summed)
            for m in self.measures
            if original[m.name].size
        )

    def gradients(self, feed: Feed, original: Feed, new: Feed, count: int) -> Feed:
        """Of `loss`, at each of the new outputs."""
        answers = _comparable(feed, original)

        def gradient(measure: Measure, value: Array) -> Array:
            if value.shape != answers[measure.name].shape:
                return np.zeros_like(value)
            return np.asarray(measure.gradient(answers, value) / (measure.limit * count**measure.summed))

        return self._vectors(feed, new, gradient)

    def cotangents(self, feed: Feed, outputs: Feed, rng: np.random.Generator) -> Feed:
        """A random vector for each output, whose covariance is the Hessian of `loss`."""
        original = _comparable(feed, outputs)

        def cotangent(measure: Measure, value: Array) -> Array:
            noise = rng.standard_normal(value.shape, np.float32)
            return np.asarray(measure.cotangent(original, noise) / np.sqrt(measure.limit))

        return self._vectors(feed, outputs, cotangent)

    def _vectors(self, feed: Feed, outputs: Feed, make: Callable[[Measure, Array], Array]) -> Feed:
        """A vector at each output of floats, which is zero at padding tokens."""
        values, vectors = _comparable(feed, outputs), {}
        for measure in self.measures:
            if is_float(output := outputs[measure.name]):
                vectors[measure.name], real = np.zeros_like(output), real_tokens(feed, output.shape)
                if values[measure.name].size:
                    result = make(measure, values[measure.name])
                    vectors[measure.name][... if real is None else real] = result if real is None else result[0]
        return vectors


def _comparable(feed: Feed, outputs: Feed) -> Feed:
    """The outputs as tensors, in float32 and without their padding tokens."""
    result = {}
    for name, output in outputs.items():
        value = output if isinstance(output, np.ndarray) else _flattened(output)
        if (real := real_tokens(feed, value.shape)) is not None:
            value = value[real][None]
        if value.dtype.kind == "f":
            value = value.astype(np.float32, copy=False)
            if value.min(initial=0) == -np.inf:  # a masked score
                value = np.maximum(value, _MASKED)
        result[name] = value
    return result


def _flattened(output: object) -> Array:
    """The values in a sequence, a map or an optional."""
    if isinstance(output, list | dict):
        parts = output.values() if isinstance(output, dict) else output
        return np.concatenate([*map(_flattened, parts)] or [np.empty(0)])
    return np.empty(0) if output is None else np.ravel(np.asarray(output))


def _is_broken(original: Array, new: Array) -> bool:
    return original.shape != new.shape or (new.dtype.kind == "f" and not np.isfinite(new).all())


def relative_change(original: Run, new: Run, samples: Sequence[Feed]) -> float:
    """The worst output's error as a share of its size. It checks rewrites that are exact to rounding."""
    sums: dict[str, Array] = {}
    for feed, *outputs in parallel(lambda feed: (feed, original(feed), new(feed)), samples):
        before, after = (_comparable(feed, values) for values in outputs)
        for name, value in before.items():
            if value.shape != after[name].shape:
                return np.inf
            if value.dtype.kind != "f":
                pair = np.sum(value != after[name]) ** 2, value.size**2
            else:
                finite = np.isfinite(value)
                pair = tuple(
                    np.square(x, dtype=np.float64).sum() for x in (after[name][finite] - value[finite], value[finite])
                )
            sums[name] = sums.get(name, 0) + np.array(pair, np.float64)
    changes = [np.sqrt(error / max(size, 1e-30)) for error, size in sums.values()]
    return float(np.nan_to_num(np.max(changes, initial=0), nan=np.inf))
