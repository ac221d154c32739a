"""Which metrics hold an output. Where the graph and the data don't prove one kind, every plausible kind's does."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from hssvd_onnx.analysis.detection_heads import BINS
from hssvd_onnx.arrays import Feed
from hssvd_onnx.data.views import picture_axis
from hssvd_onnx.drift.classes import Classes, Segmentation
from hssvd_onnx.drift.detection import LEAST_ANCHORS, Boxes, Detections, Distances, find_head
from hssvd_onnx.drift.events import Link, Scores, are_probabilities, candidacy, rare_classes
from hssvd_onnx.drift.metrics import FEW_COLUMNS, DriftMetric, Features, Labels, Picture, Values, as_rows
from hssvd_onnx.drift.traits import OutputTraits
from hssvd_onnx.errors import UsageError, one_of

KINDS = (
    *("logits", "probabilities", "segmentation", "scores", "detections", "boxes", "distances"),
    *("image", "features", "values", "labels"),
)
_A_POINT = 0.01
"""The limit as `values` where the evidence leans to another kind: a point of R², should that be wrong."""
M = TypeVar("M", bound=DriftMetric)


@dataclass
class Reading:
    """The metrics of one output. The first gives its kind, and all must be within their limits."""

    traits: OutputTraits
    metrics: list[DriftMetric]
    doubts: list[DriftMetric] = field(default_factory=list)
    """Those of other kinds that it might be. `--output-kind` would lift them."""

    @property
    def all(self) -> list[DriftMetric]:
        return [*self.metrics, *self.doubts]


def check_kinds(outputs: Sequence[str], kinds: Mapping[str, str]) -> None:
    for name, kind in kinds.items():
        if name not in outputs:
            raise UsageError(f"--output-kind names {name!r}, but the model's outputs are {list(outputs)}")
        one_of("an output's kind", kind, KINDS)


def read_outputs(
    outputs: Sequence[OutputTraits],
    examples: Sequence[Feed],
    kinds: Mapping[str, str],
    states: Collection[str],
    streams: bool = False,
) -> list[Reading]:
    """`kinds` are the user's word. `states` are fed back, which proves them features."""
    given = {
        x.name: kinds.get(x.name) or ("features" if x.name in states and not x.is_discrete else "") for x in outputs
    }
    alone = [
        _as_kind(x, given[x.name]) if given[x.name] not in ("", "boxes", "distances") else infer(x, streams)
        for x in outputs
    ]
    return [_with_neighbours(reading, alone, examples, given[reading.traits.name]) for reading in alone]


def infer(x: OutputTraits, streams: bool = False) -> Reading:
    if x.is_discrete:
        return _as_kind(x, "labels")
    if x.sums_to_one or x.is_log_softmax:
        return Reading(x, classes(x))
    if x.is_squashed and x.axis is not None and (head := find_head(x.values, x.axis)):
        return Reading(x, [Detections(x.name, x.values, head)])
    if x.is_bounded and (x.is_squashed or (x.is_piled and x.rows.max() > 0.9 and not x.is_linear)):
        return _squashed(x, streams)
    if x.leans_to_classes:
        return _likely_classes(x)
    if x.is_normalised and x.width > FEW_COLUMNS:
        return _as_kind(x, "features")
    if x.may_be_features:
        return _likely_features(x)
    plausible = [*_values(x), *_other_kinds(x)]
    likeliest = max(plausible, key=lambda metric: _is_telling(x, metric))
    return Reading(x, [likeliest], [metric for metric in plausible if metric is not likeliest])


def classes(x: OutputTraits, as_map: bool = False) -> list[DriftMetric]:
    assert x.axis is not None
    metric = (Segmentation if x.is_map or as_map else Classes)(x.name, x.values, x.axis, x.sums_to_one)
    rare = rare_classes(Link(x.name, x.axis, "none" if x.sums_to_one else "softmax"), x.values)
    return [metric, rare] if rare else [metric]


def _values(x: OutputTraits) -> list[DriftMetric]:
    return [Values(x.name, x.values, axis) for axis in (x.axis, *x.uneven_axes())]


def _limited(metric: M, limit: float, steering: float) -> M:
    metric.limit, metric.steering = limit, steering
    return metric


