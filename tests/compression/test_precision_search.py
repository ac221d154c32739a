import numpy as np
from graphs import feeds, model

from hssvd_onnx.compression import precision_search
from hssvd_onnx.compression.context import make_context, read
from hssvd_onnx.compression.methods import choose_method
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes.quantization.finder import find_kernels


def test_a_model_over_the_limit_gives_up_the_cheap_layer_that_takes_it_there(monkeypatch):
    """One loud channel ruins the input of a layer that has little of the time."""
    monkeypatch.setattr(precision_search, "_NEARLY", np.inf)
    rng, loud = np.random.default_rng(0), np.where(np.arange(64) == 0, 3000.0, 1.0)
    text = """(float[1, 64, 512] x) => (float[1, 64, 32] features) {
        [wide] a = MatMul(x, u) b = Tanh(a) [narrow] c = MatMul(b, v)
        d = Mul(c, loud) [last] features = MatMul(d, w) }"""
    proto = model(text, u=(512, 1024), v=(1024, 64), loud=loud, w=rng.standard_normal((64, 32)) / loud[:, None])
    method = choose_method(CompressionOptions(dtype="i8"), None)
    context = make_context(read(proto, feeds(40, x=(1, 64, 512)), method), method)
    kernels = list(find_kernels(context.original, True))
    search = precision_search.PrecisionSearch(context, WorkingModel(context.original), kernels)
    over = search.build(kernels, is_tight=False)
    mended = search.mended(over)
    assert over.limit_ratio > 1 >= mended.limit_ratio
    assert [kernel.name for kernel in mended.kernels if kernel.site] == ["wide", "narrow"]
