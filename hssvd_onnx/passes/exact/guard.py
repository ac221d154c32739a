"""The rewrites that change nothing but rounding. Each is run against the original before it is kept."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Feed
from hssvd_onnx.drift.rounding import relative_change
from hssvd_onnx.errors import ModelError, UsageError, one_line
from hssvd_onnx.graph.graph import Graph, check_interfaces
from hssvd_onnx.graph.runtime import Session

Rewrite = Callable[[ModelAnalysis], list[str]]
"""Edits the scene's graph, and returns the layers that it changed."""
TOLERANCE = {False: 1e-3, True: 1e-2}
"""The relative change in an output that rounding explains, by whether the model computes in float16."""


@dataclass
class ExactRewrites:
    original: Session
    samples: Sequence[Feed]
    done: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __add__(self, other: "ExactRewrites") -> "ExactRewrites":
        return replace(self, done=deepcopy(self.done | other.done), notes=self.notes + other.notes)

    def apply(self, analysis: ModelAnalysis, rewrites: Sequence[Rewrite]) -> ModelAnalysis:
        for rewrite in rewrites:
            graph = analysis.graph.copy()
            if changed := rewrite(replace(analysis, graph=graph)):
                analysis = self._checked(analysis, graph, rewrite.__name__, changed)
        return analysis

    def apply_outside(
        self, analysis: ModelAnalysis, passes: Sequence[Callable[[ModelProto], ModelProto]]
    ) -> ModelAnalysis:
        """A user's own passes, which are held to the same."""
        for function in passes:
            name = getattr(function, "__name__", type(function).__name__)
            try:
                graph = Graph(function(analysis.graph.to_model()))
            except Exception as error:  # the user's code may raise anything
                raise UsageError(f"the pass {name} failed with {type(error).__name__}: {one_line(error)}") from error
            if graph.digest() != analysis.graph.digest():
                check_interfaces(analysis.graph, graph)
                old = {node.proto.SerializeToString() for node in analysis.graph.nodes}
                changed = [node.name for node in graph.nodes if node.proto.SerializeToString() not in old]
                analysis = self._checked(analysis, graph, name, changed)
        return analysis

    def _checked(self, analysis: ModelAnalysis, graph: Graph, name: str, changed: list[str]) -> ModelAnalysis:
        halves = any(dtype.name == "float16" for x, dtype in analysis.trace.dtypes.items() if x in analysis.trace.live)
        with suppress(ModelError):
            graph.prune()
            if relative_change(self.original, Session(graph, self.original.wanted), self.samples) <= TOLERANCE[halves]:
                analysis = analysis.of(graph)
                self.done.setdefault(name, []).extend(changed)
                return analysis
        self.notes.append(f"{name} was undone, because it moved the outputs by more than rounding")
        return analysis
