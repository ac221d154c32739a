import pytest
from cells import INPUTS, STEPS, WIDTH, streaming, weights
from graphs import assert_same, feeds, model, ops

from hssvd_onnx import passes


def feed_of(proto, batch=3):
    return feeds(1, **{x.name: (batch, INPUTS if x.name == "x" else WIDTH) for x in proto.graph.input})[0]


@pytest.mark.parametrize("spelling", STEPS)
def test_every_spelling_becomes_the_same_few_products(spelling):
    original = streaming(spelling, batch="N")
    fused = passes.fuse_gates(original)
    assert_same(original, fused, feed_of(original))
    assert ops(fused).count("Gemm") == (1 if "lstm" in spelling else 3)
    assert not {"LSTM", "GRU", "Slice"} & set(ops(fused))
    assert not passes.fuse_gates.run(fused).changed


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tg = Tanh(g)", "tg = Relu(g)"),
        ("sf = Sigmoid(f)", "peep = Add(f, c) sf = Sigmoid(peep)"),
        ("y = MatMul(h2, head)", "y = MatMul(si, head)"),
    ],
)
def test_what_is_not_a_whole_cell_stays(old, new):
    body = f"{STEPS['keras lstm']} y = MatMul(h2, head)".replace(old, new)
    text = "(float[1, 24] x, float[1, 32] h, float[1, 32] c) => (float[1, 40] y, float[1, 32] h2, float[1, 32] c2)"
    result = passes.fuse_gates.run(model(f"{text} {{ {body} }}", **weights(body)))
    assert (result.changed, result.undone) == ([], [])


def test_a_native_cell_of_many_steps_stays():
    body = "[cell] y, h2 = GRU<hidden_size=32>(x, W3, R3, B3, , h)"
    text = f"(float[T, 1, 24] x, float[1, 1, 32] h) => (float[T, 1, 1, 32] y, float[1, 1, 32] h2) {{ {body} }}"
    assert passes.fuse_gates.run(model(text, **weights(body))).skipped == {"cell": "it may run more than one step"}
