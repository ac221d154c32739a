"""LSTM and GRU: `x·W ≈ (x·A)·B` in front of the native node, or `[x, h]·[W; R] ≈ [x, h]·A·B` in its place."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.special import expit

from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.analysis.recurrent import CellWriter, Direction, directions, why_not_plain
from hssvd_onnx.analysis.tables_and_cells import FUSED_ATTENTION, Cell
from hssvd_onnx.arrays import Array
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import fixed_size
from hssvd_onnx.linalg.balance import balanced
from hssvd_onnx.linalg.forms import Chain, Forms
from hssvd_onnx.linalg.moments import Moments, Weighting, damped
from hssvd_onnx.passes.base import Skip
from hssvd_onnx.passes.candidates import LayerCandidates, Sizes
from hssvd_onnx.passes.factorization.two_level import SecondLevel, TwoLevelSettings, first_ranks
from hssvd_onnx.passes.lossy import Proposal, Proposals, propose
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets.base import Op

MAX_UNROLLED = 32
_SAMPLES = 512
_ELEMENTWISE_NODES = 14


class InputWeights(LayerCandidates):
    """All gates and directions share `x · A`. Since `W` reads only `x`, it is enough to approximate `x` itself.

    The same serves the packed Q, K and V of onnxruntime's fused Attention.
    """

    form = "input weights"

    def __init__(self, calibrated: CalibratedModel, cell: Cell) -> None:
        self.layers, self._op, self._weighting = (cell,), calibrated.op(cell), calibrated.weighting(cell)
        self._identity = np.eye(cell.width, dtype=np.float32)
        if calibrated.statistics.no_gradients:  # then every gate counts alike
            weights = cell.input_weights(calibrated.graph)
            self._weighting = replace(self._weighting, metric=damped(weights.T @ weights, 0.01))
        self._cell, self._split = cell, Forms(self._identity, self._weighting).matrix()
        self._rows = cell.positions(calibrated.trace.shapes[cell.input])
        self.ranks = calibrated.steps(cell.inputs)[:, None]
        self.drift = self._split.errors[self.ranks[:, 0]]

    def ops(self, sizes: Sizes) -> list[Op]:
        rank, width = self.ranks[:, 0], self.layers[0].inputs
        return [
            Op("linear", width, rank, self._rows, self._rows, precision=self._op.precision),
            replace(self._op, inputs=self._op.inputs - width + rank),
        ]

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        graph, cell, rank = state.graph, self._cell, self.ranks[option, 0]
        node, weighting = cell.nodes[0], self._weighting

        def project(weight: Array, weighting: Weighting) -> Chain:
            return Forms(weight, weighting).matrix().chain(rank)

        if refit:
            chain, shift = refit.regressions([cell])[0].factorize(self._identity, weighting.metric, project)
        else:
            chain = self._split.chain(rank)
            shift = weighting.mean - chain[1] @ (chain[0] @ weighting.mean)
        weights, shape = cell.input_weights(graph), np.asarray(graph.constant(node.inputs[1])).shape
        first, second = balanced([chain[0], weights @ chain[1]])
        if cell.op == FUSED_ATTENTION:
            place, second, bias = 2, second.T, weights @ shift
        else:  # the bias holds the input's half, then the recurrent one
            place, second = 3, second.reshape(*shape[:2], -1)
            bias = np.pad((weights @ shift).reshape(shape[:2]), [(0, 0), (0, shape[1])])
        inputs = [*node.inputs, *[""] * (place + 1 - len(node.inputs))]
        bias = bias + (np.asarray(graph.constant(inputs[place])) if inputs[place] else 0)
        inputs[0] = graph.emit("MatMul", [cell.input, first.T.astype(cell.dtype)], f"{cell.name}/factor1")
        inputs[1] = graph.store(f"{cell.name}.weight", second.astype(cell.dtype))
        inputs[place] = graph.store(f"{cell.name}.bias", bias.astype(cell.dtype))
        graph.add(node.edited(inputs))


class JointCell(LayerCandidates):
    form = "joint cell"

    def __init__(self, calibrated: CalibratedModel, cell: Cell, steps: int | None) -> None:
        self.layers, self._op, self._steps = (cell,), calibrated.op(cell), steps
        self._directions = directions(calibrated.graph, cell.nodes[0])
        self._hidden = self._directions[0].matrix.shape[1] - cell.inputs
        self._length = calibrated.trace.shapes[cell.input][cell.nodes[0].attributes.get("layout", 0)]
        self._weightings = [Weighting.plain(direction.matrix) for direction in self._directions]
        if calibrated.samples:
            rows = _states(calibrated, cell, self._directions)
            self._weightings = [self._weigh(calibrated, *pair) for pair in zip(self._directions, rows, strict=True)]
        self._splits = [Forms(d.matrix, w).matrix() for d, w in zip(self._directions, self._weightings, strict=True)]
        errors = np.sum([split.errors for split in self._splits], 0)
        self.ranks = calibrated.steps(len(errors) - 1)[:, None]
        self.drift, self.energy = errors[self.ranks[:, 0]], float(errors[0])

    def _weigh(self, calibrated: CalibratedModel, direction: Direction, rows: Array) -> Weighting:
        """A gate's error counts by its activation's slope, on the scale of the gradient at the cell's input."""
        cell, gates = self.layers[0], rows[:4096] @ direction.matrix.T + direction.bias
        sigmoids = (3 if cell.op == "LSTM" else 2) * self._hidden
        gates[:, sigmoids:] *= 2
        slopes = np.square(expit(gates) * expit(-gates)).mean(0) + 1e-4
        slopes[sigmoids:] *= 4  # a tanh is four times as steep, and the gate that multiplies it is half open
        scale = calibrated.weighting(cell).metric.trace() / max(
            slopes @ np.square(direction.matrix[:, : cell.inputs]).sum(1), 1e-20
        )
        moments = Moments(())
        moments.add(rows, np.ones(len(rows), np.float32))
        return moments.weighting(np.diag(slopes * scale).astype(np.float32))

    def ops(self, sizes: Sizes) -> list[Op]:
        direction, rank, hidden = self._directions[0], self.ranks[:, 0], self._hidden
        batch = self._op.positions // self._length
        products = [(direction.matrix.shape[1], rank), (rank, len(direction.matrix))]
        products += [(hidden, hidden)] * (direction.candidate is not None)
        runs = self._length * len(self._directions)
        return [
            *(Op("linear", i, o, batch, batch, repeats=runs, copies=len(self._directions)) for i, o in products),
            Op("elementwise", hidden, hidden, batch, batch, op_type="Mul", repeats=runs * _ELEMENTWISE_NODES),
        ]

    def build(self, state: RewriteState, option: int, refit: Refit | None) -> None:
        factorized, ranks = [], self.ranks[option]
        for index, (direction, weighting) in enumerate(zip(self._directions, self._weightings, strict=True)):
            (first, second), names = self._store(state.graph, balanced(self._splits[index].chain(ranks[0])), ranks)
            bias = direction.bias + direction.matrix @ weighting.mean - second @ (first @ weighting.mean)
            factorized.append((replace(direction, bias=bias), names[0], names[1]))
        CellWriter(state.graph, self.layers[0].nodes[0], self.layers[0].dtype, self._steps).write(factorized)

    def _store(self, graph: Graph, chain: Chain, ranks: Array) -> tuple[Chain, list[str]]:
        """The factors as they are stored, and the tensors of their transposes."""
        cell = self.layers[0]
        return chain, [
            graph.store(f"{cell.name}.{x}", m.T.astype(cell.dtype)) for x, m in zip("AB", chain, strict=True)
        ]


