"""The parts of a convolutional network that would run on a map of any size."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Shape
from hssvd_onnx.graph.graph import has_fixed_sizes
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import ELEMENTWISE, POOLING

_WINDOWED = POOLING | {"Conv", "ConvTranspose", "BatchNormalization", "InstanceNormalization", "Pad", "Dropout", "LRN"}
_BY_BLOCKS = {"DepthToSpace", "SpaceToDepth"}
_LEAST_SIDE = 4


@dataclass(frozen=True, eq=False)
class MapRegion:
    """All that follows one map, as far as it takes any size."""

    start: str
    nodes: frozenset[Node]
    layers: Sequence[str]
    maps: Mapping[str, Shape]
    """The height and width of each tensor that would shrink."""
    exits: Mapping[str, frozenset[str]]
    """The maps that are also needed at their old size, each with the outputs of the nodes that need it so."""
    ends: Sequence[str]
    """The tensors that must keep their shapes."""

    def sizes(self, scale: float) -> Shape:
        """For `start`, near this scale, and such that the smallest map loses whole rows and columns."""
        smallest = np.min(list(self.maps.values()), 0)
        fewer = np.where(smallest < _LEAST_SIDE, smallest, np.minimum(np.rint(scale * smallest), smallest - 1))
        return tuple(np.rint(fewer / smallest * self.maps[self.start]).astype(int).tolist())

    def size_of(self, name: str, sizes: Shape) -> Shape:
        """A map's size, once `start` has these."""
        return tuple(np.rint(np.divide(sizes, self.maps[self.start]) * self.maps[name]).astype(int).tolist())


def find_map_regions(model: ModelAnalysis) -> Iterator[MapRegion | tuple[str, str]]:
    """From the first map and from the start of each later stage. A pair is a layer, and why it starts no region."""
    convolutions = [x for x in (*model.layers, *model.frozen) if x.op == "Conv" and len(x.geometry.kernel) == 2]
    convolutions.sort(key=lambda layer: list(model.ops).index(layer.nodes[0]))
    starting = [layer for layer in convolutions if layer is convolutions[0] or max(layer.geometry.strides) > 1]
    for start, layer in {layer.input: layer for layer in starting}.items():
        region = _region(model, start)
        if not region.layers or min(map(min, region.maps.values())) < _LEAST_SIDE:
            yield layer.name, "its maps are too small to shrink"
        elif not all(map(model.allows, region.layers)):
            yield layer.name, "--skip or --only excludes a layer that would run on the smaller map"
        elif region.exits and not has_fixed_sizes(model.graph):
            yield layer.name, "a map would have to grow back to a size that isn't fixed"
        else:
            yield region


def _region(model: ModelAnalysis, start: str) -> MapRegion:
    graph, shapes = model.graph, model.trace.shapes
    maps, nodes = {start: shapes[start][2:]}, list[Node]()
    for node in model.ops:
        if not maps.keys().isdisjoint(node.reads) and _takes_any_size(model, node, maps):
            nodes.append(node)
            maps |= {name: shapes[name][2:] for name in node.outputs if _is_map(shapes.get(name, ()))}
    inside, exits = frozenset(nodes), {}
    for name in list(maps)[1:]:
        leaving = [node.output for node in graph.readers(name) if node not in inside and not _reads_batch(model, node)]
        if leaving or name in graph.outputs:
            exits[name] = frozenset(leaving)
    layers = [x.name for x in (*model.layers, *model.frozen) if x.nodes[0] in inside]
    return MapRegion(start, inside, layers, maps, exits, [*exits, *(x for x in graph.outputs if x in shapes)])


def _is_map(shape: Shape) -> bool:
    return len(shape) == 4 and math.prod(shape[2:]) > 1


def _reads_batch(model: ModelAnalysis, node: Node) -> bool:
    """Whether a node is a Shape of which nothing but the batch or the channels is used."""
    picks = [model.graph.constant(x.inputs[1]) if x.op == "Gather" else None for x in model.graph.readers(node.output)]
    is_whole = node.op == "Shape" and not node.attributes
    return is_whole and all(pick is not None and np.isin(pick, (0, 1)).all() for pick in picks)


def _takes_any_size(model: ModelAnalysis, node: Node, maps: Mapping[str, Shape]) -> bool:
    graph, shapes, get = model.graph, model.trace.shapes, node.attributes.get
    others = [name for name in node.reads if name not in maps]
    if node.op in ELEMENTWISE:
        return all(math.prod(shapes[name][-2:]) == 1 for name in others)
    if node.op == "Concat":
        return not others and get("axis") in (1, -3)
    if node.inputs[0] not in maps or not all(map(graph.is_constant, node.reads[1:])):
        return False
    if node.op == "Resize":
        return graph.opset >= 11 and not node.input(3)
    if node.op in ("ReduceMean", "ReduceMax"):
        axes = graph.constant(node.inputs[1]) if node.input(1) else np.array(get("axes", []), int)
        return sorted(np.asarray(axes) % 4) in ([2, 3], [1])
    if node.op in ("Split", "Slice"):
        return all(shapes[name][2:] == maps[node.inputs[0]] for name in node.outputs if name in shapes)
    is_whole = node.op in _WINDOWED and not node.op.startswith("Global") and not _is_map(shapes[node.output])
    return node.op in _WINDOWED | _BY_BLOCKS and not is_whole and "output_shape" not in node.attributes