def _squashed(x: OutputTraits, streams: bool) -> Reading:
    """A sigmoid may give decisions, or keep a picture or a coordinate between 0 and 1."""
    scores, doubts = Scores(Link(x.name, x.axis), x.values), [] if x.is_piled else _values(x)
    if streams and doubts:  # the sigmoid of a stream is far likelier to be a mask or a decision
        each = Values(x.name, x.values, x.axis, slack=8 if x.width > FEW_COLUMNS else 4 / 3, extremes=False)
        doubts = [_limited(each, Features.limit, 1)]
    if not x.is_map or x.width > 4 or x.is_mask:
        return Reading(x, [scores], doubts)
    picture = Picture(x.name, x.values)
    shown, other = (picture, scores) if _is_telling(x, picture) else (scores, picture)
    return Reading(x, [shown], [other, *doubts])


def _likely_classes(x: OutputTraits) -> Reading:
    """Bare logits look like a regression, and KL is blind to a common shift.

    The error as values also steers a little, which keeps the classes of a few rows from deciding everything.
    """
    is_few, metrics = x.width <= FEW_COLUMNS, classes(x)
    as_values = Values(x.name, x.values, x.axis, slack=4 / 3 if is_few else FEW_COLUMNS, extremes=False)
    if is_few:
        limit = 0.75 * _A_POINT
        return Reading(x, metrics, [_limited(as_values, limit, 0.1 * limit / metrics[0].limit)])
    doubts: list[DriftMetric] = [
        _limited(as_values, 30 * _A_POINT, x.width / np.mean([value.size for value in x.values]))
    ]
    if x.positions == 1 and x.rare_logits.mean() > 0.9:  # each class may have a sigmoid of its own
        doubts.append(_limited(Scores(Link(x.name, x.axis, "sigmoid"), x.values), 4 * Scores.limit, 0))
    return Reading(x, metrics, doubts)


def _likely_features(x: OutputTraits) -> Reading:
    """A wide output may also be a regression, such as a face's landmarks, whose columns vary in few directions."""
    if x.directions > 8:
        each = _limited(Values(x.name, x.values, x.axis, slack=4, extremes=False), _A_POINT, 0.5)
    else:
        each = _limited(Values(x.name, x.values, x.axis), _A_POINT / 2, 1)
    # Among many features, a channel that is always far below zero is no sign of an event.
    others = [metric for metric in _other_kinds(x) if not isinstance(metric, Scores) or _fires(x, metric)]
    return Reading(x, [Features(x.name, x.values, x.axis)], [each, *_values(x)[1:], *others])


def _fires(x: OutputTraits, scores: Scores) -> bool:
    return any(scores.judged(value).max(initial=0) > 0.5 for value in x.values)


def _other_kinds(x: OutputTraits) -> list[DriftMetric]:
    """What an output might be besides plain numbers."""
    metrics = classes(x) if x.may_be_classes else []
    if x.is_map and x.width <= 4:
        metrics.append(Picture(x.name, x.values))
    if x.rare_logits.any():
        metrics.append(Scores(Link(x.name, x.axis, "sigmoid"), x.values, x.rare_logits.astype(float)))
    elif x.is_squashed or x.is_bounded:  # probabilities beside other values, or made without a Sigmoid
        columns = np.array([are_probabilities(column) and np.median(np.abs(column - 0.5)) > 0.4 for column in x.rows.T])
        if columns.any() and (x.is_squashed or x.rows.max() > 0.5):
            metrics.append(Scores(Link(x.name, x.axis), x.values, columns.astype(float)))
    return metrics


def _is_telling(x: OutputTraits, metric: DriftMetric) -> int:
    """Ranks the plausible kinds by how well they explain the values. That decides only which figure is shown."""
    if isinstance(metric, Classes):
        winners = np.sort(x.rows, 1)[:, -2:]
        return 3 * (np.median(np.diff(winners)) > 1 and not x.rare_logits.all() and x.rows.min() < 0)
    if isinstance(metric, Scores) and metric.link.function == "sigmoid":
        return 2 * _fires(x, metric)
    if isinstance(metric, Picture):
        low, middle, high = np.quantile(x.rows, [0.01, 0.75, 0.99])
        is_scaled = low > -1.2 and (0.5 < high < 1.2 or 100 < high < 300) and middle - low > 0.2 * (high - low)
        return int(is_scaled and picture_axis(x.values[:8]) is not None)
    return 0


