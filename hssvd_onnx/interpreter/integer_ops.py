"""Quantized operators in PyTorch, for quantization-aware training.

Integers are held as floats, and a gradient passes rounding as if it weren't there: the straight-through estimator of
Bengio et al., arXiv:1308.3432.
"""

from typing import Any

import torch
from torch import Tensor

from hssvd_onnx.graph.node import Node
from hssvd_onnx.interpreter.torch_ops import RULES as FLOAT_RULES
from hssvd_onnx.interpreter.torch_ops import Rule


def rounded(x: Tensor) -> Tensor:
    return x + (x.round() - x).detach()


def _along(node: Node, x: Tensor, grid: Tensor | None) -> Tensor | int:
    """A scale or a zero point, shaped to broadcast along the node's axis."""
    if node.attributes.get("block_size"):
        raise NotImplementedError
    if grid is None:
        return 0
    if grid.numel() == 1:
        return grid.float().reshape(())
    return grid.float().reshape(-1, *[1] * (x.ndim - 1 - node.attributes.get("axis", 1) % x.ndim))


def _quantize(node: Node, _: int, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    if node.attributes.get("output_dtype") or not isinstance(zero, Tensor | None):
        raise NotImplementedError
    limits = torch.iinfo(torch.uint8 if zero is None else zero.dtype)
    return (rounded(x.float() / _along(node, x, scale)) + _along(node, x, zero)).clamp(limits.min, limits.max)


def _dequantize(node: Node, _: int, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    if not isinstance(x, Tensor):  # four bits
        raise NotImplementedError
    return (x.float() - _along(node, x, zero)) * _along(node, x, scale)


def _quantize_dynamically(node: Node, _: int, x: Tensor) -> list[Tensor]:
    low, high = x.detach().float().min().clamp(max=0), x.detach().float().max().clamp(min=0)
    scale = torch.where(high > low, (high - low) / 255, 1)
    zero = (-low / scale).round()
    return [(rounded(x.float() / scale) + zero).clamp(0, 255), scale, zero]


def _integer_product(
    node: Node, _: int, a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    if a_zero is not None and a_zero.numel() > 1:
        raise NotImplementedError
    return (a.float() - (0 if a_zero is None else a_zero)) @ (b.float() - (0 if b_zero is None else b_zero))


def _integer_lstm(node: Node, opset: int, x: Tensor, w: Tensor, r: Tensor, *rest: Any) -> Any:
    """Only its weights are rounded. They are `[directions, inputs, gates]`."""
    *optional, w_scale, w_zero, r_scale, r_zero = rest
    weights = (
        (integers.float().transpose(1, 2) - zero.reshape(len(zero), -1, 1)) * scale.reshape(len(scale), -1, 1)
        for integers, scale, zero in ((w, w_scale, w_zero), (r, r_scale, r_zero))
    )
    return FLOAT_RULES["LSTM"](Node.make("LSTM", [], [], **node.attributes), opset, x, *weights, *optional)


RULES: dict[str, Rule] = {
    "QuantizeLinear": _quantize,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": _integer_product,
    "com.microsoft.DynamicQuantizeLSTM": _integer_lstm,
}
