"""The time of one training step on onnxruntime's reverse graph and in PyTorch.

python benchmarks/backends.py MODEL.onnx BATCH
"""

import sys
import timeit

import numpy as np
import torch

from hssvd_onnx.calibration.gradients import Gradients
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import synthetic_feed, trace
from hssvd_onnx.interpreter.network import Network
from hssvd_onnx.system.threads import CORES, parallel
from hssvd_onnx.training.weights import trainable


def main() -> None:
    graph, batch = load_graph(sys.argv[1]), int(sys.argv[2])
    seen = trace(graph, one := synthetic_feed(graph, {}))
    names, (output,) = trainable(graph, seen, lambda _: True), graph.outputs
    network = Network(graph, names, seen.dtypes, torch.device("cpu"))
    whole, part = ({name: value.repeat(n, 0) for name, value in one.items()} for n in (batch, batch // CORES))

    def in_torch(brief: bool) -> None:
        with torch.autocast("cpu", torch.bfloat16, brief):
            network(whole, [output])[output].float().sum().backward()

    steps = {"PyTorch": lambda: in_torch(False), "PyTorch in bfloat16": lambda: in_torch(True)}
    tapped = graph.copy()
    for name in names:
        tapped.emit("Identity", [graph.tensors[name]], "weight", name)
    values = part | Session(tapped, [output, *names])(part)
    try:
        reverse, seeds = Gradients(tapped, names, [output], [values]), {output: np.ones_like(values[output])}
        steps["onnxruntime"] = lambda: list(parallel(lambda _: reverse(values, seeds), range(CORES)))
    except ModelError as error:
        print(f"onnxruntime has no reverse graph: {error}")
    for name, step in steps.items():
        print(f"{name}: {1000 * min(timeit.repeat(step, number=1, repeat=5)):.0f} ms")


if __name__ == "__main__":
    main()
