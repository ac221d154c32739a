"""`x·W + h·R → [x, h]·[W; R]`: one step of an LSTM or GRU as the fewest products, which are then ordinary layers."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.recurrent import directions, why_not_plain
from hssvd_onnx.analysis.steps import Gate, Step, find_steps
from hssvd_onnx.analysis.tables_and_cells import Cell
from hssvd_onnx.arrays import Array
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.graph.operators import RECURRENT
from hssvd_onnx.graph.trace import fixed_size
from hssvd_onnx.passes.base import Match, Skip
from hssvd_onnx.passes.exact.base import Edits, ExactPass


class FuseGates(ExactPass):
    """Join the products of a cell that is spelled out. With `natives`, also spell out an LSTM or GRU of one step."""

    name = "fuse_gates"

    def __init__(self, natives: bool = True) -> None:
        self._natives = natives

    def find(self, model: ModelAnalysis) -> Edits:
        graph = model.graph
        for step in list(find_steps(graph, model.layers, model.trace.values)):
            if step.is_fused:
                continue
            names, rank = [layer.name for layer in step.layers], len(model.trace.shapes[step.hidden])
            shapes = {model.trace.shapes[name][:-1] for name in (*step.sources, *step.memory)}
            if any(layer.shared for layer in step.layers):
                yield Skip(names[0], "its weights are shared")
            elif len(shapes) > 1 or graph.opset < 11:
                yield Skip(names[0], "its inputs differ in shape, or its opset is below 11")
            else:
                yield Match(names, partial(_write, graph, step, names[0], rank == 2))
        for cell in model.others if self._natives else ():
            if isinstance(cell, Cell) and cell.op in RECURRENT and model.allows(cell.name):
                reason = why_not_plain(graph, cell.nodes[0]) or _why_not_one_step(graph, cell)
                yield Skip(cell.name, reason) if reason else Match([cell.name], partial(_spell_out, graph, cell))


def _why_not_one_step(graph: Graph, cell: Cell) -> str:
    node = cell.nodes[0]
    if node.attributes.get("layout") or fixed_size(graph, cell.input, 0) != 1:
        return "it may run more than one step"
    if node.attributes.get("direction") == "bidirectional" or node.input(7) or cell.dtype != np.float32:
        return "it has two directions or peepholes, or isn't in float32"
    lengths = graph.constant(node.input(4)) if node.input(4) else np.ones(1)
    if lengths is None or not lengths.all() or not all(map(node.input, (5, 6) if cell.op == "LSTM" else (5,))):
        return "it is given lengths, or no states"
    return ""


def _spell_out(graph: Graph, cell: Cell) -> None:
    node = graph.producers[cell.nodes[0].output]
    (direction,) = directions(graph, node)
    width = direction.matrix.shape[1] - cell.inputs

    def reshaped(name: str, *shape: int, output: str = "") -> str:
        return graph.emit("Reshape", [name, np.array(shape)], f"{cell.name}/Reshape", output)

    x, h = reshaped(cell.input, -1, cell.inputs), reshaped(node.inputs[5], -1, width)
    whole = Gate({x: direction.matrix[:, : cell.inputs], h: direction.matrix[:, cell.inputs :]}, direction.bias)
    gates = [whole.rows(slice(start, start + width)) for start in range(0, len(direction.bias), width)]
    hidden = graph.fresh(f"{cell.name}/hidden")
    if cell.op == "LSTM":
        step = Step("LSTM", gates, hidden, (reshaped(node.inputs[6], -1, width), graph.fresh(f"{cell.name}/memory")))
    else:
        resets_first = direction.candidate is not None
        n = Gate({x: gates[2].weights[x]}, gates[2].bias)
        m = (
            Gate({h: gates[3].weights[h]}, gates[3].bias)
            if direction.candidate is None
            else Gate({h: direction.candidate}, 0 * n.bias)
        )
        step = Step("GRU", [*gates[:2], n, m], hidden, (h, hidden), resets_first)
    graph.remove(node)
    _write(graph, step, cell.name, is_matrix=True)
    for output, source, leading in zip(
        node.outputs, (hidden, hidden, step.memory[1]), ((1, 1), (1,), (1,)), strict=False
    ):
        if output:
            reshaped(source, *leading, -1, width, output=output)


def _write(graph: Graph, step: Step, name: str, is_matrix: bool) -> None:
    """Add the nodes of a step, in place of whatever wrote its results. Its first product takes this `name`."""

    def op(kind: str, *inputs: str | Array, output: str = "") -> str:
        return graph.emit(kind, inputs, f"{name}/{kind}", output)

    def product(gates: Sequence[Gate], stem: str) -> str:
        sizes = {x: weight.shape[1] for gate in gates for x, weight in gate.weights.items()}
        sources = [x for x in sizes if x != step.memory[0]] + [x for x in sizes if x == step.memory[0]]
        rows = [[gate.weights.get(x, np.zeros((step.width, sizes[x]))) for x in sources] for gate in gates]
        weight = graph.store(f"{stem}.weight", np.block(rows).T.astype(np.float32))
        bias = graph.store(f"{stem}.bias", np.concatenate([gate.bias for gate in gates]).astype(np.float32))
        source = graph.emit("Concat", sources, f"{name}/Concat", axis=-1) if len(sources) > 1 else sources[0]
        kind, operands = ("Gemm", [source, weight, bias]) if is_matrix else ("MatMul", [source, weight])
        result = graph.add(Node.make(kind, operands, [graph.fresh(f"{stem}/gates")], stem)).output
        return result if is_matrix else op("Add", result, bias)

    def split(source: str, count: int) -> list[str]:
        parts = [graph.fresh(f"{name}/gate") for _ in range(count)]
        evenly = {"num_outputs": count} if graph.opset >= 18 else {}
        graph.add(Node.make("Split", [source], parts, graph.fresh(f"{name}/Split"), axis=-1, **evenly))
        return parts

    old, new = step.memory
    if step.op == "LSTM":
        i, o, f, g = split(product(step.gates, name), 4)
        op("Add", op("Mul", op("Sigmoid", f), old), op("Mul", op("Sigmoid", i), op("Tanh", g)), output=new)
        op("Mul", op("Sigmoid", o), op("Tanh", new), output=step.hidden)
        return
    (z, r), (n, m) = split(op("Sigmoid", product(step.gates[:2], name)), 2), step.gates[2:]
    if step.resets_first:
        m = Gate({op("Mul", r, old): m.weights[old]}, m.bias)
    own, past = product([n], graph.fresh(f"{name}/candidate")), product([m], graph.fresh(f"{name}/recurrent"))
    candidate = op("Tanh", op("Add", own, past if step.resets_first else op("Mul", r, past)))
    op("Add", candidate, op("Mul", z, op("Sub", old, candidate)), output=step.hidden)
