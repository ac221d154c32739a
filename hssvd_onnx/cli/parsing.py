"""Turning the text of an option into its value."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from hssvd_onnx.errors import UsageError

T = TypeVar("T")


def numbers(option: str, text: str, kind: Callable[[str], T]) -> tuple[T, ...]:
    try:
        return tuple(map(kind, text.strip("[]()").replace("x", ",").replace(",", " ").split() or [""]))
    except ValueError:
        raise UsageError(f"{option} takes numbers with commas between them, not {text!r}") from None


def pairs(option: str, texts: Sequence[str] | None, form: str) -> dict[str, str]:
    if wrong := [text for text in texts or () if "=" not in text]:
        raise UsageError(f"{option} takes {form}, not {wrong[0]!r}")
    return {name: value for name, _, value in (text.partition("=") for text in texts or ())}


def shapes(texts: Sequence[str] | None) -> dict[str, tuple[int, ...]]:
    given = pairs("--input-shape", texts, "NAME=1,3,640,640")
    return {name: numbers("--input-shape", text, int) for name, text in given.items()}


def constants(texts: Sequence[str] | None) -> dict[str, float | tuple[float, ...]]:
    given = {name: numbers("--fix", text, _number) for name, text in pairs("--fix", texts, "NAME=VALUE").items()}
    return {name: values if len(values) > 1 else values[0] for name, values in given.items()}


def _number(text: str) -> float:
    return {"true": 1, "false": 0}[text.lower()] if text.lower() in ("true", "false") else float(text)


def spread_outputs(arguments: Sequence[str]) -> list[str]:
    """`--outputs a b` as `--outputs a --outputs b`, which is all that the parser takes."""
    result: list[str] = []
    listing = False
    for argument in arguments:
        listing = argument == "--outputs" if argument.startswith("-") else listing
        result += ["--outputs", argument] if listing and "--outputs" not in (argument, *result[-1:]) else [argument]
    return result
