"""Choosing which kernels compute in int8: the least time plus drift, at a price for drift, as a minimum cut."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import permutations

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.op_shapes import conversion
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.targets.base import Op, Precision

_INT8, _FLOAT = 0, 1
"""The two ends of the cut."""
_TRANSPOSES = 10
"""Where an int8 sum reads a float layer's result, onnxruntime transposes around it and around the sums that follow.
That costs about this many conversions."""
_UNITS, _NEVER = 1e5, 10**8
"""Capacities are integers: the float model's whole time is the first, and the second is never cut."""


@dataclass(frozen=True)
class Noise:
    """The drift that rounding is predicted to add, as a share of the limit."""

    kernels: Mapping[Kernel, float] = field(default_factory=dict)
    """From the weights, and from the input of a dynamic kernel."""
    tensors: Mapping[str, float] = field(default_factory=dict)

    def of(self, chosen: Sequence[Kernel]) -> float:
        rounded = {name for kernel in chosen for name in (*kernel.inputs, *kernel.outputs)}
        return sum(self.kernels.get(x, 0) for x in chosen) + sum(self.tensors.get(name, 0) for name in sorted(rounded))


class PrecisionChoice:
    """A tensor is rounded if any kernel beside it is in int8, and converted if the nodes beside it differ."""

    def __init__(self, model: ModelAnalysis, kernels: Sequence[Kernel]) -> None:
        self.kernels, graph = kernels, model.graph

        def time(ops: Sequence[Op], precision: Precision) -> float:
            return float(sum(model.target.time(replace(op, precision=precision)) * op.repeats for op in ops))

        self.float_time = time(list(model.ops.values()), "fp")
        own = {kernel: [model.ops[node] for node in kernel.nodes] for kernel in kernels}
        self._saved = {kernel: time(ops, "fp") - time(ops, "i8") for kernel, ops in own.items()}
        self._beside: dict[str, list[Kernel]] = {}
        for kernel in kernels:
            for name in (*kernel.inputs, *kernel.outputs):
                self._beside.setdefault(name, []).append(kernel)
        self._conversion = {name: time([conversion(model.trace.shapes[name])], "i8") for name in self._beside}
        inside = {node for kernel in kernels if kernel.kind != "dynamic" for node in kernel.nodes}
        self._needed_in_float = {
            name
            for name in self._beside
            if any(x and x.op != "Shape" and x not in inside for x in (graph.producers.get(name), *graph.readers(name)))
        }
        writers = {name: kernel for kernel in kernels for name in kernel.outputs}
        self._ties: list[tuple[Kernel, Kernel | None, float]]
        """Two kernels, and the cost of having only the first in int8. `None` is a node that is always in float."""
        if model.capabilities.is_this_machine:  # an NPU takes and gives int8 as it is, and has one layout
            self._needed_in_float.update(graph.outputs, (value.name for value in graph.inputs))
            self._ties = [
                (kernel, writers[name], _TRANSPOSES * self._conversion[name])
                for kernel in kernels
                for name in kernel.inputs
                if len(kernel.inputs) > 1 and name in writers
            ]
        else:  # board code reads all outputs in the type of the first
            last = [writers.get(name) for name in graph.outputs if model.trace.dtypes.get(name) == np.float32]
            self._ties = [(one, other, np.inf) for one, other in permutations(last, 2) if one]

    def time(self, chosen: Sequence[Kernel]) -> float:
        """Estimated microseconds for the whole model, with these kernels in int8."""
        in_int8 = set(chosen)
        converted = (
            cost
            for name, cost in self._conversion.items()
            if not in_int8.isdisjoint(self._beside[name])
            and (name in self._needed_in_float or not in_int8.issuperset(self._beside[name]))
        )
        untied = (cost for one, other, cost in self._ties if one in in_int8 and other not in in_int8)
        return self.float_time - sum(self._saved[kernel] for kernel in chosen) + sum(converted) + sum(untied)

    def at(self, noise: Noise, price: float) -> list[Kernel]:
        """The kernels to run in int8, if a whole drift limit is worth `price` microseconds."""
        place = {kernel: index for index, kernel in enumerate(self.kernels, 2)}
        edges: list[tuple[int, int, float]] = []

        def cost(microseconds: float, drift: float) -> float:
            return microseconds + price * drift if np.isfinite(drift) else np.inf

        for kernel, index in place.items():
            extra = cost(-self._saved[kernel], noise.kernels.get(kernel, 0))
            edges.append((index, _FLOAT, extra) if extra > 0 else (_INT8, index, -extra))
        for number, (name, beside) in enumerate(self._beside.items()):
            any_int8 = 2 + len(place) + 2 * number
            any_float = any_int8 + 1
            edges += [(place[kernel], any_int8, np.inf) for kernel in beside]
            edges.append((any_int8, _FLOAT, cost(self._conversion[name], noise.tensors.get(name, 0))))
            if name not in self._needed_in_float:  # where all are in int8, this edge refunds the conversion
                edges += [(any_float, place[kernel], np.inf) for kernel in beside]
                edges.append((_INT8, any_float, self._conversion[name]))
        edges += [(place[one], place[other] if other else _FLOAT, extra) for one, other, extra in self._ties]
        if not edges:
            return []
        starts, ends, costs = np.array(edges).T
        capacities = np.minimum(np.rint(costs * _UNITS / max(self.float_time, 1e-9)), _NEVER).astype(np.int32)
        size = 2 + len(place) + 2 * len(self._beside)
        network = csr_array((capacities, (starts.astype(np.int32), ends.astype(np.int32))), shape=(size, size))
        unsaturated = network - maximum_flow(network, _INT8, _FLOAT).flow > 0
        reached = set(breadth_first_order(unsaturated, _INT8, return_predecessors=False).tolist())
        return [kernel for kernel, index in place.items() if index in reached]

    def within(self, noise: Noise, drift: float, least_price: float) -> list[Kernel]:
        """A fast choice whose predicted drift is at most this."""
        if noise.of(over := self.at(noise, least_price)) <= drift:
            return over
        low, high, under = least_price, 1e6 * self.float_time, []
        for _ in range(14):
            price = float(np.sqrt(low * high))
            if noise.of(chosen := self.at(noise, price)) <= drift:
                high, under = price, chosen
            else:
                low, over = price, chosen
        # A price takes or leaves a whole stretch of layers, so the two may be far apart. A part of it may still fit.
        stretch = [kernel for kernel in over if kernel not in under]
        parts = (part for cut in range(1, len(stretch)) for part in (stretch[:cut], stretch[cut:]))
        fitting = (chosen for part in parts if noise.of(chosen := [*under, *part]) <= drift)
        best = set(min([under, *fitting], key=lambda chosen: self.time(chosen) + least_price * noise.of(chosen)))
        return [kernel for kernel in self.kernels if kernel in best]
