"""Time `optimize` against one plain onnxruntime pass over its data, and report its peak memory.

python benchmarks/time_optimize.py MODEL.onnx DATA.npz [options of optimize]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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


def main() -> None:
    model, data, *options = sys.argv[1:]
    with tempfile.TemporaryDirectory() as folder:
        command = ["optimize", model, "-o", str(Path(folder) / "small.onnx"), "--calib", data, *options]
        start = time.perf_counter()
        subprocess.run([sys.executable, "-m", "hssvd_onnx", *command], check=True)
        seconds = time.perf_counter() - start
    peak, plain = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e6, plain_pass(model, data)
    print(f"optimize: {seconds:.1f} s, {seconds / plain:.1f} plain passes of {plain:.1f} s, peak {peak:.2f} GB")


if __name__ == "__main__":
    main()
