"""The rewrites that change nothing but rounding. Each is run against the original before it is kept."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from hssvd_onnx.arrays import Feed
from hssvd_onnx.calibration.drift import relative_change
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.passes.scene import Scene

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

    def apply(self, scene: Scene, rewrites: Sequence[Rewrite]) -> Scene:
        tolerance = TOLERANCE[
            any(dtype.name == "float16" for name, dtype in scene.trace.dtypes.items() if name in scene.trace.live)
        ]
        for rewrite in rewrites:
            graph = scene.graph.copy()
            if not (changed := rewrite(replace(scene, graph=graph))):
                continue
            try:
                graph.prune()
                holds = relative_change(self.original, Session(graph), self.samples) <= tolerance
            except ModelError:
                holds = False
            if holds:
                scene = scene.of(graph)
                self.done.setdefault(rewrite.__name__, []).extend(changed)
            else:
                self.notes.append(f"{rewrite.__name__} was undone, because it moved the outputs by more than rounding")
        return scene