class TwoLevelCell(JointCell):
    form = "hssvd"

    def __init__(self, calibrated: CalibratedModel, cell: Cell, settings: TwoLevelSettings, steps: int | None) -> None:
        super().__init__(calibrated, cell, steps)
        matrix, each = self._directions[0].matrix, settings
        ranks = first_ranks(calibrated, settings, min(matrix.shape))
        levels = []
        for direction, weighting, split in zip(self._directions, self._weightings, self._splits, strict=True):
            levels.append(SecondLevel(Forms(direction.matrix, weighting), split, ConvGeometry(), ranks, each))
            each = replace(each, levels=levels[0].levels, for_size=True, fixed=False)  # the same for both
        self._level, errors = levels[0], np.sum([level.errors for level in levels], 0)
        options = self._level.offered(np.max([level.errors for level in levels], 0), settings)
        self.ranks, self.drift = self._level.ranks[options], errors[options]
        self._stored = [stored[options] * len(levels) for stored in self._level.stored]

    def ops(self, sizes: Sizes) -> list[Op]:
        first, second, *others = super().ops(sizes)
        return [replace(first, stored=self._stored[0]), replace(second, stored=self._stored[1]), *others]

    def _store(self, graph: Graph, chain: Chain, ranks: Array) -> tuple[Chain, list[str]]:
        names = self._level.store(graph, self.names[0], chain, ranks[1:], self.layers[0].dtype)
        return self._level.rounded(chain, ranks[1:]), [graph.emit("Transpose", [x], x, perm=[1, 0]) for x in names]


