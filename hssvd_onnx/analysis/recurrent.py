"""An LSTM or GRU as one matrix on `[x, h]` for each direction, and as plain nodes once that matrix is factorized."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper

from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node

_DEFAULT_ACTIVATIONS = {"LSTM": ["sigmoid", "tanh", "tanh"], "GRU": ["sigmoid", "tanh"]}


@dataclass(frozen=True)
class Direction:
    """Rows are ONNX's gates: i, o, f, c for an LSTM. For a GRU they are z, r, the candidate's input term and, with
    `linear_before_reset`, its recurrent term, which the reset gate multiplies and which so has to stay apart."""

    matrix: Array
    bias: Array
    backwards: bool
    peepholes: Array | None = None
    candidate: Array | None = None
    """A GRU's recurrent weight, where it acts after the reset and so can't share `[x, h] · A`."""


def why_not_plain(graph: Graph, node: Node) -> str:
    """Why a cell can't be written as plain nodes."""
    if node.op not in _DEFAULT_ACTIVATIONS:
        return "it is not recurrent"
    usual, given = _DEFAULT_ACTIVATIONS[node.op], node.attributes.get("activations", [])
    if [name.decode().lower() for name in given] not in ([], usual, usual * 2):
        return "it has activations of its own"
    if "clip" in node.attributes or node.attributes.get("input_forget"):
        return "it clips or couples its gates"
    return "its opset is below 11" if graph.opset < 11 else ""


def directions(graph: Graph, node: Node) -> list[Direction]:
    weights, recurrent = (np.asarray(graph.constant(name), np.float32) for name in node.inputs[1:3])
    hidden, gates = recurrent.shape[2], recurrent.shape[1]
    biases = np.asarray(
        graph.constant(node.input(3)) if node.input(3) else np.zeros((len(weights), 2 * gates)), np.float32
    )
    peepholes = graph.constant(node.input(7)) if node.input(7) else None
    result = []
    for index, (w, r, b) in enumerate(zip(weights, recurrent, biases, strict=True)):
        backwards = index == 1 or node.attributes.get("direction") == "reverse"
        matrix, bias = np.hstack([w, r]), b[:gates] + b[gates:]
        if node.op == "LSTM":
            result.append(Direction(matrix, bias, backwards, None if peepholes is None else peepholes[index]))
            continue
        matrix[2 * hidden :, -hidden:] = 0
        if not node.attributes.get("linear_before_reset"):
            result.append(Direction(matrix, bias, backwards, candidate=r[2 * hidden :]))
            continue
        matrix = np.vstack([matrix, np.hstack([np.zeros_like(w[:hidden]), r[2 * hidden :]])])
        result.append(
            Direction(matrix, np.concatenate([bias[: 2 * hidden], b[2 * hidden : gates], b[-hidden:]]), backwards)
        )
    return result


