import numpy as np
import pytest
from graphs import assert_same, feeds, model, run

from hssvd_onnx.passes.quantization.equalization import EqualizeChannels

LOUD = np.where(np.arange(16) < 2, 50.0, 1.0)
RNG = np.random.default_rng(0)
CONV = """(float[1, 16, 6, 6] x) => (float[1, 16, ?, ?] y) {{
    a = Conv(x, u) b = {}(a) [reader] y = Conv<group={}>(b, w) }}"""


def spread(proto, samples):
    """The loudest channel that the layer reads over the median one."""
    reader = next(node for node in proto.graph.node if node.name == "reader")
    probe = type(proto)()
    probe.CopyFrom(proto)
    probe.graph.output.add(name=reader.input[0])
    values = np.concatenate([run(probe, feed)[-1] for feed in samples])
    peaks = np.abs(np.moveaxis(values, 1 if reader.op_type == "Conv" else -1, 0)).reshape(16, -1).max(1)
    return peaks.max() / np.median(peaks)


def convolutions(activation, groups):
    loud = RNG.standard_normal((16, 16, 1, 1)) * LOUD[:, None, None, None]
    return model(CONV.format(activation, groups), u=loud, w=(16, 16 // groups, 3, 3)), (1, 16, 6, 6)


def normalized():
    text = """(float[1, 5, 16] x) => (float[1, 5, 16] y) {
        n = LayerNormalization(x, gain, shift) [reader] p = MatMul(n, w) y = Add(n, p) }"""
    return model(text, gain=LOUD, shift=(16,), w=(16, 16)), (1, 5, 16)


@pytest.mark.parametrize(("original", "shape"), [convolutions("Relu", 1), convolutions("LeakyRelu", 16), normalized()])
def test_channels_become_alike_and_outputs_stay(original, shape):
    samples = feeds(8, x=shape)
    result = EqualizeChannels(samples).run(original)
    assert result.changed == ["reader"]
    assert_same(original, result.model, feeds(1, 2, x=shape)[0])
    assert spread(result.model, samples) < spread(original, samples) / 5


def test_no_scale_passes_an_activation_that_would_change_with_it():
    original, shape = convolutions("HardSwish", 1)
    result = EqualizeChannels(feeds(8, x=shape)).run(original)
    assert (result.changed, result.undone) == ([], [])
