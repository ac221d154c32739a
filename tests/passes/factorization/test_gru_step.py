import pytest
from cells import INPUTS, WIDTH, rolled_error, sequences, streaming
from graphs import assert_same, built, calibrated, feeds, ops, proposed

from hssvd_onnx import passes
from hssvd_onnx.compression.allocator import Plan
from hssvd_onnx.compression.context import make_context, read
from hssvd_onnx.compression.methods import choose_method
from hssvd_onnx.compression.preparation import prepare_search
from hssvd_onnx.compression.working import WorkingModel
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes.factorization import gru_step


@pytest.mark.parametrize("spelling", ["native gru 1", "native gru 0"])
def test_at_full_rank_one_factor_serves_every_gate_exactly(spelling):
    original, samples = streaming(spelling), feeds(100, x=(1, INPUTS), h=(1, WIDTH))
    found = calibrated(passes.fuse_gates(original), samples)
    (curve,) = proposed(gru_step, found)
    result = built(found, curve, INPUTS + WIDTH)
    assert ops(result).count("Gemm") == 4
    assert_same(original, result, samples[0], 1e-3)


@pytest.mark.parametrize("refit", [False, True])
def test_the_shared_factor_follows_a_narrowed_cell(refit):
    original, method = streaming("torch gru", silent=12), choose_method(CompressionOptions(), "size")
    context = make_context(read(original := passes.fuse_gates(original), sequences(), method), method)
    search = prepare_search(context, WorkingModel(context.original)).search
    narrowed, joint = (next(x for x in search.curves if x.form == form) for form in ("narrowed", "joint cell"))
    choices = [(x, x.ranks[:, 0].tolist().index(rank)) for x, rank in ((narrowed, 20), (joint, 44))]
    result = search.build(Plan(tuple(choices), 0, 0), refit).to_model()
    assert [20 + INPUTS, 44] in [sorted(tensor.dims) for tensor in result.graph.initializer]
    assert rolled_error(original, result) < 1e-3
