"""Write a stack of residual MLP blocks, and inputs for it, to time the optimizer on deep or huge models.

python benchmarks/generate.py deep 1000 64     # deep.onnx and deep.npz: 5,000 nodes
python benchmarks/generate.py huge 36 2048     # 2.4 GB
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from hssvd_onnx.graph.io import save_model

TOKENS, SAMPLES = 16, 256


def main() -> None:
    name, blocks, width = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    rng, names = np.random.default_rng(0), [*(f"x{block}" for block in range(blocks)), "features"]
    ends = ([helper.make_tensor_value_info(x, TensorProto.FLOAT, ["N", TOKENS, width])] for x in (names[0], names[-1]))
    model = helper.make_model(
        helper.make_graph([], name, *ends), ir_version=8, opset_imports=[helper.make_opsetid("", 17)]
    )

    def stored(label: str, *shape: int) -> str:
        decay = np.geomspace(1, 0.05, shape[-1], dtype=np.float32) / np.float32(np.sqrt(shape[0] * blocks**0.5))
        model.graph.initializer.append(numpy_helper.from_array(rng.standard_normal(shape, np.float32) * decay, label))
        return label

    for x, y in pairwise(names):
        steps = [
            ("MatMul", [x, stored(f"{x}.up", width, 2 * width)], f"{x}a"),
            ("Add", [f"{x}a", stored(f"{x}.bias", 2 * width)], f"{x}b"),
            ("Relu", [f"{x}b"], f"{x}c"),
            ("MatMul", [f"{x}c", stored(f"{x}.down", 2 * width, width)], f"{x}d"),
            ("Add", [x, f"{x}d"], y),
        ]
        model.graph.node.extend(helper.make_node(op, inputs, [output]) for op, inputs, output in steps)
    save_model(model, Path(f"{name}.onnx"))
    np.savez(f"{name}.npz", x0=rng.standard_normal((SAMPLES, TOKENS, width), np.float32))


if __name__ == "__main__":
    main()
