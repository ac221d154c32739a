"""Time each command and the Python API against one plain onnxruntime pass over the data, with peak memory.

python benchmarks/commands.py MODEL.onnx DATA.npz [--flops 0.5] [STEP...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import onnxruntime as ort

BATCH = 16


def plain_pass(model: str, data: str) -> float:
    """Seconds of inference alone, in batches where the model takes them, on every core."""
    session, archive = ort.InferenceSession(model), np.load(data)
    arrays = {value.name: archive[value.name] for value in session.get_inputs()}
    first = session.get_inputs()[0]
    batch = first.shape[0] if isinstance(first.shape[0], int) else BATCH
    start = time.perf_counter()
    for row in range(0, len(arrays[first.name]), batch):
        session.run(None, {name: array[row : row + batch] for name, array in arrays.items()})
    return time.perf_counter() - start


def measure(command: list[str], cache: str) -> tuple[float, float]:
    """Seconds and peak gigabytes of a process of its own."""
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, env=os.environ | {"XDG_CACHE_HOME": cache})
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 3):  # `verify` may find the drift over its limit
        raise SystemExit(f"failed: {command}")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("steps", nargs="*")
    parser.add_argument("--flops", default="0.5")
    args = parser.parse_intermixed_args()
    with tempfile.TemporaryDirectory() as folder:
        cli, small, data = [sys.executable, "-m", "hssvd_onnx"], f"{folder}/small.onnx", ["--calib", args.data]
        api = "import sys, hssvd_onnx; hssvd_onnx.optimize(*sys.argv[1:3], flops=float(sys.argv[3]))"
        steps = {
            "help": [*cli, "--help"],
            "inspect": [*cli, "inspect", args.model],
            "exact": [*cli, "optimize", args.model, "-o", small],
            "optimize": [*cli, "optimize", args.model, "-o", small, *data, "--flops", args.flops],
            "again": [*cli, "optimize", args.model, "-o", small, *data, "--flops", str(0.9 * float(args.flops))],
            "verify": [*cli, "verify", args.model, small, *data],
            "api": [sys.executable, "-c", api, args.model, args.data, args.flops],
            "sweep": [*cli, "sweep", args.model, *data, "--no-cache"],
        }
        results = {name: measure(steps[name], folder) for name in args.steps or steps}
    plain = plain_pass(args.model, args.data)
    print(f"plain pass: {plain:.2f} s")
    for name, (seconds, peak) in results.items():
        print(f"{name}: {seconds:.1f} s, {seconds / plain:.1f} passes, {peak:.2f} GB")


if __name__ == "__main__":
    main()
