"""What each budget counts, and what the allocator trades drift against while meeting it."""

from collections.abc import Iterable

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.analysis.op_shapes import count_parameters
from hssvd_onnx.arrays import Count
from hssvd_onnx.compression.allocator import Cost, Objective
from hssvd_onnx.targets.base import Op, Target

_SPEED = 0.5
"""Under `--flops`, the part of the price that is time: of two ways to save MACs, the faster one is worth more."""


def macs(op: Op) -> Count:
    return op.macs


def parameters(op: Op) -> Count:
    return (op.weights if op.stored is None else op.stored) + op.outputs * op.copies * (op.kind in ("conv", "linear"))


def timer(target: Target) -> Cost:
    return lambda op: target.time(op) * op.repeats


def cost_of(budget: str, target: Target) -> Cost:
    return {"flops": macs, "size": parameters}.get(budget) or timer(target)


def total(cost: Cost, ops: Iterable[Op]) -> float:
    return float(sum(map(cost, ops)))


def spent(budget: str, analysis: ModelAnalysis, target: Target) -> float:
    if budget == "size":
        return count_parameters(analysis.graph, target)
    return total(cost_of(budget, target), [*analysis.ops.values(), *analysis.conversions])


def time_saved(before: ModelAnalysis, after: ModelAnalysis) -> float:
    """Estimated microseconds."""
    return spent("latency", before, before.target) - spent("latency", after, after.target)


def objectives(budget: str, analysis: ModelAnalysis, target: Target, seeks_speed: bool) -> list[Objective]:
    """The objective to use, and then the one to fall back on if that can't meet the budget."""
    cost, time = cost_of(budget, target), timer(target)
    plain = Objective(cost, cost, time if seeks_speed and budget != "size" else None)
    if not seeks_speed or budget != "flops":
        return [plain]
    all_macs, all_time = (max(total(part, analysis.ops.values()), 1) for part in (cost, time))
    return [Objective(cost, lambda op: (1 - _SPEED) * op.macs / all_macs + _SPEED * time(op) / all_time, time), plain]
