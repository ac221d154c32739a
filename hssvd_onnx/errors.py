"""The errors that callers can act on. Each message is one line that names the cause."""

from collections.abc import Collection
from difflib import get_close_matches


class HssvdError(Exception):
    """The base of every expected failure."""

    exit_status = 2


class UsageError(HssvdError):
    """An option is out of range, or contradicts another."""


class UnknownOptionError(UsageError, TypeError):
    """A function was given a keyword that it doesn't take."""


class ModelError(HssvdError):
    """The model can't be read or run."""


class DataError(HssvdError):
    """The calibration data can't be read, or doesn't fit the model."""


class BudgetError(HssvdError):
    """The budget or the drift limit can't be met."""

    exit_status = 3


class ToolkitError(HssvdError):
    """The RKNN toolkit can't be installed, or can't build the model."""


def one_line(error: BaseException) -> str:
    """A library's message, short enough to quote in ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 300 else f"{text[:100]} … {text[-200:]}"


def one_of(option: str, value: str, allowed: Collection[str]) -> None:
    if value not in allowed:
        raise UsageError(f"{option} is one of {', '.join(allowed)}, not {value!r}{nearest(value, allowed)}")


def nearest(typo: str, known: Collection[str]) -> str:
    """The end of a message that suggests the likeliest name, or nothing if none is close."""
    matches = get_close_matches(str(typo), known, 1)
    return f": did you mean {matches[0]!r}?" if matches else ""
