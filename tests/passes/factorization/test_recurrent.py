import numpy as np
import pytest
from graphs import assert_same, built, calibrated, decaying, feeds, model, ops, proposed, run
from onnx.reference import ReferenceEvaluator

from hssvd_onnx import inspect
from hssvd_onnx.analysis.recurrent import CellWriter, directions
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.passes.factorization import recurrent
from hssvd_onnx.targets import Rk3588


def random_cell(seed, steps, extra=""):
    rng = np.random.default_rng(seed)
    op, direction = ("LSTM", "GRU")[seed % 2], ("forward", "reverse", "bidirectional")[seed % 3]
    count, gates = 1 + (direction == "bidirectional"), 5 * (4 if op == "LSTM" else 3)
    bias, lengths, states, peepholes, reset = rng.random(5) < 0.6
    inputs = ["x", "w", "r", "b" * int(bias), "n" * int(lengths), "h" * int(states)]
    inputs += ["c" * int(states), "p" * int(peepholes)] if op == "LSTM" else []
    attributes = f'hidden_size=5, direction="{direction}"{extra}' + f", linear_before_reset={int(reset)}" * (
        op == "GRU"
    )
    outputs = ["float[?,?,?,?] y", "float[?,?,?] yh", "float[?,?,?] yc"][: 3 if op == "LSTM" else 2]
    text = f"""(float[{steps}, 3, 6] x, float[{count}, 3, 5] h, float[{count}, 3, 5] c) => ({", ".join(outputs)}) {{
        {", ".join(output.split()[1] for output in outputs)} = {op}<{attributes}>({", ".join(f'"{i}"' for i in inputs)})
    }}"""
    weights = {"w": (count, gates, 6), "r": (count, gates, 5), "b": (count, 2 * gates), "p": (count, 15)}
    proto = model(text, seed=seed, n=np.array([4, 1, 3], np.int32), **weights)
    return proto, feeds(12, x=(4, 3, 6), h=(count, 3, 5), c=(count, 3, 5))


@pytest.mark.parametrize("steps", [4, "T"])
@pytest.mark.parametrize("seed", range(18))
def test_both_forms_are_exact_at_full_rank(seed, steps):
    original, samples = random_cell(seed, steps)
    found = calibrated(original, samples)
    inputs, joint = proposed(recurrent, found)
    native = built(found, inputs, 6)
    assert ops(native) == ["MatMul", *ops(original)]
    assert_same(original, native, samples[0])
    plain = built(found, joint, 11)
    assert ops(original)[0] not in ops(plain)
    assert ("Scan" in ops(plain)) == (steps == "T")
    assert_same(original, plain, samples[0])
    macs = inspect(plain, input_shapes={"x": (4, 3, 6)}).totals.macs
    assert macs == sum(op.macs for op in joint.ops({}))


@pytest.mark.parametrize(("op", "gates"), [("LSTM", 20), ("GRU", 15)])
def test_batch_first_cells_match_the_reference(op, gates):
    original = model(
        f"""(float[3, 4, 6] x) => (float[3, 4, 1, 5] y, float[3, 1, 5] h) {{
            y, h = {op}<hidden_size=5, layout=1>(x, w, r) }}""",
        w=(1, gates, 6),
        r=(1, gates, 5),
    )
    graph, (feed,) = load_graph(original), feeds(1, x=(3, 4, 6))
    (node,) = graph.nodes
    identity = np.eye(11, dtype=np.float32)
    factors = [(d, graph.store("A", identity), graph.store("B", d.matrix.T)) for d in directions(graph, node)]
    CellWriter(graph, node, identity.dtype, None).write(factors)
    for expected, value in zip(ReferenceEvaluator(original).run(None, feed), run(graph.to_model(), feed), strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-5)


def test_the_joint_form_is_not_offered_where_it_would_not_run_or_not_match():
    def forms(cell, target=None):
        return [offer.form for offer in proposed(recurrent, calibrated(*cell, target))]

    assert forms(random_cell(0, 4, ", clip=0.5")) == ["input weights"]
    assert "joint cell" in forms(random_cell(0, 4), Rk3588("fp"))
    assert "joint cell" not in forms(random_cell(0, "T"), Rk3588("fp"))


def test_onnxruntimes_fused_attention_takes_factorized_input_weights():
    text = "(float[N, T, 16] x) => (float[N, T, 16] y) { y = com.microsoft.Attention<num_heads=2>(x, w, b) }"
    original, samples = model(text, w=decaying(np.random.default_rng(0), 16, 48, 0.3), b=(48,)), feeds(20, x=(1, 9, 16))
    original.opset_import.add(domain="com.microsoft", version=1)
    found = calibrated(original, samples)
    (offer,) = proposed(recurrent, found)
    assert_same(original, built(found, offer, 16), samples[0])
    assert_same(original, built(found, offer, 8), samples[0], 1e-3)
