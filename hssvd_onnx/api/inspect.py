"""`inspect`: a model's layers, their cost, and why any can't be factorized."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass

from hssvd_onnx.analysis.model import analyze
from hssvd_onnx.arrays import Shape
from hssvd_onnx.compression import budgets
from hssvd_onnx.compression.reference import image_inputs
from hssvd_onnx.data.paths import with_reached_branches
from hssvd_onnx.data.states import named_states
from hssvd_onnx.graph.io import ModelSource, load_sized
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import synthetic_feeds
from hssvd_onnx.reporting.build import totals
from hssvd_onnx.reporting.layers import all_sites, describe_attention, obstacle
from hssvd_onnx.reporting.schema import Totals
from hssvd_onnx.system.keywords import takes
from hssvd_onnx.targets import Target, check_dtype, choose_dtype, choose_target


@dataclass(frozen=True)
class LayerCost:
    name: str
    op: str
    inputs: int | None
    outputs: int | None
    kernel: Shape
    macs: int | None
    parameters: int | None
    estimated_us: float | None
    reason: str
    """Why it can't be factorized; empty if it can."""


@dataclass(frozen=True)
class Inspection:
    target: str
    input_shapes: dict[str, Shape]
    totals: Totals
    layers: list[LayerCost]
    attention: dict[str, str]


@dataclass(frozen=True)
class InspectArguments:
    model: ModelSource
    _: KW_ONLY
    target: str | Target = "cpu"
    dtype: str | None = None
    input_shapes: Mapping[str, Shape] | None = None


@takes(InspectArguments)
def inspect(arguments: InspectArguments) -> Inspection:
    """List a model's layers, their cost on a target, and why any can't be factorized."""
    target, dtype = arguments.target, arguments.dtype
    check_dtype(dtype, target)
    graph, size = load_sized(arguments.model)
    (feed,) = synthetic_feeds(graph, Session(graph), arguments.input_shapes or {}, 1)
    graph = with_reached_branches(graph, [feed])
    analysis = analyze(
        graph, feed, choose_target(target, choose_dtype(dtype, bool(image_inputs(graph, named_states(graph)))))
    )
    time, layers = budgets.timer(analysis.target), []
    for site in all_sites(analysis):
        op = analysis.op(site)
        costs = int(op.macs), int(op.weights), round(float(time(op)), 1)
        layers.append(LayerCost(site.name, site.op, op.inputs, op.outputs, op.kernel, *costs, obstacle(analysis, site)))
    layers += [LayerCost(x.name, x.op, None, None, (), None, None, None, x.reason) for x in analysis.refusals]
    shapes = {name: value.shape for name, value in feed.items()}
    return Inspection(analysis.target.name, shapes, totals(analysis, size, None), layers, describe_attention(analysis))
