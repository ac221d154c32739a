"""From what a user gives as calibration data to the samples that fits and checks use."""

from dataclasses import replace
from typing import TYPE_CHECKING

from hssvd_onnx.calibration.padding import without_padding
from hssvd_onnx.calibration.samples import Dataset, split
from hssvd_onnx.calibration.sources import Calibration, Reader
from hssvd_onnx.calibration.streaming import Stream, find_states
from hssvd_onnx.errors import DataError, ModelError
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.graph.runtime import Session

if TYPE_CHECKING:
    from hssvd_onnx.options import Inputs


def load_data(
    graph: Graph, session: Session, source: Calibration, how: "Inputs", trim: bool = True, whole: bool = False
) -> Dataset:
    """`whole` keeps all the samples that training can use."""
    states = find_states(graph, how.states)
    reader = Reader(graph, how.input_shapes, how.preprocessing, states.values())
    data = split(reader.feeds(source), whole=whole)
    try:
        if not reader.streaming:
            session(data.first)
            return without_padding(graph, session, data) if trim else data
        # Whole sequences are held out. Fits see single steps of the others, with the states that the original gave.
        stream = Stream(graph, states)
        steps = split((feed for sequence in data.fit for feed, _ in stream.roll(session, sequence)), False, whole)
        return replace(data, first=steps.first, fit=steps.fit, stream=stream)
    except ModelError as error:
        raise DataError(f"the data doesn't fit the model: {error}") from error
