"""Asking the lossy passes for their candidates."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from threadpoolctl import threadpool_limits

from hssvd_onnx.compression.context import Context
from hssvd_onnx.passes import CalibratedModel, Candidates, LossyPass, Match, Skip
from hssvd_onnx.passes.base import Model, Pass, Work
from hssvd_onnx.passes.whole import Whole
from hssvd_onnx.system.progress import track
from hssvd_onnx.system.threads import parallel

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Proposed:
    model: CalibratedModel
    candidates: Sequence[Candidates]
    """The first ones leave each layer whole."""
    skipped: dict[str, str]
    """For a layer that some pass left alone, the first reason given."""


def find_all(passes: Iterable[Pass[Model, Work]], model: Model) -> tuple[list[Match[Work]], dict[str, str]]:
    """The matches, and for each layer that some pass left alone the first reason given."""
    matches, skipped = [], dict[str, str]()
    for each in passes:
        for found in each.find(model):
            if isinstance(found, Skip):
                _log.debug("%s leaves %s, because %s", each.name, found.layer, found.reason)
                skipped.setdefault(found.layer, found.reason)
            else:
                matches.append(found)
    return matches, skipped


def propose_all(context: Context, model: CalibratedModel) -> Proposed:
    method, own = context.method, [x for x in context.options.rewrites if isinstance(x, LossyPass)]
    matches, skipped = find_all([*method.lossy_passes(), *own], model)
    proposed: list[Candidates] = [Whole(model, site, not method.refits_whole_layers) for site in model.sites]
    with threadpool_limits(1):
        results = parallel(lambda match: match.apply(), matches)
        for _, result in zip(track(matches, "decomposing", context.options.progress), results, strict=True):
            proposed += [candidates for candidates in result if len(candidates.ranks)]
    _log.info("%d forms are proposed for %d layers", len(proposed) - len(model.sites), len(model.sites))
    return Proposed(model, proposed, skipped)
