"""Finding the user's own code: a metric, a pass or a target, named as `FILE.py:NAME` or `MODULE:NAME`."""

import pkgutil
import runpy
from typing import Any

from hssvd_onnx.errors import UsageError, one_line


def load(option: str, reference: str) -> Any:
    place, _, name = reference.rpartition(":")
    if not place or not name:
        raise UsageError(f"{option} takes FILE.py:NAME or MODULE:NAME, not {reference!r}")
    try:
        return runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(reference)
    except Exception as error:  # the user's code may raise anything
        raise UsageError(
            f"{option} can't load {name!r} from {place}: {type(error).__name__}: {one_line(error)}"
        ) from error
