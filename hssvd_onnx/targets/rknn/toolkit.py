"""Running the toolkit in a subprocess, and reading its layer table."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.errors import ToolkitError

_ROW = re.compile(r"\]\s+\d+\s+(\w+)\s+(\w+)\s+(NPU|CPU|GPU)\s.*?\s(\d+)/(\d+)/(\d+)\s+\d+\s*(.*)")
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


def save_inputs(folder: Path, stem: str, samples: Sequence[Sequence[Array]]) -> list[list[str]]:
    names = [[f"{stem}{row}_{column}.npy" for column in range(len(arrays))] for row, arrays in enumerate(samples)]
    for files, arrays in zip(names, samples, strict=True):
        for file, array in zip(files, arrays, strict=True):
            np.save(folder / file, array)
    return names


def run_job(python: str, folder: Path, job: dict[str, Any]) -> list[CompiledLayer]:
    (folder / "job.json").write_text(json.dumps(job), "utf-8")
    worker, log = shutil.copy(Path(__file__).with_name("worker.py"), folder), folder / "toolkit.log"
    # Our packages must not shadow the toolkit's, and its temporary files should go when the folder does.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"TMPDIR": str(folder)}
    with log.open("w") as output:
        status = subprocess.run(
            [python, "-u", worker],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            check=False,
        ).returncode
    text = _COLOUR.sub("", log.read_text("utf-8", "replace"))
    if status:
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="hssvd-rknn-", suffix=".log", delete=False
        ) as kept:
            kept.write(text)
        raise ToolkitError(f"rknn-toolkit2 {_cause(status, text)} (full log: {kept.name})")
    return read_table(text)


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
