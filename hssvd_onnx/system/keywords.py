"""Functions whose parameters are the fields of a dataclass, so that an option which many share is declared once."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Concatenate, ParamSpec, TypeVar

from hssvd_onnx.errors import UnknownOptionError, nearest

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")
S = TypeVar("S")


def takes(arguments: Callable[P, A]) -> Callable[[Callable[[A], R]], Callable[P, R]]:
    """Callers pass the fields of `arguments`, as editors and `help` show, and the function receives one instance."""

    def decorate(function: Callable[[A], R]) -> Callable[P, R]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            _check_names(function.__name__, arguments, kwargs)
            return function(arguments(*args, **kwargs))

        _describe(call, function, arguments)
        return call

    return decorate


def method_takes(arguments: Callable[P, A]) -> Callable[[Callable[[S, A], R]], Callable[Concatenate[S, P], R]]:
    """The same for a method."""

    def decorate(function: Callable[[S, A], R]) -> Callable[Concatenate[S, P], R]:
        @wraps(function)
        def call(self: S, /, *args: P.args, **kwargs: P.kwargs) -> R:
            _check_names("a pass", arguments, kwargs)
            return function(self, arguments(*args, **kwargs))

        _describe(call, function, arguments)
        return call

    return decorate


def _check_names(caller: str, arguments: Callable[P, A], names: Iterable[str]) -> None:
    known = inspect.signature(arguments).parameters
    for name in names:
        if name not in known:
            raise UnknownOptionError(f"{caller} has no option {name!r}{nearest(name, known)}")


def _describe(call: object, function: Callable[..., object], arguments: Callable[P, A]) -> None:
    """Put the fields in place of the function's last parameter."""
    own = inspect.signature(function)
    parameters = [*list(own.parameters.values())[:-1], *inspect.signature(arguments).parameters.values()]
    annotations = {x.name: x.annotation for x in parameters if x.annotation is not x.empty}
    vars(call)["__signature__"] = own.replace(parameters=parameters)
    call.__annotations__ = annotations | {"return": own.return_annotation}
