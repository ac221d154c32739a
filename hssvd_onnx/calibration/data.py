"""From what a user gives as calibration data to the samples that fits and checks use."""

from collections.abc import Mapping
from dataclasses import replace

from hssvd_onnx.arrays import Shape
from hssvd_onnx.calibration.images import Preprocessing
from hssvd_onnx.calibration.padding import without_padding
from hssvd_onnx.calibration.samples import Dataset, split
from hssvd_onnx.calibration.sources import Calibration, Reader
from hssvd_onnx.calibration.streaming import Stream, find_states
from hssvd_onnx.errors import DataError, ModelError
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.graph.runtime import Session


def load_data(
    graph: Graph,
    session: Session,
    source: Calibration,
    input_shapes: Mapping[str, Shape],
    how: Preprocessing,
    given_states: Mapping[str, str],
    trim: bool = True,
) -> Dataset:
    states = find_states(graph, given_states)
    reader = Reader(graph, input_shapes, how, states.values())
    data = split(reader.feeds(source))
    try:
        if not reader.streaming:
            session(data.first)
            return without_padding(graph, session, data) if trim else data
        # Whole sequences are held out. Fits see single steps of the others, with the states that the original gave.
        stream = Stream(graph, states)
        steps = split((feed for sequence in data.fit for feed, _ in stream.roll(session, sequence)), hold_out=False)
        return replace(data, first=steps.first, fit=steps.fit, stream=stream)
    except ModelError as error:
        raise DataError(f"the data doesn't fit the model: {error}") from error