def _as_kind(x: OutputTraits, kind: str) -> Reading:
    """A kind that is known."""
    has_columns = x.axis is not None and x.width > 1
    if kind == "labels" or (kind == "segmentation" and x.is_discrete):
        return Reading(x, [Labels(x.name, x.values)])
    if x.values[0].dtype.kind != "f":
        raise _not_held(x, kind)
    if (
        kind in ("logits", "probabilities", "segmentation")
        and has_columns
        and (x.sums_to_one or kind != "probabilities")
    ):
        return Reading(x, classes(x, kind == "segmentation"))
    if kind == "detections" and x.axis is not None and (head := find_head(x.values, x.axis)):
        return Reading(x, [Detections(x.name, x.values, head)])
    if kind == "detections" and x.sums_to_one and (rare := classes(x)[1:]):
        return Reading(x, [*rare, *classes(x)[:1]])
    if kind in ("scores", "detections", "segmentation") and (x.is_bounded or x.is_linear):
        return Reading(x, [Scores(Link(x.name, x.axis, "none" if x.is_bounded else "sigmoid"), x.values)])
    if kind == "image":
        return Reading(x, [Picture(x.name, x.values)])
    if kind == "features":
        each = Values(x.name, x.values, x.axis, slack=1, extremes=False)
        return Reading(x, [Features(x.name, x.values, x.axis), _limited(each, FEW_COLUMNS * Features.limit, 0)])
    if kind == "values":
        return Reading(x, _values(x))
    raise _not_held(x, kind)


def _not_held(x: OutputTraits, kind: str) -> UsageError:
    return UsageError(f"the output {x.name!r}, of shape {x.values[0].shape}, doesn't hold {kind}")


def _with_neighbours(reading: Reading, readings: Sequence[Reading], examples: Sequence[Feed], kind: str) -> Reading:
    """An output with a row for each of another's rare scores describes what those have found."""
    x = reading.traits
    if kind not in ("", "boxes", "distances") or x.is_discrete or x.axis is None:
        return reading
    later = [other.traits for other in readings[readings.index(reading) + 1 :]]
    has_bins = x.values[0].ndim == 4 and x.axis == 1 and x.width == 4 * BINS and not x.is_bounded
    if has_bins and later and later[0].is_squashed and later[0].is_bounded and _grid(later[0]) == _grid(x):
        return Reading(x, [Distances(x.name, later[0].name, later[0].values)])
    finders = [(other, scores) for other in readings if other is not reading and (scores := _finder(other, x))]
    described = [other.traits for other in readings if other is not reading and _finder(reading, other.traits)]
    if kind and (not finders or kind == "distances"):
        raise _not_held(x, kind)
    if not kind and (described or not finders):
        has_boxes = any(other.width in (2, 4, 4 * BINS) or not x.is_map for other in described)
        own = _finder(reading, x)
        return _as_detector(reading, own) if own and (has_boxes or (_is_whole_head(x) and _fires(x, own))) else reading
    other, scores = finders[0]
    boxes = Boxes(x.name, examples, x.axis, scores)
    if kind:
        return Reading(x, [boxes])
    if 1 < x.width <= FEW_COLUMNS and other.traits.is_bounded:
        return Reading(x, [boxes], [_limited(Values(x.name, x.values, x.axis, extremes=False), _A_POINT, 1 / 30)])
    return Reading(x, [boxes], reading.all) if x.width == 4 else Reading(x, reading.metrics, [*reading.doubts, boxes])


def _grid(x: OutputTraits) -> tuple[int, ...]:
    return tuple(size for axis, size in enumerate(x.values[0].shape) if axis != x.axis and size > 1)


def _scores(reading: Reading) -> Scores | None:
    """Bare logits may have two readings as scores: each column by itself, or against a background's."""
    found = [metric for metric in reading.all if isinstance(metric, Scores)]
    return found[-1 if _is_whole_head(reading.traits) else 0] if found else None


def _is_whole_head(x: OutputTraits) -> bool:
    """Such a head has the columns of a box beside its rare logits, where competing classes have one background."""
    has_both = x.rare_logits.any() and (~x.rare_logits).sum() >= 4
    return bool(x.positions >= LEAST_ANCHORS and has_both and not x.leans_to_classes)


def _finder(reading: Reading, other: OutputTraits) -> Scores | None:
    """The metric of a reading's scores, if they are rare and have the same anchors as the other output."""
    x = reading.traits
    if (
        x.positions < LEAST_ANCHORS
        or _grid(x) != _grid(other)
        or len(as_rows(x.values[-1], x.axis)) != len(as_rows(other.values[-1], other.axis))
    ):
        return None
    scores = _scores(reading)
    is_rare = scores and np.mean([candidacy(scores.judged(value).max(1)).mean() for value in x.values]) < 0.2
    return scores if is_rare else None


def _as_detector(reading: Reading, scores: Scores) -> Reading:
    """Show the share of its detections that are kept, which is what people ask about a detector."""
    scores.agreement_name = Detections.agreement_name
    metrics, doubts = ([x for x in part if x is not scores] for part in (reading.metrics, reading.doubts))
    return Reading(reading.traits, [scores, *metrics], doubts)
