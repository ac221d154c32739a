"""What all lossy passes share. They only propose: the allocator chooses among the candidates of all of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ParamSpec

from onnx import ModelProto

from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.options import OptimizeArguments
from hssvd_onnx.passes.base import Match, Pass, PassResult, Skip
from hssvd_onnx.passes.candidates import Candidates
from hssvd_onnx.system.keywords import method_takes

P = ParamSpec("P")
Proposal = Match[Sequence[Candidates]]
Proposals = Iterator[Proposal | Skip]


def propose(
    sites: Sequence[Site], work: Callable[P, Sequence[Candidates]], *args: P.args, **kwargs: P.kwargs
) -> Proposal:
    """A match whose candidates come from calling `work`, which happens later and on any thread."""
    return Match([site.name for site in sites], partial(work, *args, **kwargs))


class LossyPass(Pass[CalibratedModel, Sequence[Candidates]]):
    """A match returns candidates, each with a predicted drift and a cost."""

    @method_takes(OptimizeArguments)
    def run(self, arguments: OptimizeArguments) -> PassResult:
        """`optimize`, with only this pass's candidates to choose from."""
        return self._run(arguments)

    @method_takes(OptimizeArguments)
    def __call__(self, arguments: OptimizeArguments) -> ModelProto:
        """Like `run`, but returns only the new model."""
        return self._run(arguments).model

    def _run(self, arguments: OptimizeArguments) -> PassResult:
        from hssvd_onnx.api.optimize import run_alone

        return run_alone(self, arguments)
