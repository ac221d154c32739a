"""From what a user gives as calibration data to the samples that fits and checks use."""

import logging
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import numpy as np

from hssvd_onnx.arrays import Feed, Shape, is_float
from hssvd_onnx.data.dataset import MAX_FIT, MAX_HELD_OUT, Dataset, Samples, split
from hssvd_onnx.data.images import Preprocessing
from hssvd_onnx.data.padding import find_padding, trimmer
from hssvd_onnx.data.readers import Calibration, Reader
from hssvd_onnx.data.streaming import CHAIN, Stream, chained, concatenated, length
from hssvd_onnx.data.views import find_views
from hssvd_onnx.errors import DataError, ModelError
from hssvd_onnx.graph.graph import Graph, declared_shape
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)


def load_data(
    graph: Graph,
    session: Session,
    source: Calibration,
    *,
    input_shapes: Mapping[str, Shape],
    preprocessing: Preprocessing,
    states: Mapping[str, str],
    trust_data: bool,
    whole: bool,
) -> Dataset:
    """`whole` keeps all the samples that training can use."""
    reader, constants = Reader(graph, input_shapes, preprocessing, states, session), Feed()
    feeds = _watched(reader.feeds(source), graph, constants)
    data = split(feeds, whole=whole, grouped=not trust_data)
    data = replace(data, read_from=reader.read_from, constants=constants if data.count > 1 else {})
    try:
        if reader.streaming:
            return _with_steps(data, Stream(graph, reader.states), session, is_guessed=reader.states != states)
        session(data.first)
        data = replace(data, padding=find_padding(session, data.fit), views=find_views(session, data.fit))
    except ModelError as error:
        raise DataError(f"the data doesn't fit the model: {error}") from error
    _log.info("read %d samples, of which %d differ and %d are held out", data.read, data.count, len(data.held_out))
    if data.padding:
        _log.info("%r %s padding", data.padding.source, "marks" if data.padding.proved else "may mark")
    if data.padding and (trimmed := trimmer(graph, session, data.padding, data.fit)):
        fit, held_out = (Samples.of(map(trimmed, part)) for part in (data.fit, data.held_out))
        return replace(data, fit=fit, held_out=held_out)
    return data


def _watched(feeds: Iterable[Feed], graph: Graph, constants: Feed) -> Iterator[Feed]:
    """Pass the feeds on, and leave in `constants` the inputs of one number that never changed."""
    ranks = {value.name: len(shape) for value in graph.inputs if (shape := declared_shape(value)) is not None}
    for index, feed in enumerate(feeds):
        if not index:  # a sequence has one more axis
            sizes = {name: math.prod(x.shape[x.ndim - ranks[name] :]) for name, x in feed.items() if name in ranks}
            constants |= {name: feed[name].ravel()[0] for name, size in sizes.items() if size == 1}
        for name in [name for name, value in constants.items() if np.any(feed[name] != value)]:
            del constants[name]
        yield feed


def _with_steps(data: Dataset, stream: Stream, session: Session, is_guessed: bool) -> Dataset:
    """Whole sequences are held out. `fit` gets single steps of the others, with the original's states."""
    if is_guessed and length(data.first) == 1 and max(map(length, data.fit)) == 1:
        name = next(iter(stream.zeros))
        raise DataError(f"the data has no array for the input {name!r}: if it is a state, give sequences of steps")
    every = max(sum(map(length, data.fit[:MAX_FIT])) // (2 * MAX_FIT), 1)
    feeds = (feed for sequence in data.fit[:MAX_FIT] for feed, _ in stream.roll(session, sequence))
    steps = split(islice(feeds, 0, None, every), hold_out=False)
    with Tolerating(_log, "each sequence is run by itself", ModelError):
        runs = (stream.roll(session, concatenated(chain)) for chain in chained(data.held_out[:MAX_HELD_OUT], CHAIN))
        stream.goes_on = all(
            np.isfinite(x).all() for run in runs for _, step in run for x in step.values() if is_float(x)
        )
    return replace(data, first=steps.first, fit=steps.fit, stream=stream, sequences=data.fit)
