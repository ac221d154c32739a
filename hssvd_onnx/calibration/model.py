"""A model with the statistics of its layers: all that a lossy pass knows when it makes its proposals."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from hssvd_onnx.analysis.discontinuities import choosing_rows
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.calibration.activations import ActivationCache
from hssvd_onnx.calibration.sequences import RolledActivations
from hssvd_onnx.calibration.statistics import Statistics
from hssvd_onnx.data.padding import Padding
from hssvd_onnx.data.streaming import Stream
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.linalg.moments import Weighting
from hssvd_onnx.system.threads import parallel

Activations = ActivationCache | RolledActivations


@dataclass(frozen=True)
class CalibratedModel(ModelAnalysis):
    sites: Sequence[Site]
    """The layers, tables and cells that may be changed, in graph order."""
    statistics: Statistics
    samples: Sequence[Feed]
    saves: str
    """What is to be saved: "flops", "size" or "latency"."""
    padding: Padding | None = None
    teacher: ModelAnalysis | None = None
    """If this model has already lost something, one that still computes what the user's original does."""
    stream: Stream | None = None
    sequences: Sequence[Feed] = ()
    """If there are any, the statistics, the trials and the refit use these, and `samples` are some of their steps."""

    @property
    def fields(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(CalibratedModel)}

    @cached_property
    def choices(self) -> list[Feed]:
        """For each sample, the rows that this model picks. A changed copy must pick the same, to be compared by row."""
        names = choosing_rows(self.graph, self.trace, [site.nodes[0] for site in self.sites])
        return list(parallel(Session(self.graph, names), self.samples)) if names else []

    @property
    def teachers_choices(self) -> list[Feed]:
        """Those of `choices` that the teacher makes too."""
        names = list(filter(self.is_in_teacher, self.choices[0])) if self.choices else []
        return [{name: chosen[name] for name in names} for chosen in self.choices] if names else []

    def activations(self, graph: Graph, choices: Sequence[Feed] = (), is_edited: bool = False) -> Activations:
        """Of this model's graph, its teacher's or an edited copy, on the samples that fits use."""
        if not (self.stream and self.sequences):
            return ActivationCache(graph, self.samples, choices)
        rolled = RolledActivations(graph, self.stream, self.sequences, is_edited)
        return rolled if is_edited else self._rolled.setdefault(graph, rolled)

    @cached_property
    def _rolled(self) -> dict[Graph, RolledActivations]:
        return {}

    def is_in_teacher(self, name: str) -> bool:
        """A bottleneck, or a tensor with fewer channels or positions, isn't. Its layer is fitted to this model."""
        teacher = self.teacher
        return bool(
            teacher
            and teacher.trace.shapes.get(name) == self.trace.shapes[name]
            and not self.graph.is_resized(name, teacher.graph)
        )

    def weightings(self, layer: Site) -> list[Weighting]:
        """One for each group. Without data, all errors count alike."""
        if layer.name in self.statistics.layers:
            return self.statistics.layers[layer.name].groups
        return [
            Weighting.plain(np.empty((layer.outputs // layer.groups, layer.columns), np.float32), layer.geometry.kernel)
        ] * layer.groups

    def weighting(self, layer: Site) -> Weighting:
        """Of a layer that has one group."""
        return self.weightings(layer)[0]

    def steps(self, channels: int, most: int = 48) -> Array:
        """The ranks or widths to offer below `channels`."""
        step = self.target.rank_step(channels)
        step *= max(-(-channels // (step * most)), 1)
        return np.arange(step, channels, step)
