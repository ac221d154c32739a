"""Each published method at its paper's compression, trained on all of Fashion-MNIST and scored on its test set.

    python benchmarks/papers.py [--time 3m] [CASE...]

Needs the data set (`apt install dataset-fashion-mnist`).
"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

import hssvd_onnx

SAMPLES = Path(__file__).parent.parent / "samples"
CASES = {
    "cnn-kcpstack": {"flops": 0.2},
    "lstm-hssvd": {"size": 0.11},
    "transformer-hssvd": {"size": 0.46},
    "transformer-htt": {"size": 0.46},
    "cnn-tucker-pca": {"size": 0.5},
}


def fashion(part: str) -> tuple[np.ndarray, np.ndarray]:
    return runpy.run_path(str(SAMPLES / "train.py"))["split"](Path("/usr/share/datasets/fashion-mnist"), part)


def accuracy(model: onnx.ModelProto, images: np.ndarray, labels: np.ndarray) -> float:
    session = ort.InferenceSession(model.SerializeToString())
    logits = np.concatenate([session.run(None, {"images": batch})[0] for batch in np.array_split(images, 50)])
    return 100 * float((logits.argmax(1) == labels).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--time", default="3m")
    args = parser.parse_args()
    (images, labels), test = fashion("train"), fashion("t10k")
    for case in args.cases:
        name, method = case.split("-", 1)
        original = onnx.load(SAMPLES / f"{name}.onnx")
        model, report = hssvd_onnx.optimize(
            original, images, method=method, finetune=args.time, labels=labels, **CASES[case]
        )
        before, after = accuracy(original, *test), accuracy(model, *test)
        print(
            f"{case}: {1 - report.after.parameters / report.before.parameters:.1%} fewer parameters, "
            f"{report.after.macs / report.before.macs:.1%} of the MACs, accuracy {before:.2f} to {after:.2f} "
            f"after {report.training.steps} steps",
            flush=True,
        )


if __name__ == "__main__":
    main()
