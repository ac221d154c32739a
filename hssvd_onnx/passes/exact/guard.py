"""The rewrites that change nothing but rounding. Each is run against the original before it is kept."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace

from onnx import ModelProto

from hssvd_onnx.analysis.model import Scene
from hssvd_onnx.arrays import Feed
from hssvd_onnx.drift.rounding import relative_change
from hssvd_onnx.errors import ModelError, UsageError, one_line
from hssvd_onnx.graph.graph import Graph, check_interfaces
from hssvd_onnx.graph.runtime import Session

Rewrite = Callable[[Scene], list[str]]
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

    def apply(self, scene: Scene, rewrites: Sequence[Rewrite]) -> Scene:
        for rewrite in rewrites:
            graph = scene.graph.copy()
            if changed := rewrite(replace(scene, graph=graph)):
                scene = self._checked(scene, graph, rewrite.__name__, changed)
        return scene

    def apply_outside(self, scene: Scene, passes: Sequence[Callable[[ModelProto], ModelProto]]) -> Scene:
        """A user's own passes, which are held to the same."""
        for function in passes:
            name = getattr(function, "__name__", type(function).__name__)
            try:
                graph = Graph(function(scene.graph.to_model()))
            except Exception as error:  # the user's code may raise anything
                raise UsageError(f"the pass {name} failed with {type(error).__name__}: {one_line(error)}") from error
            if graph.digest() != scene.graph.digest():
                check_interfaces(scene.graph, graph)
                old = {node.proto.SerializeToString() for node in scene.graph.nodes}
                changed = [node.name for node in graph.nodes if node.proto.SerializeToString() not in old]
                scene = self._checked(scene, graph, name, changed)
        return scene

    def _checked(self, scene: Scene, graph: Graph, name: str, changed: list[str]) -> Scene:
        halves = any(dtype.name == "float16" for x, dtype in scene.trace.dtypes.items() if x in scene.trace.live)
        with suppress(ModelError):
            graph.prune()
            if relative_change(self.original, Session(graph, self.original.wanted), self.samples) <= TOLERANCE[halves]:
                scene = scene.of(graph)
                self.done.setdefault(name, []).extend(changed)
                return scene
        self.notes.append(f"{name} was undone, because it moved the outputs by more than rounding")
        return scene
