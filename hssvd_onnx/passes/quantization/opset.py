"""Raising a model's opset, since a grid for each channel came in opset 13."""

import copy
import logging
from functools import partial

from onnx import version_converter

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.passes.base import Match
from hssvd_onnx.passes.exact.base import Edits, ExactPass
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)


class RaiseOpset(ExactPass):
    """Convert the model to a newer opset, and keep its interface and metadata."""

    name = "raise_opset"

    def __init__(self, opset: int) -> None:
        self._opset = opset

    def find(self, model: ModelAnalysis) -> Edits:
        graph = model.graph
        if graph.opset >= self._opset:
            return
        with Tolerating(_log, "the opset can't be raised", RuntimeError, version_converter.ConvertError):
            converted = Graph(version_converter.convert_version(graph.to_model(), self._opset))
            shell = copy.deepcopy(graph.shell)
            for entry in (entry for entry in shell.opset_import if entry.domain in ("", "ai.onnx")):
                entry.version = self._opset
            converted.shell = shell
            yield Match([], partial(graph.assign, converted))
