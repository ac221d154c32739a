"""A model with the statistics of its layers: all that a lossy pass knows when it makes its proposals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.calibration.statistics import Statistics
from hssvd_onnx.data.padding import Padding
from hssvd_onnx.linalg.moments import Weighting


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
