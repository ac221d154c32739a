"""Quantize a model with onnxruntime's quantizer or with NNCF, which needs `pip install nncf`.

    python benchmarks/int8_peers.py onnxruntime|nncf MODEL.onnx DATA.npz OUT.onnx

A model with convolutions in most of its layers is quantized statically, and any other as a transformer. What follows
the last layers, such as a detector's decoding, stays in floating point.
"""

import os
import sys
import time

import numpy as np
import onnx
from onnxruntime import quantization

SAMPLES = 128
LAYERS = ("Conv", "Gemm", "MatMul")


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feeds: list[dict[str, np.ndarray]]) -> None:
        self._left = feeds[::-1]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self._left.pop() if self._left else None


def decoding(model: onnx.ModelProto) -> list[str]:
    """The names of the nodes that no layer depends on."""
    writers = {name: node for node in model.graph.node for name in node.output}
    stack, before = [node for node in model.graph.node if node.op_type in LAYERS], set()
    while stack:
        if (node := stack.pop()).name not in before:
            before.add(node.name)
            stack += [writers[name] for name in node.input if name in writers]
    return [node.name for node in model.graph.node if node.name not in before and node.op_type != "Constant"]


def by_onnxruntime(model: onnx.ModelProto, feeds: list[dict[str, np.ndarray]], is_static: bool, output: str) -> None:
    if is_static:
        options = {"activation_type": quantization.QuantType.QUInt8, "nodes_to_exclude": decoding(model)}
        quantization.quantize_static(model, output, Reader(feeds), per_channel=True, **options)
    else:
        quantization.quantize_dynamic(model, output, ["MatMul", "Gemm"], per_channel=True)


def by_nncf(model: onnx.ModelProto, feeds: list[dict[str, np.ndarray]], is_static: bool, output: str) -> None:
    os.environ["NNCF_CI"] = "1"  # turns its telemetry off
    import nncf

    options = {"preset": nncf.QuantizationPreset.MIXED} if is_static else {"model_type": nncf.ModelType.TRANSFORMER}
    ignored = nncf.IgnoredScope(names=decoding(model), validate=False)
    onnx.save(
        nncf.quantize(model, nncf.Dataset(feeds), subset_size=len(feeds), ignored_scope=ignored, **options), output
    )


def main() -> None:
    peer, source, data, output = sys.argv[1:]
    arrays, model = dict(np.load(data)), onnx.load(source)
    feeds = [{name: value[row : row + 1] for name, value in arrays.items()} for row in range(SAMPLES)]
    if model.opset_import[0].version < 13:
        model = onnx.version_converter.convert_version(model, 13)
    for node in model.graph.node:
        node.name = node.name or node.output[0]
    layers = [node.op_type for node in model.graph.node if node.op_type in LAYERS]
    start = time.perf_counter()
    {"onnxruntime": by_onnxruntime, "nncf": by_nncf}[peer](model, feeds, 2 * layers.count("Conv") > len(layers), output)
    print(f"{peer} took {time.perf_counter() - start:.0f} s")


if __name__ == "__main__":
    main()
