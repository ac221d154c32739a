import numpy as np
import pytest
from graphs import assert_same, built, calibrated, decaying, model, proposed, run

from hssvd_onnx import optimize
from hssvd_onnx.passes.factorization import embedding

TIED = """(int64[N, T] ids) => (float[N, T, 400] logits) {
    rows = Gather(table, ids) a = Tanh(rows) back = Transpose(table) logits = MatMul(a, back) }"""


def tokens(count, vocabulary):
    rng = np.random.default_rng(0)
    return [{"ids": rng.integers(0, vocabulary, (1, 16))} for _ in range(count)]


def test_a_tied_table_is_exact_at_full_rank():
    original = model(TIED, table=(400, 24))
    found = calibrated(original, tokens(20, 400))
    (offer,) = proposed(embedding, found)
    assert_same(original, built(found, offer, 24), tokens(1, 400)[0])


def test_a_tied_table_stays_tied_under_a_size_budget():
    original = model(TIED, table=10 * decaying(np.random.default_rng(0), 400, 32))
    result, report = optimize(original, tokens(60, 400), size=0.5)
    assert sum(400 in tensor.dims for tensor in result.graph.initializer) == 1
    assert sum(np.prod(tensor.dims) for tensor in result.graph.initializer) <= 0.5 * 400 * 32
    assert report.outputs[0].drift < 0.03


@pytest.mark.parametrize("rank", [8, 16])
def test_rows_that_calibration_never_saw_are_fitted_too(rank):
    table = np.random.default_rng(0).standard_normal((1000, 32))
    table[:100, 8:] *= 0.5  # the rows that calibration sees lie near a subspace of their own
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    original = model("(int64[N, T] ids) => (float[N, T, 32] y) { y = Gather(table, ids) }", table=table)
    found = calibrated(original, tokens(60, 100))
    (offer,) = proposed(embedding, found)
    errors = np.linalg.norm(run(built(found, offer, rank), {"ids": np.arange(1000)[None]})[0][0] - table, axis=1)
    assert errors[100:].mean() < 2 * errors[:100].mean()
