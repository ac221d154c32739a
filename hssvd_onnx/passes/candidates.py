"""What a lossy pass proposes: options with a predicted drift and a cost, and a way to build the one that is chosen."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Count
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op

Sizes = Mapping[str, tuple[Count, Count]]
"""The input and output channels of each layer, after narrowing."""


class Candidates(ABC):
    """Options of one form, with the drift predicted for each."""

    form: str
    layers: tuple[Site, ...]
    """The layers that it changes, in graph order."""
    ranks: Array
    """`[options, bottlenecks]`."""
    drift: Array
    energy: float = 1
    """The drift of losing everything. Without gradients, drift is comparable between layers only as a share of it."""

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(layer.name for layer in self.layers)

    @abstractmethod
    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        """Rewrite the graph: from the statistics alone, or with `refit` from what its earlier layers really compute."""

    def refit_parameters(self, option: int) -> int:
        """How many values a refit may add to the file, such as a bias where there was none."""
        return 0


class LayerCandidates(Candidates):
    """Ways to compute some layers. The allocator picks one option of one offer for each layer."""

    rigid = False
    """Whether it needs its layers at their full width."""

    @abstractmethod
    def ops(self, sizes: Sizes) -> list[Op]:
        """The nodes that it would emit, with the options along the last axis of their channel counts."""


class WidthCandidates(Candidates):
    """Widths for the channels between some layers. The last option changes nothing."""

    writers: Mapping[str, int]
    """The layers whose outputs shrink, each with its number of channels for a unit of width."""
    readers: Mapping[str, int]

    @abstractmethod
    def ops(self, widths: Array) -> list[Op]:
        """The nodes between its layers whose cost follows the width."""
