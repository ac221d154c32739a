"""Running the toolkit in a subprocess, and reading its layer table."""

import json
import logging
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.errors import ModelError, ToolkitError
from hssvd_onnx.system.logs import Tolerating
from hssvd_onnx.system.threads import thread_limit

_log = logging.getLogger(__name__)

_ROW = re.compile(r"\]\s+\d+\s+(\w+)\s+(\w+)\s+(NPU|CPU|GPU)\s.*?\s(\d+)/(\d+)/(\d+)\s+\d+\s*(.*)")
_UNLOWERED = re.compile(r"No lowering found for: (.*?), node type = (\w+)")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


@dataclass(frozen=True)
class CompiledLayer:
    name: str
    op: str
    dtype: str
    device: str
    ddr_cycles: int
    npu_cycles: int
    cycles: int


def save_inputs(folder: Path, samples: Sequence[Sequence[Array]]) -> list[list[str]]:
    names = [[f"fit{row}_{column}.npy" for column in range(len(arrays))] for row, arrays in enumerate(samples)]
    for files, arrays in zip(names, samples, strict=True):
        for file, array in zip(files, arrays, strict=True):
            np.save(folder / file, array)
    return names


class Toolkit:
    """The toolkit's process. Entering builds the job in `folder`, and the simulator then runs until the exit."""

    def __init__(
        self, python: str, folder: Path, job: Mapping[str, Any], edit_settings: Callable[[Path], None] | None = None
    ) -> None:
        """`edit_settings` is called with the folder between the two steps of a hybrid quantization."""
        self._python, self._folder, self._edit_settings = python, folder, edit_settings
        self._job = {**job, "waits_for_settings": edit_settings is not None}
        self._turn, self._cleanup = threading.Lock(), ExitStack()
        self.layers: list[CompiledLayer] = []

    def __enter__(self) -> "Toolkit":
        with ExitStack() as stack:
            answers, theirs = os.pipe()
            self._answers = stack.enter_context(os.fdopen(answers, "rb", 0))
            with os.fdopen(theirs, "wb"):
                self._process = stack.enter_context(self._start(theirs))
            stack.callback(self._process.kill)
            self._wait()
            if self._edit_settings:
                self._edit_settings(self._folder)
                self._ask({})
            check_lowered(log := self._log())
            self.layers, self._cleanup = read_table(log), stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def simulate(self, inputs: Sequence[Array]) -> list[Array]:
        with self._turn:
            np.savez(self._folder / "inputs.npz", *inputs)
            self._ask({})
            with np.load(self._folder / "outputs.npz") as outputs:
                return list(outputs.values())

    def time_on(self, device: str) -> str:
        """The toolkit's table of each layer's time on an attached board."""
        self._ask({"device": device})
        return (self._folder / "device.txt").read_text("utf-8")

    def _start(self, answers: int) -> "subprocess.Popen[bytes]":
        (self._folder / "job.json").write_text(json.dumps({**self._job, "answers": answers}), "utf-8")
        worker = shutil.copy(Path(__file__).with_name("worker.py"), self._folder)
        # Our packages must not shadow the toolkit's, and its temporary files should go when the folder does.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        if threads := thread_limit():
            environment |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))
        with (self._folder / "toolkit.log").open("w") as log:
            return subprocess.Popen(
                [self._python, "-u", worker],
                bufsize=0,
                cwd=self._folder,
                env=environment | {"TMPDIR": str(self._folder)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[answers],
            )

    def _ask(self, request: Mapping[str, str]) -> None:
        assert self._process.stdin
        with Tolerating(_log, "the toolkit has ended", BrokenPipeError):
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
        self._wait()

    def _wait(self) -> None:
        if self._answers.read(1):
            return
        status, text = self._process.wait(), self._log()
        check_lowered(text)
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="hssvd-rknn-", suffix=".log", delete=False
        ) as kept:
            kept.write(text)
        raise ToolkitError(f"rknn-toolkit2 {_cause(status, text)} (full log: {kept.name})")

    def _log(self) -> str:
        return _COLOUR.sub("", (self._folder / "toolkit.log").read_text("utf-8", "replace"))


def check_lowered(log: str) -> None:
    """The compiler goes on past an operator that it can't lower, and the simulator runs it, but a board aborts."""
    if found := _UNLOWERED.search(log):
        raise ModelError(
            f"the RKNN compiler can't lower {found[2]}, at the node {found[1]!r}, so no board would run it: "
            "cut before it with --outputs"
        )


def read_table(log: str) -> list[CompiledLayer]:
    """The layers of the last model that the log shows being compiled."""
    table = log.rpartition("Network Layer Information Table")[2].partition("<<<<")[0]
    rows = (match.groups() for match in map(_ROW.search, table.splitlines()) if match)
    return [
        CompiledLayer(name.strip().partition(":")[2] or op, op, dtype, device, int(ddr), int(npu), int(total))
        for op, dtype, device, ddr, npu, total, name in rows
    ]


def _cause(status: int, log: str) -> str:
    if status < 0:
        return f"crashed: {signal.strsignal(-status)}"
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    errors = [line for line in lines if re.match(r"\w*(Error|Exception)\b", line)] or [
        x for x in lines if x.startswith("E ")
    ]
    return f"failed: {(errors or lines or ['with no message'])[-1][:200]}"
