"""Finding the user's own code: a metric, a pass or a target, named as `FILE.py:NAME` or `MODULE:NAME`."""

import pkgutil
import runpy
from typing import TYPE_CHECKING, cast

from hssvd_onnx.errors import UsageError, one_line

if TYPE_CHECKING:
    from hssvd_onnx.options import Metric, Rewrite
    from hssvd_onnx.targets import Target


def metric(reference: str) -> "Metric":
    return cast("Metric", _function("--eval", reference))


def rewrite(reference: str) -> "Rewrite":
    return cast("Rewrite", _function("--pass", reference))


def target(text: str) -> "str | Target":
    """The name of one of our targets, or the user's own."""
    from hssvd_onnx.targets import as_target

    return as_target(_load("--target", text)) if ":" in text else text


def _function(option: str, reference: str) -> object:
    found = _load(option, reference)
    if not callable(found) or isinstance(found, type):
        raise UsageError(f"{option} takes a function or an instance of a pass, and {reference} is neither")
    return found


def _load(option: str, reference: str) -> object:
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise UsageError(f"{option} takes FILE.py:NAME or MODULE:NAME, not {reference!r}")
    try:
        return runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(reference)
    except Exception as error:  # the user's code may raise anything
        raise UsageError(
            f"{option} can't load {name!r} from {place}: {type(error).__name__}: {one_line(error)}"
        ) from error
