"""`f(x) ≈ f(Resize(x))`: convolutions run on a smaller map, and what needs the old size gets it back."""

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from hssvd_onnx.analysis.maps import MapRegion, find_map_regions
from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.arrays import Shape
from hssvd_onnx.errors import ModelError
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.restructuring.base import Alternatives, Change, ProbedModel, RestructuringPass
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)
_SCALES = 0.86, 0.72, 0.58
_MOST_PLACES, _SAMPLES = 4, 96
_LEAST_SAVING = 0.03
_HOPELESS = 20
"""A size that drifts this many times the default limit is the last to be tried."""


class LowerResolution(RestructuringPass):
    """Shrink the picture, or a map between two stages, inside the graph. Inputs and outputs keep their shapes."""

    name, axis = "lower_resolution", "resolution"

    def find(self, model: ProbedModel) -> Alternatives:
        regions = []
        for region in find_map_regions(model):
            if isinstance(region, MapRegion):
                regions.append(region)
            else:
                yield Skip(*region)
        if regions and model.graph.opset < 11:
            yield Skip(regions[0].layers[0], "a Resize needs opset 11")
        elif regions and model.saves != "size" and model.target.runs("Resize"):
            yield Match(regions[0].layers, partial(self._measure_all, model, regions[:_MOST_PLACES]))

    def _measure_all(self, model: ProbedModel, regions: Sequence[MapRegion]) -> Sequence[Change]:
        """Every place is tried at the mildest scale, and the best one at the others."""
        count = model.trials.usual
        tried = {x: self._measure(model, x, x.sizes(_SCALES[0]), count) for x in regions}
        prices = {region: change.drift / change.saving for region, change in tried.items() if change}
        if not prices:
            return []
        best, changes = min(prices, key=prices.__getitem__), list[Change]()
        for sizes in dict.fromkeys(map(best.sizes, _SCALES)):
            if change := self._measure(model, best, sizes, _SAMPLES):
                changes.append(change)
                if change.drift > _HOPELESS or (model.is_gated and change.drift > 2):
                    break
        return changes

    def _measure(self, model: ProbedModel, region: MapRegion, sizes: Shape, count: int) -> Change | None:
        apply, before = partial(_shrink, region, sizes), model.trace.shapes[region.start][2:]
        with Tolerating(_log, f"the model doesn't run with {region.start} at {sizes}", ModelError):
            after = model.of(model.edited(apply))
            saving = model.saving(model.ops.values(), after.ops.values())
            if saving < _LEAST_SAVING or any(after.trace.shapes[x] != model.trace.shapes[x] for x in region.ends):
                return None
            if model.is_gated or region.exits:  # a map's positions move with a shifted picture
                drift = float(model.trials.losses(after.graph, region.start, count).mean())
            else:
                drift = model.trials.harm(after.graph, region.start, count)
            old, new = ("×".join(map(str, x)) for x in (before, sizes))
            return Change(
                axis=self.axis,
                description=f"{region.start!r} shrinks from {old} to {new}",
                layers=region.layers,
                saving=saving,
                drift=drift,
                apply=apply,
                moves_positions=True,
            )
        return None


def _shrink(region: MapRegion, sizes: Shape, model: ModelAnalysis) -> None:
    """The scale is relative, so that inputs of other sizes shrink alike."""
    graph, shapes = model.graph, model.trace.shapes
    scales = np.array([1, 1, *((np.array(sizes) + 1e-3) / shapes[region.start][2:])], np.float32)
    nothing = "" if graph.opset >= 13 else np.zeros(0, np.float32)
    readers = [node for node in graph.readers(region.start) if node in region.nodes]
    with graph.rewriting(region.layers[:1]):
        small = graph.emit("Resize", [region.start, nothing, scales], f"{region.start}/shrink", mode="linear")
    graph.rewire(readers, region.start, small)
    graph.forget_shapes(region.maps.keys() - {region.start})
    for name, leaving in region.exits.items():
        inner, inside = graph.fresh(f"{name}/small"), [x for x in graph.readers(name) if x.output not in leaving]
        graph.rewire(inside, name, inner)
        writer = graph.producers[name]
        graph.add(writer.edited(outputs=[inner if output == name else output for output in writer.outputs]))
        back = np.array([1, 1, *((np.array(shapes[name][2:]) + 1e-3) / region.size_of(name, sizes))], np.float32)
        graph.emit("Resize", [inner, nothing, back], f"{name}/restore", name, mode="linear")
