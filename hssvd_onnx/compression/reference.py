"""The user's original and their samples: what every result is fitted to and judged against."""

from collections.abc import Mapping
from dataclasses import dataclass

from hssvd_onnx.analysis.detection_heads import cut, declare_outputs
from hssvd_onnx.arrays import Feed
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.data.images import channel_axis
from hssvd_onnx.data.loading import load_data
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.data.streaming import find_states
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.normalisation import check_pictures
from hssvd_onnx.drift.output_kinds import check_kinds
from hssvd_onnx.graph.graph import Graph, declared_shape
from hssvd_onnx.graph.io import ModelSource, load_sized
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import synthetic_feed, synthetic_feeds
from hssvd_onnx.options import CutOptions, DataOptions

_CHECKS = 4


@dataclass(frozen=True)
class Reference:
    graph: Graph
    bytes: int
    session: Session
    states: Mapping[str, str]
    """The input that each state output is fed back to."""
    feed: Feed
    """Inputs of the shape that costs are counted at."""
    checks: list[Feed]
    """For checking exact rewrites: real samples if there are any, and otherwise made-up ones."""
    evaluator: DriftEvaluator | None
    all_data: Dataset | None
    """With the samples that only training uses."""

    @property
    def data(self) -> Dataset | None:
        return self.evaluator.data if self.evaluator else None

    @property
    def suits_int8(self) -> bool:
        """Whether an NPU gets int8 by default. Board code that feeds states back expects them in float16."""
        return self.data is not None and not self.states

    @property
    def images(self) -> list[str]:
        return image_inputs(self.graph, self.states)


def image_inputs(graph: Graph, states: Mapping[str, str]) -> list[str]:
    """Those that are shaped like an image, and aren't fed back."""
    return [x.name for x in graph.inputs if channel_axis(declared_shape(x)) and x.name not in states.values()]


def load_reference(
    source: ModelSource,
    calibration: Calibration,
    how: DataOptions,
    *,
    whole: bool = False,
    exporting: bool = False,
) -> Reference:
    """`whole` keeps all the samples that training can use. When `exporting`, preprocessing is the board's too."""
    if calibration is None:
        how.check_without_data(exporting)
    graph, size = load_sized(source)
    if isinstance(how, CutOptions):
        graph = cut(graph, how.outputs, how.head, how.input_shapes)
    check_kinds(graph.outputs, how.output_kinds)
    session, states = Session(graph), find_states(graph, how.states)
    if calibration is None:
        checks = synthetic_feeds(graph, session, how.input_shapes, _CHECKS // 2)
        return Reference(declare_outputs(graph, checks[0]), size, session, states, checks[0], checks, None, None)
    data = load_data(
        graph,
        session,
        calibration,
        input_shapes=how.input_shapes,
        preprocessing=how.preprocessing,
        states=states,
        trust_data=how.trust_data,
        whole=whole,
    )
    how.preprocessing.check_used(data.read_from, exporting)
    graph = declare_outputs(graph, data.first)
    evaluator = DriftEvaluator(graph, session, data.usual, how.output_kinds, how.max_drift, states)
    if not how.trust_data:
        check_pictures(graph, evaluator, how.preprocessing)
    feed = synthetic_feed(graph, how.input_shapes, like=data.first)
    return Reference(graph, size, evaluator.session, states, feed, list(data.fit[:_CHECKS]), evaluator, data)
