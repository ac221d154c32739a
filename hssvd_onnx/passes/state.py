"""A copy of the graph while lossy rewrites are applied to it, with what pruning has done to each layer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.linalg.forms import Chain, compose
from hssvd_onnx.linalg.moments import Weighting
from hssvd_onnx.linalg.selection import narrowed, predictor


@dataclass
class RewriteState:
    """A copy of the graph that is being rewritten."""

    graph: Graph
    layers: dict[str, Layer]
    """With the weights that narrowing has left them."""
    encodings: dict[str, Array] = field(default_factory=dict)
    """How each narrowed layer's outputs follow from the original's."""
    decodings: dict[str, tuple[Array, Array]] = field(default_factory=dict)
    """How each narrowed layer's original inputs are predicted from its new ones, and its new mean patch."""

    channels: dict[str, Array] = field(default_factory=dict)
    """Those that are left of each tensor that several groups may narrow."""

    def __post_init__(self) -> None:
        self.widths = {name: layer.outputs for name, layer in self.layers.items()}
        """Before narrowing."""
        self._narrowed: dict[str, Array] = {}
        """The covariance of each narrowed layer's new inputs."""

    @classmethod
    def of(cls, graph: Graph, sites: Sequence[Site]) -> "RewriteState":
        return cls(graph.copy(), {site.name: site for site in sites if isinstance(site, Layer)})

    def update(self, name: str, weight: Array, bias: Array | None) -> None:
        layer = self.layers[name] = replace(self.layers[name], weight=weight, bias=bias)
        layer.rewrite(self.graph, [layer.factor])

    def narrow_outputs(self, name: str, encode: Array) -> None:
        """`encode` acts on the channels that it has now."""
        layer = self.layers[name]
        self.encodings[name] = narrowed(self.encodings[name], encode) if name in self.encodings else encode
        self.graph.forget_shapes(node.output for node in layer.nodes)
        self.update(name, narrowed(layer.weight, encode), None if layer.bias is None else narrowed(layer.bias, encode))

    def narrow_depthwise(self, nodes: Sequence[Node], kept: Mapping[str, Array]) -> None:
        """Follow the depthwise layers among some nodes, once those have kept these channels of their outputs."""
        for name, layer in self.layers.items():
            if layer.groups > 1 and layer.nodes[0] in nodes:
                some, bias = kept[layer.output], layer.bias
                self.encodings[name] = self.encodings[name][some] if name in self.encodings else some
                weight, bias = layer.weight[some], None if bias is None else bias[some]
                self.layers[name] = replace(layer, weight=weight, bias=bias, groups=len(some))

    def narrow_inputs(self, name: str, encode: Array, weighting: Weighting) -> None:
        """Have a layer read narrowed channels, and predict the lost ones from them."""
        layer, covariance = self.layers[name], self._narrowed.get(name, weighting.channels)
        earlier, before = self.decodings.get(name, (None, weighting.mean))
        decode, mean = predictor(covariance, encode), narrowed(before.reshape(-1, len(covariance)).T, encode).T.ravel()
        self.decodings[name] = decode if earlier is None else earlier @ decode, mean
        self._narrowed[name] = narrowed(narrowed(covariance, encode).T, encode)
        weight = compose([decode, layer.weight])
        self.update(name, weight, layer.respond(before) - weight @ mean)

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
