"""Finding or building a Python that has rknn-toolkit2, whose pins clash with ours and which is proprietary."""

import logging
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from hssvd_onnx.errors import ToolkitError, UsageError, one_line
from hssvd_onnx.system.files import cache_folder

_log = logging.getLogger(__name__)

DEFAULT_VERSION = "2.3.2"
"""The release whose runtime most boards have."""
_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
# The toolkit's own list would bring gigabytes of CUDA and an OpenCV that needs a display, and it leaves out setuptools.
_REQUIREMENTS = (
    *("numpy<=1.26.4", "onnx>=1.16.1,<=1.18.0", "protobuf>=4.21.6,<=4.25.4", "onnxruntime", "torch==2.13.0"),
    *("opencv-python-headless<4.12", "setuptools<80", "psutil", "ruamel.yaml", "scipy", "tqdm", "fast-histogram"),
)


def check_host() -> None:
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise UsageError(
            f"rknn-toolkit2 doesn't run on {platform.system()} {platform.machine()}: write an .onnx file here "
            "with --target rk3588, and run `hssvd-onnx export` on the board"
        )


def find_toolkit(python: str | Path | None, version: str | None, announce: Callable[[str], None]) -> tuple[str, str]:
    """An interpreter, and the version of the toolkit in it."""
    check_host()
    if version and not re.fullmatch(r"\d+(\.\d+)+", version):
        raise UsageError(f"--toolkit-version must look like {DEFAULT_VERSION}, not {version!r}")
    if python:
        python = os.path.abspath(shutil.which(python) or python)  # noqa: PTH100 (resolving links would leave the venv)
        found = _installed(python)
        if not found or version not in (None, found):
            raise UsageError(f"{python} has no rknn-toolkit2 {version or ''}".rstrip())
        return python, found
    wanted = version or DEFAULT_VERSION
    folder = cache_folder() / f"rknn-toolkit2-{wanted}"
    for candidate in filter(None, (sys.executable, shutil.which("python3"))):
        if (found := _installed(candidate)) and version in (None, found):
            return candidate, found
    _build(folder, wanted, announce)
    return str(folder / "bin/python"), wanted


def _installed(python: str) -> str:
    script = "from importlib.metadata import version; print(version('rknn-toolkit2'))"
    try:
        return subprocess.run([python, "-c", script], capture_output=True, text=True, check=False).stdout.strip()
    except OSError as error:
        _log.info("an interpreter can't be started: %s", one_line(error))
        return ""


def _build(folder: Path, version: str, announce: Callable[[str], None]) -> None:
    import fcntl

    from uv import find_uv_bin

    folder.parent.mkdir(parents=True, exist_ok=True)
    python, log = str(folder / "bin/python"), folder.parent / f"{folder.name}.log"
    with (folder.parent / f"{folder.name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if (folder / "ready").exists() and _installed(python):
            return
        announce(
            f"installing rknn-toolkit2 {version} (Rockchip's proprietary licence), PyTorch and their dependencies "
            f"into {folder}: about 400 MB to download, once"
        )
        index = os.environ.get("HSSVD_TORCH_INDEX", _TORCH_INDEX)
        # uv finds a Python that the toolkit supports; pip installs, since it knows the user's mirrors.
        install = [python, "-m", "pip", "install", "--retries", "1", "--no-compile"]
        commands = [
            [
                find_uv_bin(),
                "venv",
                "--no-project",
                "--clear",
                "--seed",
                "--python",
                sys.executable if sys.version_info < (3, 13) else "3.12",
                str(folder),
            ],
            [*install, "--no-deps", f"rknn-toolkit2=={version}"],
            [*install, *_REQUIREMENTS, *(["--extra-index-url", index] if index else [])],
        ]
        with log.open("w") as output:
            if any(
                subprocess.run(command, stdout=output, stderr=output, check=False).returncode for command in commands
            ):
                raise ToolkitError(f"couldn't install rknn-toolkit2 {version}: see {log}, or give --rknn-python")
        (folder / "ready").touch()
