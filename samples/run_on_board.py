"""Run and time an exported model on a Rockchip board. Not tested on hardware.

Needs `pip install rknn-toolkit-lite2 pyyaml`, and the metadata file that `hssvd-onnx export` wrote:

    python run_on_board.py small.rknn
"""

import argparse
import time
from pathlib import Path

import numpy as np
import yaml
from rknnlite.api import RKNNLite


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("inputs", type=Path, nargs="*", help="a .npy file for each input; zeros by default")
    parser.add_argument("--runs", type=int, default=100)
    args = parser.parse_args()
    own = args.model.with_name(f"{args.model.stem}.metadata.yaml")
    described = yaml.safe_load((own if own.exists() else own.with_name("metadata.yaml")).read_bytes())["rknn"]
    inputs = [np.load(path) for path in args.inputs] or [np.zeros(x["shape"], x["type"]) for x in described["inputs"]]

    runtime = RKNNLite()
    one_core = {"core_mask": RKNNLite.NPU_CORE_0} if described["target"] in ("rk3588", "rk3576") else {}
    if runtime.load_rknn(str(args.model)) or runtime.init_runtime(**one_core):
        raise SystemExit(f"can't start the model: it needs librknnrt.so {described['toolkit_version']} or later")
    outputs, times = runtime.inference(inputs), []
    for _ in range(args.runs):
        start = time.perf_counter()
        runtime.inference(inputs)
        times.append(time.perf_counter() - start)
    runtime.release()
    for name, value in zip(described["outputs"], outputs, strict=True):
        print(f"{name!a}: shape {value.shape}, from {value.min():.4g} to {value.max():.4g}")
    print(f"median of {args.runs} runs on one core: {1000 * np.median(times):.2f} ms")


if __name__ == "__main__":
    main()
