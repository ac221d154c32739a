"""A metric, a pass and a target of your own. From the project's folder:

hssvd-onnx optimize samples/cnn.onnx -o small.onnx --calib samples/calibration.npz \\
    --eval samples/extensions.py:accuracy --max-drop 1 \\
    --pass samples/extensions.py:pool_before_relu --target samples/extensions.py:DSP
"""

from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from hssvd_onnx.targets import Op


def accuracy(model: onnx.ModelProto) -> float:
    """In points. The search is steered by it, so in earnest give it other data than that which you report on."""
    labelled = np.load(Path(__file__).with_name("test.npz"))
    (logits,) = ort.InferenceSession(model.SerializeToString()).run(None, {"images": labelled["images"]})
    return 100 * float((logits.argmax(1) == labelled["labels"]).mean())


def pool_before_relu(model: onnx.ModelProto) -> onnx.ModelProto:
    """`MaxPool(Relu(x)) → Relu(MaxPool(x))`, which leaves the Relu fewer values. `model` is a copy, free to change."""
    nodes = model.graph.node
    reads = [*(name for node in nodes for name in node.input), *(value.name for value in model.graph.output)]
    for first, second in pairwise(nodes):
        chained = second.input[:1] == first.output[:1] and reads.count(first.output[0]) == len(second.output) == 1
        if (first.op_type, second.op_type) == ("Relu", "MaxPool") and chained:
            first.op_type, second.op_type = "MaxPool", "Relu"
            first.attribute.extend(second.attribute)
            del second.attribute[:]
    del model.graph.value_info[:]
    return model


class Dsp:
    """A made-up processor: 8 channels at a time, 2,000 MACs a microsecond, and 5 microseconds to start a product."""

    name, rounding, head_step = "dsp", 0.0, 8

    def time(self, op: Op) -> float | np.ndarray:
        if op.kind in ("elementwise", "layout", "lookup"):
            return op.outputs * op.positions / 4000
        return 5 + op.macs * (np.ceil(op.outputs / 8) * 8 / np.maximum(op.outputs, 1)) / 2000

    def rank_step(self, channels: int) -> int:
        return 8

    def runs(self, op_type: str) -> bool:
        return op_type != "Scan"


DSP = Dsp()
