"""Seeded random models, with the habits of real exporters mixed in."""

import os
from collections import Counter

import numpy as np
import onnx
import pytest
from graphs import decaying, run
from onnx import TensorProto, helper, numpy_helper

import hssvd_onnx
from hssvd_onnx import BudgetError, passes

SEEDS = range(int(os.environ.get("HSSVD_TEST_GRAPHS", 40)))
EXACT = (
    "fold_batch_normalization",
    "remove_dead_channels",
    "split_low_rank",
    "hoist_token_selection",
    "rearrange_thin_convolutions",
    "pair_columns",
)
MOST_CHANGE = {"auto": 0.15, "svd": 0.9, "htt": 0.9}
"""A model that outputs zeros changes by 1. Plain SVD sees no data, and a tensor train suits few random weights."""


class Builder:
    def __init__(self, seed, redundant=False):
        """A `redundant` model has dead channels, weights of low rank and unused tokens for exact rewrites to find."""
        self.rng, self.redundant = np.random.default_rng(seed), redundant
        self.opset = int(self.pick(9, 10, 11, 12, 13, 17, 18, 21, 23))
        self.dtype = self.pick(np.float32, np.float32, np.float32, np.float16)
        self.kind = helper.np_dtype_to_tensor_dtype(np.dtype(self.dtype))
        self.nodes, self.tensors, self.inputs, self.outputs, self.squares = [], [], [], [], {}
        self.batch, self.width = self.pick(1, 2, "N"), self.pick(8, 24)
        self.shapes = {}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def op(self, kind, *inputs, **attributes):
        names = [x if isinstance(x, str) else self.store(x) for x in inputs]
        count = len(self.nodes)
        # Names that are empty, repeated, or those that a rewrite would choose.
        output = self.pick(f"t{count}", f"n{count + 1}/factor1_out", f"n{count + 2}.weight")
        self.nodes.append(helper.make_node(kind, names, [output], self.pick("", f"n{count}"), **attributes))
        return output

    def store(self, value):
        value = np.asarray(value)
        name = f"w{len(self.tensors)}"
        self.tensors.append(
            numpy_helper.from_array(value.astype(self.dtype) if value.dtype.kind == "f" else value, name)
        )
        return name

    def input(self, name, kind, *shape):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        self.shapes[name] = [1 if n == "N" else n for n in shape], helper.tensor_dtype_to_np_dtype(kind)
        return name

    def weight(self, rows, columns):
        weight = 2 * decaying(self.rng, rows, columns, 0.8)
        if self.redundant and (flaw := self.pick("", "rank", "rows", "columns")) == "rank":
            return (
                self.rng.standard_normal((rows, 2)) @ self.rng.standard_normal((2, columns)) / max(rows, columns) ** 0.5
            )
        if self.redundant and flaw:
            (weight if flaw == "rows" else weight.T)[::2] = 0
        return weight

    def vector(self, *shape):
        return 0.1 * self.rng.standard_normal(shape)

    def activation(self, x):
        kind = self.pick("Relu", "Tanh", "LeakyRelu", "Identity", "silu")
        return self.op("Mul", x, self.op("Sigmoid", x)) if kind == "silu" else self.op(kind, x)

    def conv(self, x, outputs, rank, keep_size=False):
        taps, groups, inputs = self.pick(1, 3, 3), self.pick(1, 1, 1, 2), self.width
        kernel, bias = [taps] * rank, [self.vector(outputs)] * self.pick(0, 1)
        weight = self.weight(outputs, inputs // groups * taps**rank).reshape(outputs, -1, *kernel)
        attributes = {"pads": [taps // 2] * 2 * rank, "strides": [1 if keep_size else self.pick(1, 2)] * rank}
        if groups == 1 and rank < 3 and self.rng.random() < 0.2:
            y = self.op("ConvTranspose", x, weight.swapaxes(0, 1), *bias, **attributes)
        else:
            y = self.op("Conv", x, weight, *bias, group=groups, **attributes)
        self.width = outputs
        if self.rng.random() < 0.3:
            y = self.op("BatchNormalization", y, *(offset + self.vector(outputs) for offset in (1, 0, 0, 1)))
        return y

    def linear(self, x, outputs, flat):
        weight = self.squares.get((self.width, outputs)) if self.rng.random() < 0.5 else None
        weight = self.squares[self.width, outputs] = weight or self.store(self.weight(self.width, outputs))
        self.width, bias = outputs, self.vector(outputs)
        if flat and self.rng.random() < 0.5:
            return self.op("Gemm", x, weight, bias, alpha=self.pick(1.0, 0.5))
        y = self.op("MatMul", x, weight)
        return self.pick(lambda: y, lambda: self.op("Add", y, bias), lambda: self.op("Add", bias, y))()

    def branch(self, x):
        inner = helper.make_node(
            "MatMul", [x, self.store(self.weight(self.width, self.width))], [f"in{len(self.nodes)}"]
        )
        other = helper.make_node("Neg", [x], [f"else{len(self.nodes)}"])
        bodies = [
            helper.make_graph([n], "b", [], [helper.make_tensor_value_info(n.output[0], self.kind, None)])
            for n in (inner, other)
        ]
        return self.op("If", np.array(True), then_branch=bodies[0], else_branch=bodies[1])

    def blocks(self, x, layer, rank):
        for _ in range(self.rng.integers(1, 4)):
            width = self.width
            if self.rng.random() < 0.4:
                x = self.op("Add", x, layer(self.activation(layer(x, 32, True)), width, True))
            else:
                x = self.activation(layer(x, self.pick(16, 24, 40), False))
            if self.rng.random() < 0.2:
                self.outputs.append(helper.make_tensor_value_info(x, self.kind, [None] * rank))
        return x

    def model(self):
        start, rank = self.pick("conv", "conv", "nhwc", "ids", "flat", "cell"), self.pick(1, 2, 2, 3)
        flat = start not in ("ids", "cell")
        if self.redundant and self.rng.random() < 0.4:  # a large picture, whose thin layers suit an NPU badly
            start, flat, rank, self.width = "conv", True, 2, 16
            x = self.input("x", self.kind, self.batch, 3, 192, 192)
            stem = self.weight(16, 3 * 36).reshape(16, 3, 6, 6)
            x = self.op("Relu", self.op("Conv", x, stem, strides=[2, 2], pads=[2] * 4))
            x = self.op("Conv", x, self.weight(16, 16 * 9).reshape(16, 16, 3, 3), strides=[2, 2], pads=[1] * 4)
        elif start == "conv":
            x = self.input("x", self.kind, self.batch, self.width, *[9 - 2 * rank] * rank)
        elif start == "nhwc":
            x, rank = (
                self.op("Transpose", self.input("x", self.kind, self.batch, 6, 5, self.width), perm=[0, 3, 1, 2]),
                2,
            )
        elif start == "ids":
            x = self.op("Gather", self.weight(90, self.width), self.input("ids", TensorProto.INT64, self.batch, 7))
        else:
            x = self.input("x", self.kind, self.batch, *[5] * (not flat), self.width)
        if start in ("conv", "nhwc"):
            x = self.blocks(x, lambda x, n, keep: self.conv(x, n, rank, keep), rank + 2)
            x = self.op("Flatten", self.op("GlobalAveragePool", x))
        if start == "cell":
            kind, gates = self.pick(("LSTM", 4), ("GRU", 3))
            weights = (self.weight(gates * 16, n)[None] for n in (self.width, 16))
            x = self.op(kind, self.op("Transpose", x, perm=[1, 0, 2]), *weights, hidden_size=16)
            x, self.width = self.op("Reshape", self.op("Transpose", x, perm=[2, 0, 1, 3]), [0, 5, 16]), 16
        if self.rng.random() < 0.2:
            x = self.op("Mul", x, self.input("gain", self.kind))
        x = self.branch(x) if self.rng.random() < 0.2 else x
        x = self.linear(self.blocks(x, lambda x, n, _: self.linear(x, n, flat), 3 - flat), 20, flat)
        if self.redundant and not flat:
            x, flat = self.op("Gather", x, np.array(0), axis=1), True
        self.outputs.append(helper.make_tensor_value_info(x, self.kind, [None] * (3 - flat)))
        if self.rng.random() < 0.15:
            weight = next(t for t in self.tensors if len(t.dims) > 1)
            self.outputs.append(helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims))
        graph = helper.make_graph(self.nodes, "random", self.inputs, self.outputs, self.tensors)
        version = 3 if self.opset == 9 else 10
        if version == 3:
            graph.input.extend(helper.make_tensor_value_info(t.name, t.data_type, t.dims) for t in self.tensors)
        result = helper.make_model(graph, ir_version=version, opset_imports=[helper.make_opsetid("", self.opset)])
        helper.set_model_props(result, {"names": "{0: 'café'}"})
        return onnx.shape_inference.infer_shapes(result) if self.rng.random() < 0.5 else result

    def feed(self):
        return {
            name: np.asarray(
                self.rng.integers(0, 90, shape) if name == "ids" else self.rng.standard_normal(shape), dtype
            )
            for name, (shape, dtype) in self.shapes.items()
        }


def change(original, result, feeds):
    """The worst output's error as a share of its size, once the interface is known to be the same."""
    onnx.checker.check_model(result, full_check=True)
    assert [x.name for x in result.graph.input] == list(feeds[0])
    assert [x.name for x in result.graph.output] == [x.name for x in original.graph.output]
    assert result.metadata_props == original.metadata_props
    pairs = [list(zip(run(original, feed), run(result, feed), strict=True)) for feed in feeds]
    assert all(old.shape == new.shape and old.dtype == new.dtype for outputs in pairs for old, new in outputs)
    sums = np.array(
        [[(np.sum((new - old.astype(float)) ** 2), np.sum(old.astype(float) ** 2)) for old, new in x] for x in pairs]
    )
    return np.sqrt(np.divide(*sums.sum(0).T).max())


def exactly_rewritten(seed):
    """The names of the rewrites that were made. The guard undoes a broken one, so none may have been undone."""
    builder = Builder(seed, redundant=True)
    original, target = builder.model(), builder.pick("cpu", "rk3588")
    result, report = hssvd_onnx.optimize(original, weights="fp16", target=target)
    assert not [note for note in report.notes if "undone" in note]
    assert change(original, result, [builder.feed() for _ in range(4)]) < 0.01
    return report.exact.keys()


def test_every_exact_rewrite_holds_on_random_models():
    made = Counter(name for seed in SEEDS for name in exactly_rewritten(seed))
    assert min(made[name] for name in EXACT) >= 2, made


@pytest.mark.parametrize("name", EXACT)
def test_a_broken_exact_rewrite_fails_the_random_models(name, monkeypatch):
    real = getattr(passes, name).find

    def broken(model):
        found = []
        for match in real(model):
            found.append(match)
            yield match
        if any(isinstance(match, passes.Match) for match in found):
            model.graph.remove(model.graph.nodes[-1])

    monkeypatch.setattr(getattr(passes, name), "find", broken)
    with pytest.raises(AssertionError, match="undone"):
        test_every_exact_rewrite_holds_on_random_models()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_is_optimized_and_then_optimized_again(seed):
    builder = Builder(seed)
    original = builder.model()
    data, fresh = ([builder.feed() for _ in range(count)] for count in (80, 4))
    method = builder.pick("auto", "auto", "auto", "auto", "hssvd", "tucker", "htt", "kcpstack", "svd")
    result = original
    for budget in ("size", builder.pick("flops", "size")):
        try:
            result, report = hssvd_onnx.optimize(
                result, data, method=method, weights=builder.pick("fp16", "keep"), **{budget: 0.9}
            )
        except BudgetError as error:
            assert "the least that can" in str(error)
            break
        before, after = (x.macs if budget == "flops" else x.parameters for x in (report.before, report.after))
        assert after <= 0.9 * before
        assert not [note for note in report.notes if "undone" in note]
        assert change(original, result, fresh) < MOST_CHANGE.get(method, 0.3)
