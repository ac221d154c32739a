"""ONNX operators in PyTorch: those that a gradient passes through. onnxruntime runs all others.

A rule takes a node, the opset and the node's inputs. It raises `NotImplementedError` for a case that it doesn't cover.
"""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from onnx import TensorProto
from torch import Tensor
from torch.nn import functional as fn

from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.graph.node import Node

Rule = Callable[..., Any]
_FLOATS = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE


def _ints(node: Node, name: str, given: Tensor | None) -> list[int]:
    """A list that is an input in later opsets, and an attribute in earlier ones."""
    return list(node.attributes.get(name, []) if given is None else given.tolist())


def _padded(x: Tensor, pads: list[tuple[int, int]], value: float = 0, mode: str = "constant") -> Tensor:
    return fn.pad(x, [n for pair in pads[::-1] for n in pair], mode, value) if any(map(any, pads)) else x


def _conv(node: Node, _: int, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    geometry = ConvGeometry.of(node, weight.shape[2:])
    pads = geometry.padding(x.shape[2:])
    if any(before != after for before, after in pads):
        x, pads = _padded(x, pads), [(0, 0)] * len(pads)
    x = x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x
    convolve = (fn.conv1d, fn.conv2d, fn.conv3d)[x.ndim - 3]
    return convolve(
        x, weight, bias, geometry.strides, [n for n, _ in pads], geometry.dilations, node.attributes.get("group", 1)
    )


def _conv_transpose(node: Node, _: int, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    geometry, get = ConvGeometry.of(node, weight.shape[2:]), node.attributes.get
    if geometry.same or get("output_shape"):
        raise NotImplementedError
    convolve = (fn.conv_transpose1d, fn.conv_transpose2d, fn.conv_transpose3d)[x.ndim - 3]
    y = convolve(x, weight, None, geometry.strides, 0, 0, get("group", 1), geometry.dilations)
    extra = get("output_padding", [0] * len(geometry.kernel))
    y = _padded(
        y, [(-before, n - after) for before, after, n in zip(geometry.before, geometry.after, extra, strict=True)]
    )
    return y if bias is None else y + _along_channels(bias, y)


def _along_channels(vector: Tensor, x: Tensor) -> Tensor:
    return vector.reshape(-1, *[1] * (x.ndim - 2))


def _pool(node: Node, _: int, x: Tensor) -> Tensor:
    geometry, ceil = (
        ConvGeometry.of(node, tuple(node.attributes["kernel_shape"])),
        bool(node.attributes.get("ceil_mode")),
    )
    pads = geometry.padding(x.shape[2:])
    even = all(before == after <= taps // 2 for (before, after), taps in zip(pads, geometry.kernel, strict=True))
    inner = [n * even for n, _ in pads]
    if any(node.outputs[1:]):
        raise NotImplementedError
    if node.op == "MaxPool":
        pool = (fn.max_pool1d, fn.max_pool2d, fn.max_pool3d)[x.ndim - 3]
        x = x if even else _padded(x, pads, -math.inf)
        return torch.as_tensor(pool(x, geometry.kernel, geometry.strides, inner, geometry.dilations, ceil))
    counted = bool(node.attributes.get("count_include_pad"))
    if max(geometry.dilations) > 1 or not (even or counted):
        raise NotImplementedError
    mean = (fn.avg_pool1d, fn.avg_pool2d, fn.avg_pool3d)[x.ndim - 3]
    return mean(x if even else _padded(x, pads), geometry.kernel, geometry.strides, inner, ceil, counted)


def _gemm(node: Node, _: int, a: Tensor, b: Tensor, c: Tensor | None = None) -> Tensor:
    get = node.attributes.get
    a, b = a.T if get("transA") else a, b.T if get("transB") else b
    if get("alpha", 1) == get("beta", 1) == 1:  # under vmap, addmm would multiply by both
        return a @ b if c is None else a @ b + c
    return torch.addmm(a.new_zeros(()) if c is None else c, a, b, alpha=get("alpha", 1), beta=get("beta", 1))


def _softmax(function: Rule, node: Node, opset: int, x: Tensor) -> Any:
    if opset >= 13:
        return function(x.float(), node.attributes.get("axis", -1))
    return function(x.float().flatten(node.attributes.get("axis", 1)), -1).reshape(x.shape)


def _reduce(function: Rule, node: Node, _: int, x: Tensor, axes: Tensor | None = None) -> Any:
    along = _ints(node, "axes", axes)
    if not along and node.attributes.get("noop_with_empty_axes"):
        return x
    return function(x, dim=along or list(range(x.ndim)), keepdim=bool(node.attributes.get("keepdims", 1)))


def _layer_norm(node: Node, _: int, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> Tensor:
    shape = x.shape[node.attributes.get("axis", -1) :]
    if any(node.outputs[1:]) or scale.shape != shape:
        raise NotImplementedError
    return fn.layer_norm(x.float(), shape, scale, bias, node.attributes.get("epsilon", 1e-5))


def _reshape(node: Node, _: int, x: Tensor, shape: Tensor) -> Tensor:
    copies = not node.attributes.get("allowzero")
    return x.reshape([x.shape[axis] if n == 0 and copies else n for axis, n in enumerate(shape.tolist())])


def _unsqueeze(node: Node, _: int, x: Tensor, axes: Tensor | None = None) -> Tensor:
    added = torch.tensor(_ints(node, "axes", None)) if axes is None else axes.reshape(-1)
    return reduce(torch.unsqueeze, sorted((added % (x.ndim + len(added))).tolist()), x)


def _slice(node: Node, _: int, x: Tensor, *given: Tensor | None) -> Tensor:
    names = "starts", "ends", "axes", "steps"
    starts, ends, axes, steps = (_ints(node, *pair) for pair in zip(names, [*given, *[None] * 4], strict=False))
    for start, end, axis, step in zip(starts, ends, axes or range(x.ndim), steps or [1] * x.ndim, strict=False):
        taken = range(x.shape[axis])[start:end:step]
        if step == 1:
            x = x.narrow(axis, taken.start, len(taken))
        else:
            x = x.index_select(axis, torch.tensor(taken, dtype=torch.int64, device=x.device))
    return x


def _split(node: Node, _: int, x: Tensor, sizes: Tensor | None = None) -> Any:
    axis = node.attributes.get("axis", 0)
    return torch.split(x, _ints(node, "split", sizes) or -(-x.shape[axis] // len(node.outputs)), axis)


def _gather(node: Node, _: int, x: Tensor, indices: Tensor) -> Tensor:
    axis = node.attributes.get("axis", 0) % x.ndim
    taken = x.index_select(axis, indices.reshape(-1).long() % x.shape[axis])
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _pad(
    node: Node, _: int, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    sizes, mode = _ints(node, "pads", pads), node.attributes.get("mode", "constant")
    along = [axis % x.ndim for axis in _ints(node, "axes", axes) or range(x.ndim)]
    given = dict(zip(along, zip(sizes, sizes[len(along) :], strict=False), strict=True))
    pairs = [given.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "constant":
        return _padded(x, pairs, node.attributes.get("value", 0) if value is None else value.item())
    kept = 2 if x.ndim > 2 else 1
    if any(map(any, pairs[:kept])):
        raise NotImplementedError
    return _padded(x, pairs[kept:], 0, {"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def _resize(node: Node, opset: int, x: Tensor, *given: Tensor | None) -> Tensor:
    scales, sizes = [*given[opset >= 11 :], None][:2]
    mode, get = node.attributes.get("mode", "nearest"), node.attributes.get
    if get("axes") or x.ndim < 3:
        raise NotImplementedError
    if sizes is None and scales is not None:
        sizes = (scales.cpu() * torch.tensor(x.shape)).long()
    size = _ints(node, "sizes", sizes)[2:]
    if mode == "nearest" and not any(new % old for new, old in zip(size, x.shape[2:], strict=True)):
        return torch.as_tensor(fn.interpolate(x, size))
    grid = get("coordinate_transformation_mode", "half_pixel" if opset >= 11 else "asymmetric")
    if mode != "linear" or grid not in ("half_pixel", "pytorch_half_pixel", "align_corners"):
        raise NotImplementedError
    mode = ("linear", "bilinear", "trilinear")[x.ndim - 3]
    return torch.as_tensor(fn.interpolate(x, size, mode=mode, align_corners=grid == "align_corners"))


def _clip(node: Node, _: int, x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    get = node.attributes.get
    return x.clamp(
        get("min", -math.inf) if low is None else low.item(), get("max", math.inf) if high is None else high.item()
    )


def _top(node: Node, _: int, x: Tensor, count: Tensor | None = None) -> Any:
    get = node.attributes.get
    return x.topk(node.attributes["k"] if count is None else int(count), get("axis", -1), bool(get("largest", 1)))


def _cumulative_sum(node: Node, _: int, x: Tensor, axis: Tensor) -> Tensor:
    if any(node.attributes.values()):
        raise NotImplementedError
    return x.cumsum(int(axis))


def _cast(node: Node, _: int, x: Tensor) -> Tensor:
    """Training keeps all floats as they are."""
    if node.attributes["to"] not in _FLOATS:
        raise NotImplementedError
    return x


def _recurrent(node: Node, _: int, x: Tensor, w: Tensor, r: Tensor, *optional: Tensor | None) -> list[Tensor]:
    bias, lengths, *initial, peepholes = [*optional, *[None] * 5][:5]
    get, is_lstm = node.attributes.get, node.op == "LSTM"
    if get("activations") or get("clip") or get("input_forget") or get("layout") or peepholes is not None:
        raise NotImplementedError
    hidden, results = r.shape[2], []
    for side in range(len(w)):
        from_x, from_h = (w.new_zeros(2 * w.shape[1]) if bias is None else bias[side]).chunk(2)
        h, c = (x.new_zeros(x.shape[1], hidden) if state is None else state[side] for state in initial)
        order, steps, weight = -1 if side or get("direction") == "reverse" else 1, [], r[side]
        for time, gates in list(enumerate(fn.linear(x, w[side], from_x).unbind()))[::order]:
            past = fn.linear(h, weight, from_h)
            if is_lstm:
                i, o, f, g = (gates + past).chunk(4, 1)
                new_c = f.sigmoid() * c + i.sigmoid() * g.tanh()
                new_h = o.sigmoid() * new_c.tanh()
            else:
                z, reset = (gates + past)[:, :-hidden].sigmoid().chunk(2, 1)
                if get("linear_before_reset"):
                    past = reset * past[:, -hidden:]
                else:
                    past = fn.linear(reset * h, weight[-hidden:], from_h[-hidden:])
                new_h, new_c = (1 - z) * (gates[:, -hidden:] + past).tanh() + z * h, c
            if lengths is None:
                h, c = new_h, new_c
            else:
                going = (time < lengths)[:, None]
                h, c, new_h = torch.where(going, new_h, h), torch.where(going, new_c, c), new_h * going
            steps.append(new_h)
        results.append((torch.stack(steps[::order]), h, c))
    return [torch.stack(parts, int(place == 0)) for place, parts in enumerate(zip(*results, strict=True))]


def _plain(function: Rule) -> Rule:
    return lambda node, opset, *inputs: function(*inputs)


def _with(function: Rule, **defaults: Any) -> Rule:
    """A function that takes the named attributes after the inputs."""
    return lambda node, opset, *inputs: function(*inputs, *(node.attributes.get(*item) for item in defaults.items()))


_PLAIN: dict[str, Rule] = {
    **{op: getattr(torch, op.lower()) for op in ("Add", "Sub", "Mul", "Div", "Pow", "Neg", "Abs", "MatMul", "Where")},
    **{op: getattr(torch, op.lower()) for op in ("Relu", "Sigmoid", "Tanh", "Erf", "Exp", "Log", "Sqrt", "Sin", "Cos")},
    **{op: getattr(fn, op.lower()) for op in ("HardSwish", "Mish", "Softplus", "Softsign", "Selu")},
    **dict.fromkeys(("Identity", "Dropout", "CastLike"), lambda x, *_: x),
    "Reciprocal": torch.reciprocal,
    "com.microsoft.Gelu": fn.gelu,
    "Max": lambda *xs: reduce(torch.maximum, xs),
    "Min": lambda *xs: reduce(torch.minimum, xs),
    "Sum": lambda *xs: reduce(torch.add, xs),
    "PRelu": lambda x, slope: torch.where(x > 0, x, slope * x),
    "Expand": lambda x, shape: x * x.new_ones(shape.tolist()),
    "Tile": lambda x, counts: x.repeat(counts.tolist()),
    "GlobalAveragePool": lambda x: x.mean(list(range(2, x.ndim)), True),
    "GlobalMaxPool": lambda x: x.amax(list(range(2, x.ndim)), True),
}
_REDUCTIONS: dict[str, Rule] = {
    "ReduceMean": torch.mean,
    "ReduceSum": torch.sum,
    "ReduceMax": torch.amax,
    "ReduceMin": torch.amin,
    "ReduceL2": torch.linalg.vector_norm,
}
RULES: dict[str, Rule] = {
    **{op: _plain(function) for op, function in _PLAIN.items()},
    **{op: partial(_reduce, function) for op, function in _REDUCTIONS.items()},
    **dict.fromkeys(("MaxPool", "AveragePool"), _pool),
    **dict.fromkeys(("LSTM", "GRU"), _recurrent),
    **dict.fromkeys(("Resize", "Upsample"), _resize),
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Gemm": _gemm,
    "Softmax": partial(_softmax, torch.softmax),
    "LogSoftmax": partial(_softmax, torch.log_softmax),
    "LayerNormalization": _layer_norm,
    "Reshape": _reshape,
    "Unsqueeze": _unsqueeze,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "Pad": _pad,
    "Clip": _clip,
    "Cast": _cast,
    "LeakyRelu": _with(fn.leaky_relu, alpha=0.01),
    "Elu": _with(fn.elu, alpha=1.0),
    "Gelu": _with(lambda x, way: fn.gelu(x, approximate=way), approximate="none"),
    "HardSigmoid": _with(lambda x, alpha, beta: (alpha * x + beta).clamp(0, 1), alpha=0.2, beta=0.5),
    "Transpose": _with(lambda x, order: x.permute(order or list(range(x.ndim))[::-1]), perm=None),
    "Flatten": _with(lambda x, axis: x.reshape(math.prod(x.shape[:axis]), -1), axis=1),
    "GatherElements": _with(lambda x, at, axis: x.gather(axis, at.long() % x.shape[axis]), axis=0),
    "BatchNormalization": _with(
        lambda x, gain, shift, mean, variance, eps: fn.batch_norm(x, mean, variance, gain, shift, eps=eps), epsilon=1e-5
    ),
    "InstanceNormalization": _with(
        lambda x, gain, shift, eps: fn.instance_norm(x, weight=gain, bias=shift, eps=eps), epsilon=1e-5
    ),
    "TopK": _top,
    "CumSum": _cumulative_sum,
    "Concat": lambda node, _, *xs: torch.cat(xs, node.attributes["axis"]),
    "Einsum": lambda node, _, *xs: torch.einsum(node.attributes["equation"], *xs),
    "Squeeze": lambda node, _, x, axes=None: x.squeeze(_ints(node, "axes", axes) or list(range(x.ndim))),
}
