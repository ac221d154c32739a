"""`Gather(T, ids) ≈ Gather(T·A, ids) · B`. An output layer tied to the table reads the same two factors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from hssvd_onnx.analysis.layers import Layer
from hssvd_onnx.analysis.tables_and_cells import Table
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.node import Node
from hssvd_onnx.linalg.balance import balanced
from hssvd_onnx.linalg.moments import damped
from hssvd_onnx.linalg.spectra import principal, tail_errors
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.candidates import LayerCandidates, Sizes
from hssvd_onnx.passes.lossy import Proposals, propose
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op

UNSEEN_ERROR = 1.5
"""How much more squared error the table's rows may have on average than the rows that calibration saw."""


class LowRankTable(LayerCandidates):
    form = "embedding"

    def __init__(self, calibrated: CalibratedModel, tables: Sequence[Table], heads: Sequence[Layer]) -> None:
        self._calibrated, self._tables, self._heads = calibrated, tables, heads
        self.layers = tuple(layer for layer in calibrated.sites if layer in (*tables, *heads))
        self._values = np.asarray(tables[0].values, np.float32)
        weightings = [calibrated.weighting(table) for table in tables]
        seen = np.mean([w.strip + np.outer(w.mean, w.mean) for w in weightings], 0)
        every = self._values.T @ self._values / len(self._values)
        metric = np.sum([w.metric for w in weightings], 0)
        for head, weighting in zip(heads, map(calibrated.weighting, heads), strict=True):
            # A row's error meets the head's input.
            power = weighting.metric.sum() if head.is_wide else weighting.metric.trace()
            metric += (weighting.strip + np.outer(weighting.mean, weighting.mean)) * power
        widths = calibrated.steps(len(every))
        # Calibration sees a small part of a vocabulary, so it may tilt the fit only as far as the rest can bear.
        for share in (0.5, 0.25, 0.1, 0):
            self._basis = principal(share * seen + (1 - share) * every, damped(metric, 1e-3))
            lost = [self._errors(moment)[widths] for moment in (every, seen)]
            if (lost[0] <= UNSEEN_ERROR * lost[1]).all():
                break
        self.ranks, self.drift = widths[:, None], tail_errors(self._basis.energies)[widths]

    def _errors(self, moment: Array) -> Array:
        """The plain squared error of rows with this second moment, at each rank."""
        encode, decode = self._basis.encode, self._basis.decode
        terms = (encode @ moment @ encode.T).astype(np.float64) * (decode.T @ decode)
        return np.append(terms[::-1, ::-1].cumsum(0).cumsum(1).diagonal()[::-1], 0)

    def ops(self, sizes: Sizes) -> list[Op]:
        ops, rank = [], self.ranks[:, 0]
        for table in self._tables:
            op = self._calibrated.op(table)
            ops += [replace(op, outputs=rank), replace(op, kind="linear", inputs=rank)]
        for op in map(self._calibrated.op, self._heads):
            ops += [replace(op, outputs=rank), replace(op, inputs=rank)]
        return ops

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        graph, rank, first = state.graph, self.ranks[option, 0], self._tables[0]
        sample = self._values[:: max(len(self._values) // 1024, 1)]
        encode, decode = balanced([self._basis.encode[:rank], self._basis.decode[:, :rank]], sample)
        rows = graph.store(f"{first.name}.rows", (self._values @ encode.T).astype(first.dtype))
        basis = graph.store(f"{first.name}.basis", decode.T.astype(first.dtype))
        for table in self._tables:
            looked_up = graph.add(table.nodes[0].edited([rows, table.input], [graph.fresh(f"{table.name}/rows")]))
            graph.emit("MatMul", [looked_up.output, basis], f"{table.name}/factor2", table.output)
        for head in self._heads:
            result = head.input
            for index, factor in enumerate((basis, rows), 1):
                transposed = graph.emit("Transpose", [factor], f"{head.name}/tied", perm=[1, 0])
                result = graph.emit("MatMul", [result, transposed], f"{head.name}/factor{index}")
            biases = [] if head.bias is None else [head.bias.astype(head.dtype)]
            graph.emit("Add" if biases else "Identity", [result, *biases], f"{head.name}/bias", head.output)


def _stored(graph: Graph, name: str) -> str:
    while node := graph.producers.get(name):
        name = node.input(0)
    return name


def _users(graph: Graph, name: str) -> set[Node]:
    folded = [node for node in graph.readers(name) if graph.is_constant(node.output)]
    return set(graph.readers(name)).difference(folded).union(*(_users(graph, node.output) for node in folded))


def _offers(calibrated: CalibratedModel, tables: list[Table], heads: list[Layer]) -> list[LayerCandidates]:
    return [LowRankTable(calibrated, tables, heads)]


def find(calibrated: CalibratedModel) -> Proposals:
    tied: dict[str, list[Table]] = {}
    for table in (site for site in calibrated.sites if isinstance(site, Table)):
        tied.setdefault(_stored(calibrated.graph, table.nodes[0].inputs[0]), []).append(table)
    for name, tables in tied.items():
        users, values = _users(calibrated.graph, name), tables[0].values
        heads = [
            layer
            for layer in calibrated.layers
            if layer.nodes[0] in users and not layer.is_conv and not (layer.transposed or layer.addend)
            if np.array_equal(layer.weight, values)
        ]
        if len(users) == len(tables) + len(heads) and all(np.array_equal(t.values, values) for t in tables[1:]):
            yield propose([*tables, *heads], _offers, calibrated, tables, heads)
        else:
            yield from (Skip(table.name, "something else reads its table, which would stay") for table in tables)
