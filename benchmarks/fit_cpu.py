"""Time int8 and float nodes on this machine's onnxruntime, and set the CPU's cost model beside them.

python benchmarks/fit_cpu.py
"""

import json
import tempfile
from dataclasses import replace
from itertools import product
from pathlib import Path

import hssvd_onnx  # noqa: F401 (before onnxruntime, whose telemetry it turns off)

# isort: split
import numpy as np
import onnx
import onnxruntime as ort
from scipy.optimize import nnls

from hssvd_onnx.targets import Cpu, Op

KERNELS = "Conv", "FusedConv", "QLinearConv", "MatMul", "DynamicQuantizeMatMul", "MatMulIntegerToFloat"
CONV = "y = Conv<group={groups}, pads={pads}>({x}, {w})"
BODIES = {
    ("conv", "fp"): CONV.replace("{x}", "x").replace("{w}", "w"),
    (
        "conv",
        "i8",
    ): "q = QuantizeLinear(x, s, z)  d = DequantizeLinear(q, s, z)  v = DequantizeLinear<axis=0>(w, ss, zs)"
    + CONV.replace("y =", "  c =").replace("{x}", "d").replace("{w}", "v")
    + "  r = QuantizeLinear(c, s, z)  y = DequantizeLinear(r, s, z)",
    ("linear", "fp"): "y = MatMul(x, w)",
    ("linear", "i8"): "q, t, u = DynamicQuantizeLinear(x)  m = MatMulInteger(q, w, u, zs)  c = Cast<to=1>(m)"
    "  b = Mul(t, ss)  y = Mul(c, b)",
}


def measure(op):
    """The least time of the product's own kernel, in microseconds."""
    side, is_conv = round(op.positions**0.5), op.kind == "conv"
    shape = [1, op.inputs, side, side] if is_conv else [1, op.positions, op.inputs]
    body = BODIES[op.kind, op.precision].format(groups=op.groups, pads=[max(op.kernel, default=0) // 2] * 4)
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g (float{shape} x) => (y) {{ {body} }}')
    weight = np.ones((op.outputs, op.inputs // op.groups, *op.kernel) if is_conv else (op.inputs, op.outputs))
    values = {"w": weight.astype(np.int8 if op.precision == "i8" else np.float32), "s": np.float32(1), "z": np.uint8(9)}
    values |= {"ss": np.ones(op.outputs, np.float32), "zs": np.zeros(op.outputs, np.int8)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in values.items())
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level, options.enable_profiling = 1, 4, True
        options.profile_file_prefix = f"{folder}/profile"
        session = ort.InferenceSession(model.SerializeToString(), options)
        for _ in range(9):
            session.run(None, {"x": np.ones(shape, np.float32)})
        events = json.loads(Path(session.end_profiling()).read_bytes())
    return max(min(event["dur"] for event in events if event["args"].get("op_name") in KERNELS), 1)


def conv(inputs, outputs, side, taps, groups=1):
    return Op("conv", inputs, outputs, side**2, side**2, (taps, taps), groups)


WIDTHS, WIDE = (16, 24, 40, 64, 128, 256), (64, 208, 384, 768, 1536)
FAMILIES = {
    "1×1": [conv(i, o, side, 1) for i, o, side in product(WIDTHS, WIDTHS, (14, 56))],
    "3×3": [conv(i, o, side, 3) for i, o, side in product(WIDTHS, WIDTHS, (7, 28))],
    "first layers": [conv(3, o, side, k) for o, side, k in product((16, 32, 64), (32, 112), (3, 7))],
    "depthwise": [conv(c, c, side, k, c) for c, side, k in product((16, 72, 96, 120, 384), (7, 14, 56), (3, 5))],
    "products": [Op("linear", i, o, rows, rows) for i, o, rows in product(WIDE, WIDE, (1, 16, 64, 197))],
}

if __name__ == "__main__":
    for (family, shapes), precision in product(FAMILIES.items(), ("fp", "i8")):
        ops = [replace(op, precision=precision) for op in shapes]
        times = np.array([measure(op) for op in ops])
        terms = np.array([Cpu().terms(op) for op in ops], float) / times[:, None]
        low, middle, high = np.quantile(terms.sum(1), [0.1, 0.5, 0.9])
        weights = nnls(terms, np.ones(len(ops)))[0].round(2)
        print(f"{family}, {precision}: model / measured {middle:.2f} ({low:.2f} to {high:.2f}), best weights {weights}")
