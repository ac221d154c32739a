"""The contract of lossy rewrites: they offer options with a predicted drift, and build the one that is chosen."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from hssvd_onnx.arrays import Array, Count, Feed
from hssvd_onnx.calibration.padding import Padding
from hssvd_onnx.calibration.statistics import Statistics
from hssvd_onnx.graph.layers import Layer
from hssvd_onnx.graph.model import Graph
from hssvd_onnx.linalg.forms import Chain, compose
from hssvd_onnx.linalg.moments import Weighting
from hssvd_onnx.linalg.selection import narrowed, predictor
from hssvd_onnx.passes.scene import Scene
from hssvd_onnx.passes.settings import Settings
from hssvd_onnx.targets.base import Op

if TYPE_CHECKING:
    from hssvd_onnx.passes.refit import Refit

Sizes = Mapping[str, tuple[Count, Count]]
"""The input and output channels of each layer, after narrowing."""


@dataclass(frozen=True)
class Survey(Scene):
    """What a lossy pass knows when it makes its offers."""

    sites: Sequence[Layer]
    """The layers, tables and cells that may be changed, in graph order."""
    statistics: Statistics
    samples: Sequence[Feed]
    settings: Settings
    padding: Padding | None = None

    def weightings(self, layer: Layer) -> list[Weighting]:
        """One for each group. Without data, all errors count alike."""
        if layer.name in self.statistics.layers:
            return self.statistics.layers[layer.name].groups
        return [Weighting.plain(weight, layer.window.kernel) for weight in np.split(layer.weight, layer.groups)]

    def weighting(self, layer: Layer) -> Weighting:
        """Of a layer that has one group."""
        return self.weightings(layer)[0]

    def steps(self, channels: int, most: int = 48) -> Array:
        """The ranks or widths to offer below `channels`."""
        step = self.target.rank_step(channels)
        step *= max(-(-channels // (step * most)), 1)
        return np.arange(step, channels, step)


@dataclass
class Draft:
    """A copy of the graph that is being rewritten."""

    graph: Graph
    layers: dict[str, Layer]
    """With the weights that narrowing has left them."""
    encodings: dict[str, Array] = field(default_factory=dict)
    """How each narrowed layer's outputs follow from the original's."""
    decodings: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """How each narrowed layer's original inputs are predicted from its new ones, and its new mean patch."""

    def __post_init__(self) -> None:
        self.widths = {name: layer.outputs for name, layer in self.layers.items()}
        """Before narrowing."""

    @classmethod
    def of(cls, graph: Graph, layers: Sequence[Layer]) -> "Draft":
        return cls(graph.copy(), {layer.name: layer for layer in layers})

    def update(self, name: str, weight: Array, bias: Array | None) -> None:
        layer = self.layers[name] = replace(self.layers[name], weight=weight, bias=bias)
        layer.rewrite(self.graph, [layer.factor])

    def narrow_outputs(self, name: str, encode: Array) -> None:
        layer, self.encodings[name] = self.layers[name], encode
        self.graph.forget_shapes(node.output for node in layer.nodes)
        self.update(name, narrowed(layer.weight, encode), None if layer.bias is None else narrowed(layer.bias, encode))

    def narrow_inputs(self, name: str, encode: Array, weighting: Weighting) -> None:
        """Have a layer read narrowed channels, and predict the lost ones from them."""
        layer, decode = self.layers[name], predictor(weighting.channels, encode)
        mean = narrowed(weighting.mean.reshape(-1, len(decode)).T, encode).T.ravel()
        weight, self.decodings[name] = compose([decode, layer.weight]), (decode, mean)
        self.update(name, weight, layer.respond(weighting.mean) - weight @ mean)

    def adapted(self, names: Sequence[str], chain: Chain, mean: Array) -> tuple[Chain, Array]:
        """A chain for the original layers, stacked, and their mean patch, as narrowing has changed both."""
        if names[0] in self.decodings:
            decode, mean = self.decodings[names[0]]
            chain = [compose([decode, chain[0]]), *chain[1:]]
        if not self.encodings.keys() & set(names):
            return chain, mean
        ends = np.cumsum([self.widths[name] for name in names[:-1]], dtype=int)
        parts = zip(np.split(chain[-1], ends), map(self.encodings.get, names), strict=True)
        return [*chain[:-1], np.concatenate([x if e is None else narrowed(x, e) for x, e in parts])], mean


class Curve(ABC):
    """Options of one form, with the drift predicted for each."""

    form: str
    layers: tuple[Layer, ...]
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
    def build(self, draft: Draft, option: int, refit: "Refit | None") -> None:
        """Rewrite the draft: from the statistics alone, or with `refit` from what the draft really computes."""


Proposal = Callable[[], Sequence[Curve]]


class Offer(Curve):
    """Ways to compute some layers. The allocator picks one option of one offer for each layer."""

    rigid = False
    """Whether it needs its layers at their full width."""

    @abstractmethod
    def ops(self, sizes: Sizes) -> list[Op]:
        """The nodes that it would emit, with the options along the last axis of their channel counts."""


class Narrowing(Curve):
    """Widths for the channels between some layers. The last option changes nothing."""

    writers: Mapping[str, int]
    """The layers whose outputs shrink, each with its number of channels for a unit of width."""
    readers: Mapping[str, int]

    @abstractmethod
    def ops(self, widths: Array) -> list[Op]:
        """The nodes between its layers whose cost follows the width."""
