"""The command line. It parses, calls the Python API and prints; heavy modules load only once a command runs."""

import io
import os
import signal
import sys

from hssvd_onnx.cli.commands import app
from hssvd_onnx.cli.parsing import spread_outputs
from hssvd_onnx.cli.terminal import say
from hssvd_onnx.errors import HssvdError


def main(arguments: list[str] | None = None) -> None:
    # numpy and scipy each bring a pool of threads that spin when idle, on the cores that onnxruntime needs next.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinding removes scratch files
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # Windows redirects to code pages that lack arrows
    try:
        app(spread_outputs(sys.argv[1:] if arguments is None else arguments), prog_name="hssvd-onnx")
    except HssvdError as error:
        say(f"error: {error}")
        sys.exit(error.exit_status)
    except MemoryError:
        say("error: out of memory: docs/limits.md says how much a model needs")
        sys.exit(2)
