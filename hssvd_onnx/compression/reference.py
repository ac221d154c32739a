"""The user's original and their samples: what every result is fitted to and judged against."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from hssvd_onnx.analysis.detection_heads import cut, declare_outputs
from hssvd_onnx.analysis.model import Selection
from hssvd_onnx.arrays import Feed
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.data.images import channel_axis
from hssvd_onnx.data.loading import load_data
from hssvd_onnx.data.paths import serving_unreached_branches, with_reached_branches
from hssvd_onnx.data.readers import Calibration
from hssvd_onnx.data.states import check_states, named_states
from hssvd_onnx.data.views import picture_axis
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.drift.normalisation import check_pictures
from hssvd_onnx.drift.output_kinds import check_kinds
from hssvd_onnx.graph.fixing import fix_inputs, fixed_inputs
from hssvd_onnx.graph.graph import Graph, check_interfaces, declared_shape
from hssvd_onnx.graph.io import ModelSource, load_graph, load_model, load_sized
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

    def narrowed(self, selection: Selection) -> Selection:
        """The layers that the user lets us change, less those whose changes the samples can't check."""
        return replace(selection, unchecked=serving_unreached_branches(self.graph)) if self.data else selection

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
    graph = fix_inputs(graph, how.fix)
    if isinstance(how, CutOptions):
        graph = cut(graph, how.outputs, how.head, how.input_shapes)
    check_kinds(graph.outputs, how.output_kinds)
    check_states(graph, how.states)
    session, states = Session(graph), dict(how.states) or named_states(graph)
    if calibration is None:
        checks = synthetic_feeds(graph, session, how.input_shapes, _CHECKS // 2)
        graph = with_reached_branches(declare_outputs(graph, checks[0]), checks)
        return Reference(graph, size, session, states, checks[0], checks, None, None)
    data = load_data(
        graph,
        session,
        calibration,
        input_shapes=how.input_shapes,
        preprocessing=how.preprocessing,
        states=how.states,
        trust_data=how.trust_data,
        whole=whole,
    )
    how.preprocessing.check_used(data.read_from, exporting)
    loaded = graph
    if exporting and (constants := _fixable(graph, data, how)):
        graph, data = fix_inputs(graph, constants), data.without(constants)
    graph = with_reached_branches(graph, data.usual.fit)
    session = session if graph is loaded else Session(graph)
    graph = declare_outputs(graph, data.first)
    states = dict(data.stream.states if data.stream else how.states) or _recorded_states(graph, data)
    proved = states if data.stream else how.states
    evaluator = DriftEvaluator(graph, session, data.usual, how.output_kinds, how.max_drift, proved)
    if not how.trust_data:
        check_pictures(graph, evaluator, how.preprocessing)
    feed = synthetic_feed(graph, how.input_shapes, like=data.first)
    return Reference(graph, size, evaluator.session, states, feed, list(data.fit[:_CHECKS]), evaluator, data)


def _fixable(graph: Graph, data: Dataset, how: DataOptions) -> Feed:
    """The inputs that a build can do without. One that `--input-shape` may resize has to stay."""
    sized = synthetic_feed(graph, how.input_shapes, like=data.first)
    constants = {x: value for x, value in data.constants.items() if sized[x].size == 1 and x not in how.input_shapes}
    return constants if len(constants) < len(data.held_out[0]) else {}


def _recorded_states(graph: Graph, data: Dataset) -> dict[str, str]:
    """Where the samples hold every input, only names tell a state. That keeps it out of int8, and lifts no limit."""
    named = named_states(graph).items()
    return {output: name for output, name in named if picture_axis([x[name] for x in data.fit[:_CHECKS]]) is None}


def load_pair(
    original: ModelSource, other: ModelSource, calibration: Calibration, how: DataOptions, whole: bool = False
) -> tuple[Reference, Graph]:
    """An original, and a model that was made from it. The inputs that were fixed in that one are fixed in both."""
    graph = load_graph(other)
    if fixed := fixed_inputs(graph):  # the original may lack some of them already
        names = {value.name for value in load_model(original).graph.input}
        fixed = {name: value for name, value in fixed.items() if name in names}
    graph = fix_inputs(graph, {name: value for name, value in how.fix.items() if name not in fixed})
    reference = load_reference(original, calibration, replace(how, fix={**how.fix, **fixed}), whole=whole)
    check_interfaces(reference.graph, graph)
    return reference, with_reached_branches(graph, reference.data.fit if reference.data else reference.checks)
