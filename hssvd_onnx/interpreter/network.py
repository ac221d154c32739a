"""An ONNX graph as a differentiable function of its stored tensors."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from onnx import GraphProto
from torch import Tensor

from hssvd_onnx.arrays import Array, Feed, is_float
from hssvd_onnx.graph.branches import body_graph
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.interpreter import integer_ops, torch_ops
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

Values = dict[str, Any]
RULES = torch_ops.RULES | integer_ops.RULES


class Network:
    """Nodes that no gradient reaches, such as shape arithmetic, run one by one on onnxruntime."""

    def __init__(
        self, graph: Graph, trained: Sequence[str], dtypes: Mapping[str, np.dtype[Any]], device: torch.device
    ) -> None:
        self.graph, self._nodes, self._opset, self._dtypes = graph, graph.nodes, graph.opset, dtypes
        self.device = device
        self._stored: Values = {name: self.tensor(x) for name, x in graph.tensors.items() if name not in trained}
        self.weights: dict[str, Tensor] = {x: self.tensor(_latent(graph.tensors[x])).requires_grad_() for x in trained}
        self._bounds = {name: _bounds(graph.tensors[name]) for name in trained if not is_float(graph.tensors[name])}
        self._sessions: dict[Node, Session] = {}
        self._bodies: dict[tuple[Node, str], Network] = {}
        self.barriers: set[str] = set()
        """The operators at which a gradient has had to stop."""

    def tensor(self, value: Any) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "fiub":
            return value
        return torch.tensor(value.astype(np.float32) if value.dtype.kind == "f" else value, device=self.device)

    def as_stored(self, name: str, weight: Tensor) -> Tensor:
        """An integer weight is trained as a float, and rounded wherever it is used."""
        return integer_ops.rounded(weight).clamp(*self._bounds[name]) if name in self._bounds else weight

    def __call__(self, feed: Feed, wanted: Sequence[str]) -> dict[str, Tensor]:
        values = self.run({name: self.tensor(value) for name, value in feed.items()})
        return {name: values[name] for name in wanted}

    def run(self, given: Values) -> Values:
        """Every tensor, from the inputs."""
        values = given | self._stored | {name: self.as_stored(name, weight) for name, weight in self.weights.items()}
        return self.run_nodes(self._nodes, values)

    def run_nodes(self, nodes: Sequence[Node], values: Values) -> Values:
        """Add their results to `values`."""
        for node in nodes:
            results = self._step(node, values)
            values.update(zip(node.outputs, [results] if isinstance(results, Tensor) else results, strict=False))
        return values

    def _step(self, node: Node, values: Values) -> Any:
        inputs, get = [values[name] if name else None for name in node.inputs], node.attributes.get
        if node.op == "Shape":
            return self.tensor(np.array(values[node.inputs[0]].shape[get("start") : get("end")], np.int64))
        if node.op == "If":
            return self._body(node, "then_branch" if inputs[0] else "else_branch", values, [])
        if node.op == "Scan" and not any([*get("scan_input_axes", []), *get("scan_output_axes", [])]):
            return self._scan(node, values, inputs)
        has_rule = node.op in RULES and node not in self._sessions
        if has_rule and any(isinstance(x, Tensor) and x.is_floating_point() for x in inputs):
            with Tolerating(_log, f"{node} runs on onnxruntime, and passes no gradient", NotImplementedError):
                return RULES[node.op](node, self._opset, *inputs)
        return self._on_runtime(node, values)

    def _body(self, node: Node, key: str, outer: Values, inputs: Sequence[Any]) -> list[Any]:
        body: GraphProto = node.attributes[key]
        if (node, key) not in self._bodies:
            self._bodies[node, key] = Network(body_graph(self.graph, body), [], self._dtypes, self.device)
            self._bodies[node, key].barriers = self.barriers
        values = self._bodies[node, key].run(outer | {x.name: v for x, v in zip(body.input, inputs, strict=True)})
        return [values[output.name] for output in body.output]

    def _scan(self, node: Node, outer: Values, inputs: list[Any]) -> list[Any]:
        def ordered(sequences: Sequence[Tensor], key: str) -> list[Tensor]:
            backwards = node.attributes.get(key) or [0] * len(sequences)
            return [x.flip(0) if flip else x for x, flip in zip(sequences, backwards, strict=True)]

        count = len(inputs) - node.attributes["num_scan_inputs"]
        states, steps = inputs[:count], []
        for slices in zip(*ordered(inputs[count:], "scan_input_directions"), strict=True):
            results = self._body(node, "body", outer, [*states, *slices])
            states = results[:count]
            steps.append(results[count:])
        return [*states, *ordered(list(map(torch.stack, zip(*steps, strict=True))), "scan_output_directions")]

    def _on_runtime(self, node: Node, values: Values) -> list[Any]:
        feed = {
            name: array(value).astype(self._dtypes.get(name) or array(value).dtype)
            if isinstance(value := values[name], Tensor)
            else value
            for name in node.reads
        }
        if node not in self._sessions:
            self._sessions[node] = Session.of_node(self.graph, node, feed)
        results = self._sessions[node](feed)
        outputs = [self.tensor(results.get(name)) for name in node.outputs]
        if any(getattr(values[name], "requires_grad", False) for name in node.reads) and any(
            isinstance(x, Tensor) and x.is_floating_point() for x in outputs
        ):
            self.barriers.add(node.op)
        return outputs


def _latent(weight: Array) -> Array:
    """Integers start anywhere that rounds to them, so that even a small step changes a due share of them."""
    return weight if is_float(weight) else weight + np.random.default_rng(0).uniform(-0.49, 0.49, weight.shape)


def _bounds(integers: Array) -> tuple[int, int]:
    """A weight keeps its range, which may have been narrowed to suit some CPU. A bias need only fit its type."""
    return (int(integers.min()), int(integers.max())) if integers.itemsize == 1 else (-(2**30), 2**30)


def array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.is_floating_point() else tensor).detach().cpu().numpy()