class CellWriter:
    """Replaces the native node: unrolled if `steps` is given, else by a `Scan`."""

    def __init__(self, graph: Graph, node: Node, dtype: np.dtype[np.generic], steps: int | None) -> None:
        self.graph, self.node, self.dtype, self.steps = graph, node, dtype, steps
        self.hidden = np.asarray(graph.constant(node.inputs[2])).shape[2]
        self.batch_first = bool(node.attributes.get("layout"))

    def write(self, factorized: Sequence[tuple[Direction, str, str]]) -> None:
        """Each direction comes with the tensors of its factors, as `[inputs, outputs]`, and has their bias."""
        op, node = self._op, self.node
        x = self._time_first(node.inputs[0])
        sizes = op("Shape", x)
        zeros = self.graph.emit(
            "ConstantOfShape",
            [op("Concat", op("Gather", sizes, np.array([1])), np.array([self.hidden]), axis=0)],
            f"{node.name}/zeros",
            value=onnx.numpy_helper.from_array(np.zeros(1, self.dtype)),
        )
        sequences = [x]
        if node.input(4):
            times = op("Range", np.array(0), op("Gather", sizes, np.array(0)), np.array(1))
            lengths = op("Reshape", op("Cast", node.inputs[4], to=onnx.TensorProto.INT64), np.array([1, -1, 1]))
            sequences.append(op("Less", op("Reshape", times, np.array([-1, 1, 1])), lengths))
        results = []
        for index, (direction, first, second) in enumerate(factorized):
            given = [node.input(5), node.input(6)][: 2 if node.op == "LSTM" else 1]
            states = [op("Gather", self._time_first(name), np.array(index)) if name else zeros for name in given]
            arrays = {"bias": direction.bias}
            if direction.candidate is not None:
                arrays["candidate"] = direction.candidate.T
            if direction.peepholes is not None:
                arrays |= dict(zip(("Pi", "Po", "Pf"), np.split(direction.peepholes, 3), strict=True))
            weights = {key: self.graph.store(f"{node.name}.{key}", v.astype(self.dtype)) for key, v in arrays.items()}
            weights |= {"A": first, "B": second}
            loop = self._scan if self.steps is None else self._unroll
            results.append(loop(weights, sequences, states, direction.backwards))
        # Y is [steps, directions, batch, hidden], and each state [directions, batch, hidden].
        one = np.array([1, -1, self.hidden])
        shapes: list[str | Array] = [op("Concat", op("Gather", sizes, np.array([0])), one, axis=0), one, one]
        for place, (name, shape) in enumerate(zip(node.outputs, shapes, strict=False)):
            if not name:
                continue
            joined = op("Concat", *(op("Reshape", result[place], shape) for result in results), axis=0 if place else 1)
            if self.batch_first:
                joined = op("Transpose", joined, perm=[1, 0, 2] if place else [2, 0, 1, 3])
            self.graph.emit("Identity", [joined], f"{node.name}/output", name)

    def _op(self, op: str, *inputs: str | Array, **attributes: object) -> str:
        return self.graph.emit(op, inputs, f"{self.node.name}/{op}", "", **attributes)

    def _time_first(self, name: str) -> str:
        return self._op("Transpose", name, perm=[1, 0, 2]) if self.batch_first else name

    def _unroll(self, weights: dict[str, str], sequences: list[str], states: list[str], backwards: bool) -> list[str]:
        outputs, order = [], -1 if backwards else 1
        for time in range(self.steps or 0)[::order]:
            output, *states = self._step(weights, [self._op("Gather", x, np.array(time)) for x in sequences], states)
            outputs.append(output)
        return [self._op("Concat", *outputs[::order], axis=0), *states]

    def _scan(self, weights: dict[str, str], sequences: list[str], states: list[str], backwards: bool) -> list[str]:
        graph = self.graph
        carried, sliced = ([graph.fresh(f"{self.node.name}/step") for _ in names] for names in (states, sequences))
        output, *updated = self._step(weights, sliced, carried)
        written = [self._op("Identity", name) for name in (*updated, output)]
        nodes = graph.upstream(written)
        for node in nodes:
            graph.remove(node)
        kind = helper.np_dtype_to_tensor_dtype(self.dtype)
        kinds = [*[kind] * (len(carried) + 1), onnx.TensorProto.BOOL]
        body = helper.make_graph(
            [node.proto for node in nodes],
            "cell",
            [
                helper.make_tensor_value_info(name, k, [None, None])
                for name, k in zip([*carried, *sliced], kinds, strict=False)
            ],
            [helper.make_tensor_value_info(name, kind, [None, self.hidden]) for name in written],
        )
        *finals, outputs = (graph.fresh(f"{self.node.name}/scanned") for _ in written)
        order = {"scan_input_directions": [int(backwards)] * len(sliced), "scan_output_directions": [int(backwards)]}
        name = graph.fresh(f"{self.node.name}/Scan")
        graph.add(
            Node.make(
                "Scan", [*states, *sequences], [*finals, outputs], name, body=body, num_scan_inputs=len(sliced), **order
            )
        )
        return [outputs, *finals]

    def _step(self, weights: dict[str, str], inputs: list[str], states: list[str]) -> list[str]:
        """The step's output, and the new states."""
        op, h = self._op, states[0]
        low = op("MatMul", op("Concat", inputs[0], h, axis=1), weights["A"])
        gates = op("Add", op("MatMul", low, weights["B"]), weights["bias"])

        def gate(index: int, peephole: str = "", cell: str = "") -> str:
            value = op("Slice", gates, *np.array([[index * self.hidden], [(index + 1) * self.hidden], [1]]))
            return op("Add", value, op("Mul", cell, weights[peephole])) if peephole in weights else value

        if self.node.op == "LSTM":
            written = op("Mul", op("Sigmoid", gate(0, "Pi", states[1])), op("Tanh", gate(3)))
            cell = op("Add", op("Mul", op("Sigmoid", gate(2, "Pf", states[1])), states[1]), written)
            new = [op("Mul", op("Sigmoid", gate(1, "Po", cell)), op("Tanh", cell)), cell]
        else:
            reset = op("Sigmoid", gate(1))
            past = (
                op("MatMul", op("Mul", reset, h), weights["candidate"])
                if "candidate" in weights
                else op("Mul", reset, gate(3))
            )
            candidate = op("Tanh", op("Add", gate(2), past))
            new = [op("Add", candidate, op("Mul", op("Sigmoid", gate(0)), op("Sub", h, candidate)))]
        if len(inputs) == 1:
            return [new[0], *new]
        # Past the end of its sequence, a row outputs zeros and keeps its states.
        olds: list[str | Array] = [np.zeros((), self.dtype), *states]
        return [op("Where", inputs[1], value, old) for value, old in zip([new[0], *new], olds, strict=True)]
