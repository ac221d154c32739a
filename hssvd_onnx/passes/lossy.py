"""What all lossy passes share. They only propose: the allocator chooses among the candidates of all of them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import ParamSpec

from onnx import ModelProto

from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.calibration.model import CalibratedModel
from hssvd_onnx.options import OptimizeArguments
from hssvd_onnx.passes.base import Match, Model, Pass, PassResult, Skip, Work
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


class OptimizingPass(Pass[Model, Work]):
    """One that needs samples and the accuracy gate, so that to run it alone is a whole optimization."""

    @method_takes(OptimizeArguments)
    def run(self, arguments: OptimizeArguments) -> PassResult:
        """`optimize`, with this pass as the only one that loses anything."""
        return self._run(arguments)

    @method_takes(OptimizeArguments)
    def __call__(self, arguments: OptimizeArguments) -> ModelProto:
        """Like `run`, but returns only the new model."""
        return self._run(arguments).model

    def _run(self, arguments: OptimizeArguments) -> PassResult:
        from hssvd_onnx.api.optimize import run_alone

        return run_alone(self, arguments)


class LossyPass(OptimizingPass[CalibratedModel, Sequence[Candidates]]):
    """A match returns candidates, each with a predicted drift and a cost."""
