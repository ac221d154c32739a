import numpy as np
import pytest
from cells import STEPS, WIDTH, rolled_error, sequences, streaming
from graphs import feeds, run

from hssvd_onnx import optimize, passes


@pytest.mark.parametrize("batch", [1, "N"])
@pytest.mark.parametrize("spelling", ["native lstm", "torch gru", "cho gru"])
def test_units_that_nothing_reads_go_and_the_state_keeps_its_shape(spelling, batch):
    original = streaming(spelling, batch, silent=12)
    result, report = optimize(original, sequences(), size=0.6, method="narrow")
    assert report.after.parameters <= 0.6 * report.before.parameters
    assert rolled_error(original, result) < 1e-4
    assert (result.graph.input, result.graph.output) == (original.graph.input, original.graph.output)
    rows = 1 if batch == 1 else 3
    feed = feeds(1, **{x.name: (rows, x.type.tensor_type.shape.dim[1].dim_value) for x in original.graph.input})[0]
    old, new = run(original, feed)[1], run(result, feed)[1]
    np.testing.assert_allclose(new[:, :20], old[:, :20], atol=0.02)
    assert (new == 0).all(0).sum() >= 8


def test_units_that_an_output_needs_are_predicted_from_the_rest():
    original = streaming("keras gru", tail="y = Neg(h2)", outputs=WIDTH)
    result, report = optimize(original, sequences(), size=0.85, method="narrow")
    lost = WIDTH - report.layers[0].narrowed["outputs"] // 2
    assert 0 < rolled_error(original, result) < 0.8 * lost / WIDTH


def test_a_cell_is_not_narrowed_on_single_steps():
    steps = feeds(40, x=(1, 24), h=(1, WIDTH))
    result = passes.narrow.run(streaming(next(x for x in STEPS if "gru" in x)), steps)
    assert not result.changed
