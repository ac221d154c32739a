from functools import partial

import numpy as np
import onnx
import pytest
from graphs import SAMPLES, assert_same, feeds, mlp, model, ops

from hssvd_onnx import UsageError, optimize, passes
from hssvd_onnx.options import AXES
from hssvd_onnx.passes.lossy import OptimizingPass

PUBLIC = {name: value for name in passes.__all__ if isinstance(value := getattr(passes, name), passes.Pass)}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_pass_has_its_name_and_a_docstring_and_leaves_its_argument_alone(name):
    original = onnx.load(SAMPLES / "transformer.onnx")
    before, data = original.SerializeToString(), feeds(40, images=(1, 1, 28, 28))
    more = {"calibration": data, "flops": 0.8} if isinstance(PUBLIC[name], passes.LossyPass) else {}
    more = more or ({"calibration": data} if isinstance(PUBLIC[name], OptimizingPass) else {})
    result = PUBLIC[name].run(original, **more)
    assert PUBLIC[name].name == name
    assert type(PUBLIC[name]).__dict__["__doc__"]
    assert original.SerializeToString() == before
    untouched = passes.pair_columns(original)
    if isinstance(PUBLIC[name], passes.RestructuringPass):  # the exact rewrites come with it
        untouched = optimize(original, data, without=AXES).model
    assert bool(result.changed) == (ops(result.model) != ops(untouched) or name == "narrow")
    assert all(result.skipped.values())
    assert not result.skipped.keys() & result.changed


def test_a_result_names_what_changed_and_why_the_rest_did_not():
    text = """(float[2, 8] x) => (float[2, 8] y) {
        [own] a = MatMul(x, u) b = BatchNormalization(a, g, g, g, var)
        [tied] c = MatMul(b, w) d = BatchNormalization(c, g, g, g, var) y = MatMul(d, w) }"""
    result = passes.fold_batch_normalization.run(model(text, u=(8, 8), w=(8, 8), g=(8,), var=np.ones(8)))
    assert (result.changed, result.skipped, result.undone) == (["own"], {"tied": "its weight is shared"}, [])


class Scale(passes.ExactPass):
    """Not exact at all."""

    name = "scale"

    def find(self, model):
        for layer in model.layers:
            yield passes.Match([layer.name], partial(layer.rewrite, model.graph, [passes.Factor(1.01 * layer.weight)]))


def test_a_pass_that_is_not_exact_is_undone_alone_and_in_optimize():
    original, feed = mlp(), feeds(1, x=(4, 64))[0]
    result = Scale().run(original)
    assert (result.changed, result.undone) == ([], ["first", "second"])
    assert_same(original, result.model, feed, 0)
    optimized, report = optimize(original, rewrites=[Scale()])
    assert report.notes[0].startswith("scale was undone")
    assert_same(original, optimized, feed, 0)


def test_a_lossy_pass_says_why_it_left_a_layer():
    text = """(float[N, 64] x) => (float[N, 8] y) {
        [a] h = MatMul(x, u) r = Relu(h) [b] s = MatMul(r, v) t = Add(s, x) [c] y = MatMul(t, w) }"""
    result = passes.narrow.run(model(text, u=(64, 128), v=(128, 64), w=(64, 8)), feeds(60, x=(1, 64)), size=0.6)
    assert result.changed == ["a", "b"]
    assert "residual sum" in result.skipped["c"]


def test_a_lossy_pass_is_refused_without_data_or_beside_a_method():
    with pytest.raises(UsageError, match="narrow loses accuracy"):
        optimize(mlp(), rewrites=[passes.narrow])
    with pytest.raises(UsageError, match="takes the place of a method"):
        passes.narrow(mlp(), feeds(60, x=(1, 64)), method="svd")


def test_a_pattern_covers_what_was_made_from_a_layer_and_not_what_is_only_named_so():
    text = """(float[N, 64] x) => (float[N, 64] y) { [a] h = MatMul(x, u) r = Sin(h) ["a/query"] y = MatMul(r, v) }"""
    original = model(text, u=(64, 64), v=(64, 64))
    result = optimize(original, feeds(60, x=(1, 64)), size=0.8, only=["a"], weights="fp16").model
    types = sorted(tensor.data_type for tensor in result.graph.initializer if len(tensor.dims) == 2)
    assert types == [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.FLOAT16]
    assert original.graph.initializer[1] in result.graph.initializer
