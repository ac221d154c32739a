"""From what a user gives as calibration data to the samples that fits and checks use."""

import logging
from collections.abc import Mapping
from dataclasses import replace

from hssvd_onnx.arrays import Shape
from hssvd_onnx.data.dataset import Dataset, Samples, split
from hssvd_onnx.data.images import Preprocessing
from hssvd_onnx.data.padding import find_padding, trimmer
from hssvd_onnx.data.readers import Calibration, Reader
from hssvd_onnx.data.streaming import Stream
from hssvd_onnx.data.views import find_views
from hssvd_onnx.errors import DataError, ModelError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session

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
    reader = Reader(graph, input_shapes, preprocessing, states.values(), session)
    data = replace(split(reader.feeds(source), whole=whole, grouped=not trust_data), read_from=reader.read_from)
    try:
        if reader.streaming:
            # Whole sequences are held out. Fits see single steps of the others, with the original's states.
            stream = Stream(graph, states)
            steps = split((feed for sequence in data.fit for feed, _ in stream.roll(session, sequence)), False, whole)
            return replace(data, first=steps.first, fit=steps.fit, stream=stream)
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
