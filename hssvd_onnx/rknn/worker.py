"""What the toolkit's interpreter runs, in a scratch folder that holds `job.json`. It imports nothing of ours.

It builds the model, and then takes a request from each line of its input. It answers with a byte on the descriptor
that the job names, since the toolkit prints to the others.
"""

import ctypes
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np


def check(status: int, step: str) -> None:
    if status != 0:
        raise SystemExit(f"{step} failed")


def answer(job: dict[str, Any]) -> None:
    ctypes.CDLL(None).fflush(None)  # the compiler's own warnings would wait in C's buffer until the exit
    os.write(job["answers"], b".")


def build(job: dict[str, Any]) -> Any:
    from rknn.api import RKNN

    rknn = RKNN(verbose=True)
    check(rknn.config(**job["config"]), "config")
    check(rknn.load_onnx("model.onnx"), "load_onnx")
    if not (job["float_tail"] or job["waits_for_settings"]):
        check(rknn.build(do_quantization=job["quantize"], dataset="dataset.txt" if job["quantize"] else None), "build")
        return rknn
    check(rknn.hybrid_quantization_step1("dataset.txt", custom_hybrid=job["float_tail"] or None), "quantization")
    rknn.release()
    if job["waits_for_settings"]:
        answer(job)
        sys.stdin.readline()
    rknn = RKNN(verbose=True)
    check(rknn.hybrid_quantization_step2("model.model", "model.data", "model.quantization.cfg"), "build")
    return rknn


def main() -> None:
    job = json.loads(Path("job.json").read_bytes())
    rknn = build(job)
    check(rknn.export_rknn("model.rknn"), "export_rknn")
    check(rknn.init_runtime(), "starting the simulator")
    answer(job)
    for request in map(json.loads, sys.stdin):
        if device := request.get("device"):
            check(rknn.init_runtime(job["config"]["target_platform"], device, perf_debug=True), "reaching the device")
            Path("device.txt").write_text(str(rknn.eval_perf(is_print=False)), "utf-8")
            check(rknn.init_runtime(), "starting the simulator")
        else:
            with np.load("inputs.npz") as archive:
                inputs = list(archive.values())
            np.savez("outputs.npz", *rknn.inference(inputs, data_format=["nchw"] * len(inputs)))
        answer(job)
    rknn.release()


if __name__ == "__main__":
    main()
