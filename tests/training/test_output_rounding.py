import numpy as np
import pytest
from graphs import feeds, model, run

from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.training.output_rounding import without_output_rounding


@pytest.mark.parametrize(
    ("ending", "gain"),
    [
        ("y = DequantizeLinear(q, step)", 1),
        ("d = DequantizeLinear(q, one) y = Mul(d, step)", 1),
        ("d = DequantizeLinear(q, step) y = Mul(d, step)", 0.25),
    ],
)
def test_an_output_is_left_as_it_was_before_its_rounding(ending, gain):
    text = f"(float[1, 50] x) => (float[1, 50] y) {{ p = Sigmoid(x) q = QuantizeLinear(p, step) {ending} }}"
    rounded, (feed,) = model(text, step=np.float32(0.25), one=np.float32(1)), feeds(1, x=(1, 50))
    (result,) = run(without_output_rounding(load_graph(rounded)).to_model(), feed)
    np.testing.assert_allclose(result, gain / (1 + np.exp(-feed["x"])), rtol=1e-5)
