import numpy as np
import pytest
import torch
from cells import rolled, rolled_error, sequences, streaming
from onnx import numpy_helper

from hssvd_onnx import finetune
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.interpreter.network import Network, array
from hssvd_onnx.interpreter.unrolling import Unrolled

ROUNDED = "sign = Sign(h2) both = Add(h2, sign) y = MatMul(both, head)"


@pytest.mark.parametrize(
    "proto", [streaming("keras lstm"), streaming("native gru 1"), streaming("torch gru", tail=ROUNDED)]
)
def test_sequences_side_by_side_match_onnxruntime_step_by_step(proto):
    states = {x.name: x.name[0] for x in proto.graph.output[1:]}
    unrolled = Unrolled(Network(load_graph(proto), ["head"], {}, torch.device("cpu")), states, [])
    x, carried, parts = sequences(3, 10)["x"], {name: torch.zeros(3, 1, 32) for name in states.values()}, []
    for half in np.split(x.swapaxes(0, 1), 2):
        outputs, carried = unrolled({"x": half}, carried, ["y"])
        parts.append(array(outputs["y"]))
    expected = np.stack([rolled(proto, sequence) for sequence in x], 1)
    np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-4)


def test_training_through_time_lowers_the_error_of_a_long_run():
    original, forgetful = streaming("keras lstm"), streaming("keras lstm")
    recurrent = next(tensor for tensor in forgetful.graph.initializer if tensor.name == "r4")
    recurrent.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(recurrent) / 4, "r4"))
    result, report = finetune(forgetful, original, sequences(), time="8s")
    assert report.training.improved
    assert rolled_error(original, result) < rolled_error(original, forgetful)
