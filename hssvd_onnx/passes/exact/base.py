"""What all exact passes share: each is run beside the model that it was given, and undone if the outputs differ."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from onnx import ModelProto

from hssvd_onnx.analysis.model import ModelAnalysis, analyze
from hssvd_onnx.arrays import Feed, Shape
from hssvd_onnx.drift.rounding import relative_change
from hssvd_onnx.errors import ModelError, UsageError, one_line
from hssvd_onnx.graph.graph import Graph, check_interfaces
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import synthetic_feeds
from hssvd_onnx.options import Rewrite
from hssvd_onnx.passes.base import Match, Pass, PassResult, Skip
from hssvd_onnx.system.logs import Tolerating
from hssvd_onnx.targets import Target, choose_target

_log = logging.getLogger(__name__)
Edits = Iterator[Match[None] | Skip]
TOLERANCE = {False: 1e-3, True: 1e-2}
"""The relative change in an output that rounding explains, by whether the model computes in float16."""


@dataclass(frozen=True)
class Rewritten:
    """A `PassResult` whose model is still a graph. That is the given one if nothing was changed."""

    graph: Graph
    changed: list[str]
    skipped: dict[str, str]
    undone: list[str]
    is_undone: bool = False


class ExactPass(Pass[ModelAnalysis, None]):
    """A match edits `model.graph`, which is a copy. Each is applied before `find` is asked for the next."""

    def apply(self, model: ModelAnalysis, before: Session, samples: Sequence[Feed]) -> Rewritten:
        """`before` runs the model as it was."""
        twin = model.with_copied_graph()
        graph, changed, skipped, is_matched = twin.graph, list[str](), dict[str, str](), False
        for found in self.find(twin):
            if isinstance(found, Skip):
                _log.debug("%s leaves %s, because %s", self.name, found.layer, found.reason)
                skipped[found.layer] = found.reason
                continue
            with graph.rewriting(found.layers):
                found.apply()
            changed, is_matched = [*changed, *found.layers], True
        if not is_matched:
            return Rewritten(model.graph, [], skipped, [])
        if not self._is_same(model, graph, before, samples):
            return Rewritten(model.graph, [], skipped, changed, is_undone=True)
        return Rewritten(graph, changed, {name: why for name, why in skipped.items() if name not in changed}, [])

    def _is_same(self, model: ModelAnalysis, graph: Graph, before: Session, samples: Sequence[Feed]) -> bool:
        in_float16 = any(dtype.name == "float16" for x, dtype in model.trace.dtypes.items() if x in model.trace.live)
        with Tolerating(_log, f"{self.name} made a model that doesn't run", ModelError):
            graph.prune()
            change = relative_change(before, Session(graph, before.wanted), samples)
            _log.info("%s moves the outputs by %.2g of their size", self.name, change)
            return change <= TOLERANCE[in_float16]
        return False

    def run(
        self,
        model: ModelProto,
        *,
        target: str | Target = "cpu",
        dtype: str = "i8",
        input_shapes: Mapping[str, Shape] | None = None,
    ) -> PassResult:
        """Apply the pass by itself, and check it on made-up inputs. `target` decides where it pays."""
        graph = load_graph(model)
        feeds = synthetic_feeds(graph, session := Session(graph), input_shapes or {}, 2)
        result = self.apply(analyze(graph, feeds[0], choose_target(target, dtype)), session, feeds)
        return PassResult(result.graph.to_model(), result.changed, result.skipped, result.undone)

    def __call__(
        self,
        model: ModelProto,
        *,
        target: str | Target = "cpu",
        dtype: str = "i8",
        input_shapes: Mapping[str, Shape] | None = None,
    ) -> ModelProto:
        """Like `run`, but returns only the new model."""
        return self.run(model, target=target, dtype=dtype, input_shapes=input_shapes).model


class FunctionPass(ExactPass):
    """A user's function from one model to another."""

    def __init__(self, function: Rewrite) -> None:
        self._function, self.name = function, getattr(function, "__name__", type(function).__name__)

    def find(self, model: ModelAnalysis) -> Edits:
        try:
            graph = Graph(self._function(model.graph.to_model()))
        except Exception as error:  # the user's code may raise anything
            raise UsageError(f"the pass {self.name} failed with {type(error).__name__}: {one_line(error)}") from error
        if graph.digest() != model.graph.digest():
            check_interfaces(model.graph, graph)
            old = {node.proto.SerializeToString() for node in model.graph.nodes}
            changed = [node.name for node in graph.nodes if node.proto.SerializeToString() not in old]
            yield Match(changed, partial(model.graph.assign, graph))
