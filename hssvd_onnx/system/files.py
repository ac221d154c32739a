"""Writing outputs: whole or not at all, and never over an input or over a file that the user didn't name."""

import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from hssvd_onnx.errors import UsageError
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

_MARK = b"# hssvd-onnx sha256 "
SIGNATURE_BYTES = len(_MARK) + 64 + 1


def check_outputs(outputs: Iterable[Path], inputs: Iterable[Path | None]) -> None:
    """Refuse, before any work, outputs that can't be written or would destroy something."""
    sources = [path for path in inputs if path is not None and path.exists()]
    seen: set[Path] = set()
    for path in outputs:
        place = _followed(path)
        if place.exists() and not place.is_file():
            raise UsageError(f"the output {path} is {'a folder' if place.is_dir() else 'not a regular file'}")
        if not os.access(place.parent, os.W_OK) or not place.parent.is_dir():
            raise UsageError(f"can't write {path}: {path.parent} is not a writable folder")
        if place.exists() and any(place.samefile(source) for source in sources):
            raise UsageError(f"the output {path} would overwrite an input")
        if place.exists() and not os.access(place, os.W_OK):
            raise UsageError(f"can't write {path}: it is read-only")
        if place in seen:
            raise UsageError(f"{path} is named for two outputs")
        seen.add(place)


def _followed(path: Path) -> Path:
    """A symbolic link stays one, and its target is written."""
    return Path(os.path.realpath(path))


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
        place = _followed(path.parent / file.name)
        if place.exists():
            old = place.stat()
            # Windows has no owners, and only root may give files away.
            with Tolerating(_log, f"{place} can't keep its owner", AttributeError, PermissionError):
                os.chown(file, old.st_uid, old.st_gid)
            shutil.copymode(place, file)
        if place.parent.samefile(path.parent):
            file.replace(place)
            continue
        with tempfile.TemporaryDirectory(dir=place.parent, prefix=".hssvd-") as beside:  # it may be on another disk
            Path(shutil.move(file, beside)).replace(place)


def signed(content: bytes) -> bytes:
    """With a last line that holds a hash of the rest, by which we know the file later unless it has been edited."""
    return content + _MARK + hashlib.sha256(content).hexdigest().encode() + b"\n"


def is_replaceable(path: Path) -> bool:
    """Whether nothing is there, or a file that is as we wrote it."""
    if not path.is_file():
        return not os.path.lexists(path)
    with Tolerating(_log, f"{path} is taken for someone else's", OSError):
        content = path.read_bytes()
        return signed(content[:-SIGNATURE_BYTES])[-SIGNATURE_BYTES:] == content[-SIGNATURE_BYTES:]
    return False


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hssvd-onnx"
