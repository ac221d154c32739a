import numpy as np
from graphs import SAMPLES

from hssvd_onnx import optimize, verify
from hssvd_onnx.compression import budgets, stages
from hssvd_onnx.compression.context import make_context, read
from hssvd_onnx.compression.methods import choose_method
from hssvd_onnx.compression.preparation import prepare_search
from hssvd_onnx.options import CompressionOptions

CNN, IMAGES = SAMPLES / "cnn.onnx", np.load(SAMPLES / "calibration.npz")["images"][:200]


def test_a_second_lossy_stage_is_fitted_to_the_original_and_judged_against_it():
    method = choose_method(CompressionOptions(), "flops")
    context = make_context(read(CNN, IMAGES, method), method)
    models = [stages.WorkingModel(context.original)]
    for share in (0.12, 0.1):
        exact = stages.rewrite_exactly(context, models[-1])
        models.append(stages.compress(context, exact, prepare_search(context, exact), share))
    spent = [budgets.spent("flops", model.analysis, context.original.target) for model in models]
    assert 0.09 < spent[2] / spent[0] <= 0.1
    assert not models[2].notes
    drifts = stages.store(context, models[2]).verdict.drifts
    assert drifts == verify(CNN, models[2].analysis.graph.to_model(), IMAGES).outputs
    assert models[2].teacher is models[1].teacher


def test_a_stage_makes_up_for_an_earlier_ones_loss():
    """The first stage is crude. Optimizing its saved result can only imitate that, and a later stage does better.

    Layers on a smaller map have nothing in the original to be fitted to, so the resolution stays.
    """
    options = CompressionOptions(method="balf"), CompressionOptions(without=["resolution"])
    crude, careful = (choose_method(each, "flops") for each in options)
    reference = read(CNN, IMAGES, careful)
    model = stages.WorkingModel(make_context(reference, crude).original)
    for method, share in ((crude, 0.25), (careful, 0.2)):
        context, first = make_context(reference, method), model
        model = stages.compress(context, model, prepare_search(context, model), share)
    again = optimize(first.analysis.graph.to_model(), IMAGES, flops=0.8, without=["resolution"]).model
    assert context.gate(model.analysis.graph).drifts[0].drift < 0.7 * verify(CNN, again, IMAGES).outputs[0].drift
