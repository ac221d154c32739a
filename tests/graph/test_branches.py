import json

import numpy as np
import onnx
import pytest
from graphs import assert_same, decaying, error, feeds, model, ops, run

from hssvd_onnx import DataError, UsageError, inspect, optimize, verify

X = np.random.default_rng(0).standard_normal((200, 1, 64), np.float32)


def by_rate(front="f = Identity(x)", inside=False):
    """Both branches use the same names, as sibling scopes may."""
    rng = np.random.default_rng(0)
    weights = {f"{n}{side}": decaying(rng, 64, 64, 0.8) for side in "ab" for n in "uv"} | {"w": decaying(rng, 64, 64)}
    a, b = (f"{x} () => (float[1, 64] z) {{ h = MatMul(f, u{x}) r = Relu(h) z = MatMul(r, v{x}) }}" for x in "ab")
    proto = model(
        f"""(float[1, 64] x, int64 sr) => (float[1, 64] y) {{
            {front} is_wide = Equal(sr, usual) y = If<then_branch = {a}, else_branch = {b}>(is_wide) }}""",
        usual=16000,
        **weights,
    )
    for tensor in [x for x in proto.graph.initializer if inside and x.name[1:] in ("a", "b")]:
        next(x.g for x in proto.graph.node[-1].attribute if x.g.name == tensor.name[1]).initializer.append(tensor)
        proto.graph.initializer.remove(tensor)
    return proto


def at(rate):
    return {**feeds(1, x=(1, 64))[0], "sr": np.array(rate)}


@pytest.mark.parametrize("inside", [False, True])
def test_the_branch_that_samples_reach_shrinks_and_the_other_stays(inside):
    original = by_rate(inside=inside)
    result, report = optimize(original, {"x": X, "sr": 16000}, flops=0.7)
    assert (report.before.macs, ops(result)[-1]) == (2 * 64 * 64, "If")
    assert report.after.macs <= 0.7 * report.before.macs
    assert "MatMul" not in ops(result)
    assert any(len(x.dims) > 1 for x in result.graph.initializer) != inside
    assert 0 < error(original, result, at(16000)) < 0.02
    assert_same(original, result, at(8000), 0)
    assert sum("too few samples reach" in layer.reason for layer in report.layers) == 2


def test_each_branch_is_fitted_to_its_own_samples():
    original, rates = by_rate(), np.resize([16000, 8000], len(X))
    halves = (np.arange(64) < 8) == (rates == 16000)[:, None, None]
    result, report = optimize(original, {"x": X * halves, "sr": rates}, size=0.5, method="factorize")
    assert report.before.macs == 4 * 64 * 64
    assert not any("gradients" in note for note in report.notes)
    assert max(error(original, result, {"x": X[n] * halves[n], "sr": np.array(rates[n])}) for n in (0, 1)) < 0.02


def test_a_layer_that_an_unreached_branch_needs_stays():
    original = by_rate("[front] f = MatMul(x, w)")
    result, report = optimize(original, {"x": X, "sr": 16000}, flops=0.8)
    assert "--fix" in next(layer.reason for layer in report.layers if layer.name == "front")
    assert_same(original, result, at(8000), 1e-6)


def test_inspect_counts_the_branch_that_is_taken():
    assert inspect(by_rate()).totals.macs == 2 * 64 * 64


def test_a_fixed_input_leaves_the_interface_and_takes_its_branch_along(cli):
    onnx.save(original := by_rate(), "model.onnx")
    np.savez("calib.npz", x=X, sr=8000)
    status, out, _ = cli("optimize", "model.onnx", "-o", "small.onnx", "--calib", "calib.npz", "--fix", "sr=8000")
    result = onnx.load("small.onnx")
    assert status == 0
    assert "'sr' is fixed at 8000" in out
    assert ([x.name for x in result.graph.input], "If" in ops(result)) == (["x"], False)
    assert json.loads(result.metadata_props[0].value) == {"sr": 8000}
    old, new = run(original, at(8000))[0], run(result, {"x": at(8000)["x"]})[0]
    assert np.square(new - old).mean() < 0.05 * old.var()
    assert verify(original, result, {"x": X}).passed


@pytest.mark.parametrize(
    ("fixed", "problem", "words"),
    [
        ({"rate": 1}, UsageError, "names 'rate'"),
        ({"sr": 0.5}, UsageError, "takes int64"),
        ({"sr": [1, 2]}, UsageError, "2 values"),
        ({"sr": 1, "x": 0}, UsageError, "at least one input"),
        ({"sr": 8000}, DataError, "a sample differs"),
    ],
)
def test_a_wrong_constant_is_refused(fixed, problem, words):
    with pytest.raises(problem, match=words):
        optimize(by_rate(), {"x": X, "sr": 16000}, fix=fixed)
