"""Every kind of structured pruning that `auto` offers, as one pass."""

from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.passes.lossy import LossyPass, Proposals
from hssvd_onnx.passes.pruning import cells, channels, coupled, heads


class Narrow(LossyPass):
    """Prune hidden channels and units, and shrink attention heads. It adds no layer."""

    name = "narrow"

    def find(self, model: CalibratedModel) -> Proposals:
        yield from cells.find(model)
        yield from channels.find(model)
        yield from coupled.find(model)
        yield from heads.find(model)