def _states(calibrated: CalibratedModel, cell: Cell, cell_directions: Sequence[Direction]) -> list[Array]:
    """For each direction, the rows `[x, h]` that the cell reads on the calibration samples."""
    graph, node = calibrated.graph.copy(), cell.nodes[0]
    outputs = graph.add(node.edited(outputs=[node.outputs[0] or graph.fresh("sequence"), *node.outputs[1:]])).outputs[0]
    session = Session(graph, [name for name in (cell.input, outputs, node.input(4), node.input(5)) if name])
    rows: list[list[Array]] = [[] for _ in cell_directions]
    for values in map(session, calibrated.samples[:_SAMPLES]):
        x, y, initial = values[cell.input], values[outputs], values.get(node.input(5))
        if node.attributes.get("layout"):
            x, y, initial = (
                x.swapaxes(0, 1),
                y.transpose(1, 2, 0, 3),
                None if initial is None else initial.swapaxes(0, 1),
            )
        for item, length in enumerate(values.get(node.input(4), [len(x)] * x.shape[1])):
            for index, direction in enumerate(cell_directions):
                order = -1 if direction.backwards else 1
                start = np.zeros_like(y[0, 0, 0]) if initial is None else initial[index, item]
                before = np.vstack([start, y[:length, index, item][::order]])[:length]
                rows[index].append(np.hstack([x[:length, item][::order], before])[:: max(length // 64, 1)])
    return [np.concatenate(part).astype(np.float32) for part in rows]


def _joint(calibrated: CalibratedModel, cell: Cell, make: Callable[[int | None], JointCell]) -> Proposal | Skip:
    """`make` is given the number of steps to unroll, or `None` for a Scan."""
    node = cell.nodes[0]
    if reason := why_not_plain(calibrated.graph, node):
        return Skip(cell.name, reason)
    steps = fixed_size(calibrated.graph, cell.input, node.attributes.get("layout", 0))
    steps = steps if steps and steps <= MAX_UNROLLED else None
    if not steps and not calibrated.target.runs("Scan"):
        return Skip(cell.name, "it has too many steps to unroll, and the target has no Scan")
    return propose([cell], lambda: [make(steps)])


def _input_weights(calibrated: CalibratedModel, cell: Cell) -> list[LayerCandidates]:
    return [InputWeights(calibrated, cell)]


def find(calibrated: CalibratedModel) -> Proposals:
    for cell in (site for site in calibrated.sites if isinstance(site, Cell)):
        yield propose([cell], _input_weights, calibrated, cell)
        yield _joint(calibrated, cell, partial(JointCell, calibrated, cell))


def find_two_level(calibrated: CalibratedModel, settings: TwoLevelSettings) -> Proposals:
    for cell in (site for site in calibrated.sites if isinstance(site, Cell)):
        yield _joint(calibrated, cell, partial(TwoLevelCell, calibrated, cell, settings))
