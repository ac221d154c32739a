"""Writing outputs: whole or not at all, and never over an input."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from hssvd_onnx.errors import UsageError


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, outputs that can't be written or would destroy something."""
    sources = [path for path in inputs if path is not None and path.exists()]
    seen: set[Path] = set()
    for path in outputs:
        if path.is_dir():
            raise UsageError(f"the output {path} is a folder")
        if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
            raise UsageError(f"can't write {path}: {path.parent} is not a writable folder")
        if path.exists() and any(path.samefile(source) for source in sources):
            raise UsageError(f"the output {path} would overwrite an input")
        if path.resolve() in seen:
            raise UsageError(f"{path} is named for two outputs")
        seen.add(path.resolve())


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path of the same name. On success it, and any file written beside it, moves into place."""
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".hssvd-") as folder:
            yield Path(folder) / path.name
            # Signals reach only the main thread, so no Ctrl-C comes between a model's file and that of its data.
            with ThreadPoolExecutor(1) as pool:
                pool.submit(_move_out, Path(folder), path).result()
    except OSError as error:
        raise UsageError(f"can't write {path}: {error.strerror}") from error


def _move_out(folder: Path, path: Path) -> None:
    for file in sorted(folder.iterdir(), key=lambda file: file.name == path.name):
        file.replace(path.parent / file.name)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hssvd-onnx"
