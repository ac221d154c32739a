"""Run a quantized model as other CPUs would, and compare its error with the one here. Needs qemu-user.

    python benchmarks/other_cpus.py ORIGINAL.onnx QUANTIZED.onnx DATA.npz [--arm PYTHON] [--samples 4]

`Haswell` has AVX2 and no VNNI. `--arm` names an aarch64 Python with onnxruntime and numpy, in a prefix that holds its
libraries too, and adds a CPU with dot-product instructions (the RK3588's Cortex-A76) and one without.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

RUN = """
import sys, numpy as np, onnxruntime as ort
model, data, output = sys.argv[1:]
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
session, arrays = ort.InferenceSession(model, options), dict(np.load(data))
rows = zip(*arrays.values())
np.save(output, [session.run(None, {name: x[None] for name, x in zip(arrays, row)})[0] for row in rows])
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("original", "quantized", "data"):
        parser.add_argument(name)
    parser.add_argument("--arm", type=Path)
    parser.add_argument("--samples", type=int, default=4)
    given = parser.parse_args()
    cpus = {"this CPU": [sys.executable], "Haswell": ["qemu-x86_64", "-cpu", "Haswell", sys.executable]}
    for cpu in ("cortex-a76", "cortex-a53") if given.arm else ():
        cpus[cpu] = ["qemu-aarch64", "-L", given.arm.parents[1], "-cpu", cpu, given.arm]
    with tempfile.TemporaryDirectory() as folder:
        inputs, outputs = Path(folder, "in.npz"), Path(folder, "out.npy")
        np.savez(inputs, **{name: value[: given.samples] for name, value in np.load(given.data).items()})

        def run(python: list[str], model: str) -> np.ndarray:
            subprocess.run([*python, "-c", RUN, model, inputs, outputs], check=True, capture_output=True)
            return np.load(outputs)

        expected = run([sys.executable], given.original)
        for cpu, python in cpus.items():
            error = np.linalg.norm(run(python, given.quantized) - expected) / np.linalg.norm(expected)
            print(f"{cpu}: the first output is {error:.2%} from the original's", flush=True)


if __name__ == "__main__":
    main()
