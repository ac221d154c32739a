"""A baseline: the SVD of each weight after whitening its input (González-Martínez, arXiv:2509.25136)."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hssvd_onnx.compression.methods.base import Method
from hssvd_onnx.compression.methods.svd import SvdForms
from hssvd_onnx.linalg.forms import Forms
from hssvd_onnx.passes import CalibratedModel, Layer, LossyPass


class BalfForms(SvdForms):
    """BALF whitens by the second moment, mean included, and leaves the bias alone."""

    name = "balf"

    def _weighted(self, model: CalibratedModel, layer: Layer) -> list[Forms]:
        result = []
        for weight, w in ((forms.weight, forms.weighting) for forms in super()._weighted(model, layer)):
            if w.response is None:
                moments = replace(w, strip=w.strip + np.outer(w.mean, w.mean))
            else:
                moments = replace(w, response=w.response + np.outer(weight @ w.mean, weight @ w.mean))
            result.append(Forms(weight, replace(moments, mean=np.zeros_like(w.mean))))
        return result


class Balf(Method):
    name, learns, needs_data = "balf", "inputs", True

    def lossy_passes(self) -> Sequence[LossyPass]:
        return [BalfForms()]
