"""The model that passes from one stage to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from hssvd_onnx.analysis.model import ModelAnalysis
from hssvd_onnx.compression.context import Context
from hssvd_onnx.compression.proposals import Proposed
from hssvd_onnx.compression.search import Outcome
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.passes import ExactPass
from hssvd_onnx.passes.quantization.kernels import Kernel
from hssvd_onnx.passes.quantization.npu_writer import MixedPrecision
from hssvd_onnx.passes.restructuring.base import Change
from hssvd_onnx.training.report import TrainingReport


@dataclass(frozen=True)
class Compression:
    """What a lossy stage was offered, and what it chose."""

    proposed: Proposed
    outcome: Outcome


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    """With its rounding in it."""
    kernels: Sequence[Kernel]
    """Those that are in int8, as they were in the float model."""
    limit_ratio: float
    """The share of the drift limit that it uses, or 0 without data."""
    is_tight: bool = False
    """Whether ranges that clip more did better."""


@dataclass(frozen=True)
class Contribution:
    """What a stage did along one axis."""

    axis: str
    descriptions: Sequence[str]
    saved_us: float
    """By the target's cost model."""
    drift: float
    """As it was predicted, in units of the default limits."""


@dataclass(frozen=True)
class WorkingModel:
    """A model between two stages, with what has been done to it."""

    analysis: ModelAnalysis
    """In floating point."""
    teacher: ModelAnalysis | None = None
    """Once something has been lost, the last model that still computed what the original does, or was trained."""
    exact: Mapping[str, list[str]] = field(default_factory=dict)
    """For each exact pass, the layers that it changed."""
    undone: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    changes: tuple[Change, ...] = ()
    """To its activations, positions and blocks."""
    unrestructured: ModelAnalysis | None = None
    """The model before the first of those changes."""
    contributions: tuple[Contribution, ...] = ()
    left_alone: Mapping[str, str] = field(default_factory=dict)
    """Why the restructuring passes passed over some layers."""
    compression: Compression | None = None
    training: TrainingReport | None = None
    checkpoints: tuple[Path, ...] = ()
    """Of the training so far. They let a run that is stopped go on, so they stay until the last training has ended."""
    quantized: Quantized | None = None
    """The same model with int8 kernels."""
    float_reasons: Mapping[str, str] = field(default_factory=dict)
    """Why each layer that stays in floating point does, where int8 was asked for."""

    @property
    def graph(self) -> Graph:
        """As it is saved. For an NPU that is in floating point, since the toolkit does the rounding."""
        if mixed := self.mixed_precision:
            return mixed.graph
        return self.quantized.graph if self.quantized else self.analysis.graph

    @cached_property
    def mixed_precision(self) -> MixedPrecision | None:
        if not self.quantized or self.analysis.capabilities.is_this_machine:
            return None
        return MixedPrecision.of(self.quantized.graph, self.quantized.kernels)

    def noting(self, note: str) -> "WorkingModel":
        return replace(self, notes=(*self.notes, note))


def apply_exact(context: Context, model: WorkingModel, passes: Sequence[ExactPass]) -> WorkingModel:
    before = context.reference.session
    if model.teacher and passes:
        before = Session(model.analysis.graph, before.wanted)
    for exact in passes:
        result = exact.apply(model.analysis, before, context.reference.checks)
        if result.is_undone:
            note = f"{exact.name} was undone, because it moved the outputs by more than rounding"
            model = replace(model, undone=(*model.undone, *result.undone), notes=(*model.notes, note))
        elif result.graph is not model.analysis.graph:
            done = {**model.exact, exact.name: [*model.exact.get(exact.name, ()), *result.changed]}
            model = replace(model, analysis=model.analysis.of(result.graph), exact=done, quantized=None)
    return model
