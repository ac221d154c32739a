"""Our precisions and ranges as the toolkit's hybrid settings.

Its first step fuses the graph and writes a range for each tensor, and its second builds from that file as edited. QDQ
nodes would be simpler, but the toolkit loses their scales when it rewrites products, and then fails.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

import onnx
import yaml

from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import PRODUCTS, RESHAPING
from hssvd_onnx.linalg.quantization import STEPS, Grid
from hssvd_onnx.passes.quantization.npu_writer import MixedPrecision

_log = logging.getLogger(__name__)
_CONVERSION = "exDataConvert"
_LAYOUT = RESHAPING | {"Transpose", "Slice", "Split", _CONVERSION}
_KEEPING_THE_GRID = {"Add", "Relu", "Clip"}


def edit_settings(mixed: MixedPrecision, folder: Path) -> None:
    """`folder` holds what the toolkit's first step wrote."""
    path = folder / "model.quantization.cfg"
    settings = yaml.safe_load(path.read_bytes())
    parameters = settings["quantize_parameters"]
    fused = [Node(node) for node in onnx.load(folder / "model.model", "protobuf").graph.node]
    in_int8, grids = translate(mixed, fused)
    for name in grids.keys() & parameters.keys():
        scale, zero = grids[name].scale, grids[name].zero
        parameters[name] |= {"min": [-zero * scale], "max": [(STEPS - zero) * scale]}
    computed = (name for node in fused if node.op != _CONVERSION for name in node.outputs)
    wide = [name for name in computed if name not in in_int8]
    settings["custom_quantize_layers"] = dict.fromkeys(wide, "float16")
    _log.info("the toolkit gets our range for %d of its %d int8 tensors", len(in_int8 & grids.keys()), len(in_int8))
    path.write_text(yaml.safe_dump(settings, sort_keys=False), "utf-8")


def translate(mixed: MixedPrecision, fused: list[Node]) -> tuple[set[str], dict[str, Grid]]:
    """Which of the fused graph's tensors are in int8, and their grids as far as we have them.

    A node that we have no counterpart of takes the precision of its input. Without a grid of ours, a tensor keeps the
    range that the toolkit measured.
    """
    inputs = [value.name for value in mixed.graph.inputs if value.name in mixed.grids]
    in_int8, grids = set(inputs), {name: mixed.grids[name] for name in inputs}
    own = dict(_counterparts(mixed, fused))
    first = {ours: theirs for theirs, ours in reversed(own.items())}
    last = {ours: theirs for theirs, ours in own.items()}
    for node in fused:
        source, ours = node.inputs[0], own.get(node)
        if ours.output in mixed.in_int8 if ours else source in in_int8:
            in_int8.update(node.outputs)
        if not ours:
            if node.op in _LAYOUT and source in grids:
                grids |= dict.fromkeys(node.outputs, grids[source])
            continue
        is_subsampled = last[ours].name == f"{ours.name}_select"  # a large stride becomes a small one and a selection
        if (last[ours] is node or is_subsampled) and (grid := _grid_after(mixed, ours)):
            grids |= dict.fromkeys(node.outputs, grid)
        if first[ours] is node and ours.op in PRODUCTS and ours.output in mixed.in_int8:
            grids.setdefault(source, mixed.grids[ours.inputs[0]])
    return in_int8, grids


def _counterparts(mixed: MixedPrecision, fused: list[Node]) -> Iterator[tuple[Node, Node]]:
    """The toolkit keeps a tensor's name unless it changes its layout, and adds suffixes to the names of nodes."""
    producers, named = mixed.graph.producers, {node.name: node for node in mixed.graph.nodes}
    for node in (node for node in fused if node.op != _CONVERSION):
        ours = producers.get(node.output) or producers.get(node.output.removesuffix("_int8"))
        if not ours and node.op not in _LAYOUT:
            ours = next(filter(None, (named.get(node.name[:end]) for end in range(len(node.name), 0, -1))), None)
        if ours:
            yield node, ours


def _grid_after(mixed: MixedPrecision, node: Node) -> Grid | None:
    """A product's own result isn't rounded before its bias and its ReLU, so it takes their grid."""
    name = node.output
    while name not in mixed.grids and (reader := mixed.graph.only_reader(name)) and reader.op in _KEEPING_THE_GRID:
        if not {name, reader.output} <= mixed.in_int8:
            break
        name = reader.output
    return mixed.grids.get(name)
