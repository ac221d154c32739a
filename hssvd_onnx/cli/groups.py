"""Commands whose parameters are groups of options, so that each option is declared once."""

import inspect
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Annotated, TypeVar

from typer import Option

from hssvd_onnx.cli.terminal import logging_to_stderr

R = TypeVar("R")
_VERBOSE = inspect.Parameter(
    "verbose",
    inspect.Parameter.KEYWORD_ONLY,
    default=0,
    annotation=Annotated[
        int,
        Option(
            "-v", "--verbose", count=True, help="Log each step, or with -vv each layer.", metavar="", show_default=False
        ),
    ],
)


def with_groups(command: Callable[..., R]) -> Callable[..., R]:
    """Show typer the fields of each parameter that is a dataclass, and hand the command an instance made from them."""
    own = inspect.signature(command).parameters
    groups = {
        name: x.annotation for name, x in own.items() if is_dataclass(x.annotation) and isinstance(x.annotation, type)
    }

    @wraps(command)
    def call(verbose: int, **given: object) -> R:
        made = {name: kind(**{x.name: given.pop(x.name) for x in fields(kind)}) for name, kind in groups.items()}
        with logging_to_stderr(verbose):
            return command(**given, **made)

    spread = [inspect.signature(groups[name]).parameters.values() if name in groups else [x] for name, x in own.items()]
    parameters = [*(x.replace(kind=x.KEYWORD_ONLY) for part in spread for x in part), _VERBOSE]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {x.name: x.annotation for x in parameters}
    return call
