"""The contract of every pass. `docs/extending.md` shows how to write one."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from onnx import ModelProto

from hssvd_onnx.analysis.model import ModelAnalysis

Model = TypeVar("Model", bound=ModelAnalysis)
Work = TypeVar("Work", covariant=True)


@dataclass(frozen=True)
class Match(Generic[Work]):
    """A place where a pass applies. Nothing is computed or changed until `apply` is called."""

    layers: Sequence[str]
    apply: Callable[[], Work]


@dataclass(frozen=True)
class Skip:
    """A place that a pass has considered and left alone."""

    layer: str
    reason: str
    """A clause that can follow "because", such as "it is depthwise"."""


@dataclass(frozen=True)
class PassResult:
    model: ModelProto
    changed: list[str]
    """The names of the layers that were rewritten."""
    skipped: dict[str, str]
    """The layers that were left alone, each with the reason."""
    undone: list[str]
    """The layers whose rewrite was taken back, because it moved the outputs too far or gained too little."""


class Pass(ABC, Generic[Model, Work]):
    """A rewrite. Its docstring gives the algebra, and `find` says where it applies."""

    name: str
    """Reports are keyed by it, so it never changes."""

    @abstractmethod
    def find(self, model: Model) -> Iterator[Match[Work] | Skip]:
        """Each place where the pass applies, and each that it passes over."""

    @abstractmethod
    def run(self, model: ModelProto) -> PassResult:
        """Apply the pass by itself. The given model is never changed."""

    def __repr__(self) -> str:
        return f"<pass {self.name}>"
