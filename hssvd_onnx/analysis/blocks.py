"""Residual blocks: `x + f(x)`, where nothing else needs what `f` computes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import SHAPE_ONLY


@dataclass(frozen=True)
class ResidualBlock:
    input: str
    branch: Sequence[Node]
    layers: Sequence[Layer]
    """Those of the branch. The sum follows the last one."""
    sum: Node


def find_blocks(model: ModelAnalysis) -> Iterator[ResidualBlock]:
    graph, shapes = model.graph, model.trace.shapes
    starting = {layer.nodes[0]: layer for layer in (*model.layers, *model.frozen)}
    sizes = {node.output for node in graph.producers.values() if node.op in SHAPE_ONLY}
    for last in model.layers:
        source = last.epilogue.residual
        if source not in model.trace.live or shapes[source] != shapes[last.output]:
            continue
        total = last.epilogue.nodes[0]
        branch = [node for node in graph.upstream([last.output], {source, *sizes}) if node in model.ops]
        inside = {*branch, total}
        readers = (reader for node in branch for name in node.outputs for reader in graph.readers(name))
        is_private = all(reader in inside or reader.op in SHAPE_ONLY for reader in readers)
        is_private &= not any(name in graph.outputs for node in branch for name in node.outputs)
        if is_private and any(source in node.reads for node in branch):
            yield ResidualBlock(source, branch, [starting[node] for node in branch if node in starting], total)
