"""Times measured on this machine's onnxruntime: one thread, one sample a run."""

import json
import tempfile
import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime as ort
from onnx import ModelProto, TensorProto, helper, numpy_helper
from scipy.optimize import nnls

from hssvd_onnx.arrays import Array, Count, Feed
from hssvd_onnx.graph.branches import sunk
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.targets.base import Op
from hssvd_onnx.targets.cpu import Cpu

LEAST_SPEEDUP = 1.05
"""A loss that nobody asked for must make a model this much faster."""
_SHAPES, _RUNS = 8, 7
_LEAST_ROUNDS, _LEAST_SECONDS = 5, 1e-3


def time_graphs(graphs: Sequence[Graph], feed: Feed, seconds: float = 0.4) -> list[float]:
    """Microseconds for a run of each graph, as onnxruntime would run its file.

    The clock counts only this thread's time, and the runs take turns, so other jobs hardly disturb the ratios.
    """
    sessions = [Session(sunk(graph), as_saved=True) for graph in graphs]
    rounds: list[list[float]] = []
    deadline = time.thread_time() + seconds
    while len(rounds) < _LEAST_ROUNDS or time.thread_time() < deadline:
        rounds.append([_seconds(session, feed) for session in sessions])
    times = np.array(rounds)
    return [float(value) for value in 1e6 * np.median(times[:, 0]) * np.median(times / times[:, :1], 0)]


def own_share(graph: Graph, other: Graph, feed: Feed) -> float:
    """The other graph's share of the first one's time, apart from what any call from Python costs.

    That is most of a tiny model's time here, and none of it where such a model is deployed.
    """
    empty = graph.copy()
    empty.outputs = [empty.emit("Shape", [value.name], "shape") for value in graph.inputs]
    before, after, call = time_graphs([graph, other, empty], feed, seconds=1)
    call = min(call, 0.9 * before)
    return (after - call) / (before - call)


def _seconds(session: Session, feed: Feed) -> float:
    session(feed)  # brings its weights back into the cache, as in a stream of inputs
    start, runs = time.thread_time(), 0
    while (spent := time.thread_time() - start) < _LEAST_SECONDS:
        session(feed)
        runs += 1
    return spent / max(runs, 1)


class TimedCpu(Cpu):
    """The analytic cost, refitted for each geometry of product to the measured times of some of its candidates."""

    def __init__(self, candidates: Iterable[Op]) -> None:
        shapes: dict[Op, set[tuple[int, int]]] = {}
        for op in candidates:
            if _is_timed(op):
                sizes = (side.ravel().tolist() for side in np.broadcast_arrays(op.inputs, op.outputs))
                shapes.setdefault(_geometry(op), set()).update(zip(*sizes, strict=True))
        self._fits = {geometry: self._fit(geometry, sizes) for geometry, sizes in shapes.items()}
        # Nodes that weren't timed run on the same machine.
        ratios = [self.time(op) / Cpu().time(op) for op in (replace(g, inputs=64, outputs=64) for g in self._fits)]
        self._scale = float(np.median(ratios or [1]))

    def time(self, op: Op) -> Count:
        if _is_timed(op) and (fit := self._fits.get(_geometry(op))) is not None:
            return sum(weight * term for weight, term in zip(fit, self.terms(op), strict=True))
        return self._scale * super().time(op)

    def _fit(self, geometry: Op, sizes: set[tuple[int, int]]) -> Array:
        ordered = sorted(sizes, key=np.prod)
        picks = np.unique(np.linspace(0, len(ordered) - 1, _SHAPES).astype(int))
        ops = [replace(geometry, inputs=ordered[pick][0], outputs=ordered[pick][1]) for pick in picks]
        times = _profile(ops)
        terms = np.array([self.terms(op) for op in ops], np.float64) / times[:, None]
        # Relative errors, and a light pull towards the analytic proportions, for when the shapes are few.
        prior = 0.1 * terms.mean(0)
        common = 1 / terms.sum(1).mean()
        return np.asarray(nnls(np.vstack([terms, np.diag(prior)]), np.append(np.ones(len(ops)), prior * common))[0])


def _is_timed(op: Op) -> bool:
    is_dense = op.kind in ("conv", "linear") and bool(np.all(op.groups == 1))
    return is_dense and op.precision != "i8" and not np.ndim(op.positions)


def _geometry(op: Op) -> Op:
    return Op(op.kind, 0, 0, op.positions, op.input_positions, op.kernel)


def _profile(ops: Sequence[Op]) -> Array:
    """Each product's own time, without the changes of layout that running it alone adds."""
    model, feed = _bench(ops)
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level, options.enable_profiling = 1, 4, True
        options.profile_file_prefix = str(Path(folder) / "profile")
        session = ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
        for _ in range(_RUNS):
            session.run(None, feed)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    products = [event for event in events if event["args"].get("op_name") in ("Conv", "MatMul")]
    durations = [[e["dur"] for e in products if e["name"].startswith(f"op{index}_")] for index in range(len(ops))]
    return np.asarray(np.maximum(np.median(durations, 1), 1))


def _bench(ops: Sequence[Op]) -> tuple[ModelProto, Feed]:
    graph, feed = helper.make_graph([], "candidates", [], []), {}
    for index, op in enumerate(ops):
        x, w, y = (f"op{index}_{part}" for part in "xwy")
        if op.kind == "conv":
            side = max(round(op.positions ** (1 / len(op.kernel))), 1)
            grid = [side] * (len(op.kernel) - 1)
            grid.append(max(op.positions // int(np.prod(grid)), 1))
            sizes = [size + taps - 1 for size, taps in zip(grid, op.kernel, strict=True)]
            feed[x], shape = np.ones((1, op.inputs, *sizes), np.float32), (op.outputs, op.inputs, *op.kernel)
        else:
            feed[x], shape = np.ones((op.positions, op.inputs), np.float32), (op.inputs, op.outputs)
        graph.node.append(helper.make_node("Conv" if op.kind == "conv" else "MatMul", [x, w], [y], y))
        graph.initializer.append(numpy_helper.from_array(np.ones(shape, np.float32), w))
        graph.input.append(helper.make_tensor_value_info(x, TensorProto.FLOAT, feed[x].shape))
        graph.output.add(name=y)
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]), feed
