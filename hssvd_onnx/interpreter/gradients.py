"""Gradients at inner tensors in PyTorch, which needs no shapes beforehand and stops at operators that it lacks."""

from collections.abc import Sequence

import numpy as np
import torch

from hssvd_onnx.arrays import Feed
from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.taps import with_taps
from hssvd_onnx.graph.trace import trace
from hssvd_onnx.interpreter.network import Network, array

_FAITHFUL = 0.02


class InterpretedGradients:
    """`example` is a feed that also holds the tensors and the outputs."""

    def __init__(self, graph: Graph, tensors: Sequence[str], outputs: Sequence[str], example: Feed) -> None:
        self._inputs, self._outputs = [value.name for value in graph.inputs], outputs
        dtypes = trace(graph, {name: example[name] for name in self._inputs}).dtypes
        tapped, self._taps = with_taps(graph, tensors)
        self._network = Network(tapped, [], dtypes, torch.device("cpu"))
        if not self(example, {name: example[name] for name in outputs}):
            raise ModelError(f"PyTorch has no gradient for {', '.join(sorted(self._network.barriers))}")

    def __call__(self, values: Feed, cotangents: Feed) -> Feed:
        """The gradient of `Σ output · cotangent` at each tensor that one reaches."""
        network = self._network
        feed = {tap: np.zeros_like(values[name]) for name, tap in self._taps.items()}
        given = {name: network.tensor(value) for name, value in (feed | {x: values[x] for x in self._inputs}).items()}
        taps = [given[tap].requires_grad_() for tap in self._taps.values()]
        try:
            results = network.run(given)
            reached = [name for name in self._outputs if results[name].requires_grad]
            for name in reached:
                new, old = (np.nan_to_num(x, posinf=0, neginf=0) for x in (array(results[name]), values[name]))
                if new.shape != old.shape or np.linalg.norm(new - old) > _FAITHFUL * np.linalg.norm(old):
                    raise ModelError(f"PyTorch and onnxruntime disagree on {name!r}")
            ends, seeds = [results[x] for x in reached], [network.tensor(cotangents[x]) for x in reached]
            gradients = torch.autograd.grad(ends, taps, seeds, allow_unused=True) if ends else ()
        except (RuntimeError, TypeError, IndexError) as error:
            raise ModelError(f"PyTorch can't run the model: {one_line(error)}") from error
        found = zip(self._taps, gradients, strict=False)
        return {name: np.nan_to_num(array(x), True, 0, 0, 0) for name, x in found if x is not None}
