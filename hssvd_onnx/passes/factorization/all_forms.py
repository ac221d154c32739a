"""Every low-rank form that `auto` offers, as one pass."""

from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.passes.factorization import embedding, gru_step, low_rank, recurrent, tensor_train
from hssvd_onnx.passes.factorization.hssvd import HssvdForms
from hssvd_onnx.passes.factorization.two_level import TwoLevelSettings
from hssvd_onnx.passes.lossy import LossyPass, Proposals


class Factorize(LossyPass):
    """Replace weights by products of smaller ones, in whichever form costs the least accuracy."""

    name = "factorize"

    def find(self, model: CalibratedModel) -> Proposals:
        yield from low_rank.find(model)
        yield from recurrent.find(model)
        yield from gru_step.find(model)
        yield from embedding.find(model)
        yield from HssvdForms(TwoLevelSettings(for_size=model.saves == "size", screens=True)).find(model)
        yield from tensor_train.find_structured(model)
