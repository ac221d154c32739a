"""Every method at one budget, with and without training, on a sample model and all of Fashion-MNIST.

python benchmarks/methods.py cnn --flops 0.2
python benchmarks/methods.py transformer --size 0.2
"""

import argparse

import onnx
from papers import SAMPLES, accuracy, fashion

import hssvd_onnx

METHODS = {
    "cnn": ["auto", "svd", "balf", "hssvd", "kcpstack", "tucker", "tucker-pca"],
    "transformer": ["auto", "svd", "balf", "hssvd", "tucker", "htt"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", choices=METHODS)
    parser.add_argument("methods", nargs="*")
    parser.add_argument("--flops", type=float)
    parser.add_argument("--size", type=float)
    parser.add_argument("--time", default="25s")
    args = parser.parse_args()
    original, images, test = onnx.load(SAMPLES / f"{args.model}.onnx"), fashion("train")[0], fashion("t10k")
    baseline = accuracy(original, *test)
    print(f"The original scores {baseline:.2f}.\n| Method | Drop | After `finetune` | MACs | Parameters | Speedup |")
    for method in args.methods or METHODS[args.model]:
        training = {"finetune": args.time} if method == "tucker-pca" else {}  # it has no form without training
        dense = {"alpha": 0.1} if method == "htt" else {}  # the usual quarter would be most of the budget
        model, report = hssvd_onnx.optimize(
            original, images, method=method, flops=args.flops, size=args.size, **training, **dense
        )
        trained = model if training else hssvd_onnx.finetune(model, original, images, time=args.time).model
        before, after = report.before, report.after
        cells = (
            f"`{method}`",
            "" if training else f"{baseline - accuracy(model, *test):.1f}",
            f"{baseline - accuracy(trained, *test):.1f}",
            f"{after.macs / before.macs:.0%}",
            f"{after.parameters / before.parameters:.0%}",
            f"{before.time_us / after.time_us:.2f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
