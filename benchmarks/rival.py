"""Prune a model with onnxsim's structured pruning to a share of its MACs. Needs `pip install onnxsim`.

    python benchmarks/rival.py MODEL.onnx DATA.npz SHARE OUT.onnx

It prunes channels and attention heads by Wanda's rule, at the least sparsity that meets the share, or else at the most.
"""

import sys
import time

import numpy as np
import onnx
import onnxsim

import hssvd_onnx

SAMPLES = 128


def main() -> None:
    source, data, share, output = sys.argv[1:]
    arrays = dict(np.load(data))
    feeds = [{name: value[row : row + 1] for name, value in arrays.items()} for row in range(SAMPLES)]
    shapes = {name: value.shape for name, value in feeds[0].items()}
    model, _ = onnxsim.simplify(onnx.load(source))

    def pruned(sparsity: float, samples: int) -> onnx.ModelProto:
        result = onnxsim.apply_structured_wanda_pruning(model, feeds[:samples], sparsity=sparsity)
        return onnxsim.apply_attention_head_wanda_pruning(result, feeds[:samples], sparsity=sparsity)

    def macs(candidate: onnx.ModelProto | str) -> int:
        return hssvd_onnx.inspect(candidate, input_shapes=shapes).totals.macs

    whole, low, high = macs(source), 0.0, 0.95
    for _ in range(6):
        middle = (low + high) / 2
        low, high = (low, middle) if macs(pruned(middle, 1)) <= float(share) * whole else (middle, high)
    start = time.perf_counter()
    onnx.save(result := pruned(high, SAMPLES), output)
    seconds = time.perf_counter() - start
    print(f"sparsity {high:.2f} keeps {macs(result) / whole:.0%} of the MACs, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
