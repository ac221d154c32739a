"""`verify`: how far one model's outputs are from another's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hssvd_onnx.calibration.data import load_data
from hssvd_onnx.calibration.drift import Judge, OutputDrift, excess, relative_change, worst
from hssvd_onnx.calibration.sources import Calibration
from hssvd_onnx.errors import BudgetError
from hssvd_onnx.graph.io import ModelSource, load_graph
from hssvd_onnx.graph.model import check_interfaces
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import made_up_feeds
from hssvd_onnx.options import Inputs
from hssvd_onnx.passes.half import ROUNDING

_MADE_UP = 4


@dataclass(frozen=True)
class Verification:
    passed: bool
    held_out: int
    outputs: list[OutputDrift]
    relative_change: float | None
    """Without data: the worst output's change on made-up inputs. They can only show that a rewrite is exact."""


def verify(
    original: ModelSource, optimized: ModelSource, calibration: Calibration = None, **options: Any
) -> Verification:
    """`options` are the fields of `Inputs`."""
    how, graph, other = Inputs(**options), load_graph(original), load_graph(optimized)
    check_interfaces(graph, other)
    session, new = Session(graph), Session(other)
    if calibration is None:
        change = relative_change(session, new, made_up_feeds(graph, session, how.input_shapes, _MADE_UP))
        return Verification(change <= ROUNDING, 0, [], min(change, 1e30))
    data = load_data(graph, session, calibration, how)
    drifts = Judge(graph, session, data.fit, how.output_kinds, how.max_drift).measure(new, data.held_out, data.stream)
    return Verification(excess(drifts) <= 1, len(data.held_out), drifts, None)


def check_limits(drifts: Sequence[OutputDrift]) -> None:
    if excess(drifts) > 1:
        over = worst(drifts)
        raise BudgetError(f"the drift of {over.name!r} can be kept to {over.upper:.3g}, but not to {over.limit:.3g}")
