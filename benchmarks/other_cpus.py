"""Run a quantized model as other CPUs would, and compare its error with the one here. Needs qemu-user.

    python benchmarks/other_cpus.py ORIGINAL.onnx QUANTIZED.onnx DATA.npz [--arm PYTHON] [--samples 4]

`Haswell` has AVX2 and no VNNI. `--arm` names an aarch64 Python with onnxruntime and numpy, and needs Debian's
libc6-arm64-cross. It adds the RK3588's Cortex-A76, and a Cortex-A53, which has no dot-product instructions.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

ARM_PARTS = {"cortex-a76": "0xd0b", "cortex-a53": "0xd03"}
RUN = """
import sys, numpy as np, onnxruntime as ort
model, data, output = sys.argv[1:]
options = ort.SessionOptions()
options.intra_op_num_threads, options.log_severity_level = 1, 3
session, arrays = ort.InferenceSession(model, options), dict(np.load(data))
rows = zip(*arrays.values())
np.save(output, [session.run(None, {name: x[None] for name, x in zip(arrays, row)})[0] for row in rows])
"""


def arm_root(root: Path, part: str) -> Path:
    """qemu looks for files here first. onnxruntime would crash on the host's own /proc/cpuinfo."""
    (root / "proc").mkdir(parents=True)
    (root / "lib").symlink_to("/usr/aarch64-linux-gnu/lib")
    core = f"CPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\nCPU part\t: {part}\nCPU revision\t: 0\n"
    (root / "proc/cpuinfo").write_text("".join(f"processor\t: {n}\n{core}\n" for n in range(os.cpu_count() or 1)))
    return root


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("original", "quantized", "data"):
        parser.add_argument(name)
    parser.add_argument("--arm", type=Path)
    parser.add_argument("--samples", type=int, default=4)
    given = parser.parse_args()
    cpus = {"this CPU": [sys.executable], "Haswell": ["qemu-x86_64", "-cpu", "Haswell", sys.executable]}
    with tempfile.TemporaryDirectory() as folder:
        for cpu in ARM_PARTS if given.arm else ():
            cpus[cpu] = ["qemu-aarch64", "-L", arm_root(Path(folder, cpu), ARM_PARTS[cpu]), "-cpu", cpu, given.arm]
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
