from functools import partial

import numpy as np
import pytest
from graphs import error, feeds, model, ops, probed, proposed, smooth_pictures, vit

from hssvd_onnx import BudgetError, optimize, passes
from hssvd_onnx.analysis.tokens import find_cuts, token_region
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.passes.restructuring.base import edited
from hssvd_onnx.passes.restructuring.token_merge import merge_tokens

BLOCK = (
    "[up] h = Conv<pads=[1,1,1,1]>(x, u) a = {}(h) [down] d = Conv(a, v, b) s = Add(d, x) [head] features = Conv(s, w)"
)


def network(body, gain=1.0, outputs="float[N, 32, 6, 6] features", centre=False):
    rng = np.random.default_rng(0)
    u = rng.standard_normal((64, 16, 3, 3)) / 12 * (np.pad([[1]], 1) if centre else 1)
    text = f"(float[N, 16, 6, 6] x) => ({outputs}) {{ {body} }}"
    return model(text, u=u, v=gain * rng.standard_normal((16, 64, 1, 1)) / 8, b=(16,), w=(32, 16, 1, 1))


def results(original):
    samples = feeds(80, x=(1, 16, 6, 6))
    found = probed(original, samples)
    return [found.edited(change.apply).to_model() for change in proposed(passes.drop_blocks, found)], samples[0]


def test_a_branch_that_adds_only_its_bias_is_dropped_for_nothing():
    original = network(BLOCK.format("Relu"), gain=0)
    (dropped, _), feed = results(original)
    assert ops(dropped) == ["Add", "Conv"]
    assert error(original, dropped, feed) < 1e-8


def test_a_linear_branch_becomes_one_layer_for_nothing():
    original = network(BLOCK.format("Identity"), centre=True)
    (dropped, replaced), feed = results(original)
    assert ops(replaced) == ["Conv", "Conv"]
    assert error(original, replaced, feed) < 1e-4 < 0.01 < error(original, dropped, feed)


def test_a_branch_that_something_else_reads_stays():
    outputs = "float[N, 32, 6, 6] features, float[N, 64, 6, 6] a"
    assert not results(network(BLOCK.format("Relu"), outputs=outputs))[0]


def test_the_search_drops_an_idle_block_unless_it_is_skipped():
    original, samples = network(BLOCK.format("Relu"), gain=0.01), feeds(80, x=(1, 16, 6, 6))
    assert [x.axis for x in optimize(original, samples, flops=0.1).report.axes] == ["exact", "depth"]
    with pytest.raises(BudgetError):
        optimize(original, samples, flops=0.1, skip=["up"])


def test_a_block_that_became_one_layer_is_merged_with_the_next_and_reported_as_dropped():
    original, samples = network(BLOCK.format("Neg"), centre=True), feeds(80, x=(1, 16, 6, 6))
    result, report = optimize(original, samples, flops=0.1, weights="keep", without=["rank", "width"])
    assert ops(result) == ["Conv"]
    assert error(original, result, samples[0]) < 1e-4
    rows = {layer.name: (layer.form, layer.macs_before) for layer in report.layers}
    assert (rows["down"], rows["head"]) == (("whole", 36 * 16 * 64), ("dropped", 36 * 32 * 16))
    assert sum(layer.macs_after for layer in report.layers) == report.after.macs


def test_a_layer_with_no_name_is_not_reported_as_dropped_when_a_refit_gives_it_a_bias():
    text = """(float[N, 16] x) => (float[N, 32] features) {
        h = MatMul(x, u) a = Relu(h) d = MatMul(a, v) s = Add(d, x) t = Tanh(s) features = MatMul(t, w) }"""
    original = model(text, u=(16, 64), v=np.random.default_rng(0).standard_normal((64, 16)) / 800, w=(16, 32))
    report = optimize(original, feeds(80, x=(1, 16)), flops=0.22, without=["rank", "width"]).report
    assert {layer.name: layer.form for layer in report.layers} == {"h": "dropped", "d": "dropped", "features": "whole"}


def test_the_report_says_why_a_block_stayed():
    original, samples = network(BLOCK.format("Relu")), feeds(80, x=(1, 16, 6, 6))
    assert "--skip" in optimize(original, samples, skip=["up"]).report.not_restructured["down"]


def test_a_block_is_dropped_from_the_merged_tokens_where_both_are_chosen():
    found = probed(vit("mean", side=48, width=64), samples := smooth_pictures(16, 48))
    region = token_region(found, find_cuts(found))
    merged = found.of(found.edited(partial(merge_tokens, region, [100, 80, 60])))
    before = Session(merged.graph)(samples[0])["features"]
    for change in proposed(passes.drop_blocks, found):
        after = Session(edited(merged, [change.apply]))(samples[0])["features"]
        assert np.linalg.norm(after - before) < np.linalg.norm(before)
