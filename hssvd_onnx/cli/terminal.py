"""Progress and messages on stderr. Names come from models, so nothing printed may act as markup or a control code."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from hssvd_onnx.system.progress import Progress


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"{record.relativeCreated / 1000:7.1f} s  {record.name.removeprefix('hssvd_onnx.')}: {record.getMessage()}")


@contextmanager
def logging_to_stderr(verbosity: int) -> Iterator[None]:
    logger, handler = logging.getLogger("hssvd_onnx"), _Handler()
    usual = logger.level
    if verbosity:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO if verbosity == 1 else logging.DEBUG)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(usual)


@contextmanager
def progress_bar() -> Iterator[Progress]:
    """One bar that follows the stages and then goes away. It shows nothing where stderr isn't a terminal."""
    from rich import console, progress

    columns = progress.TextColumn("{task.description:<24}"), progress.BarColumn(), progress.TimeElapsedColumn()
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
    ) as bar:
        task = bar.add_task("starting")
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total + 1)
