from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest
import torch
from graphs import assert_same, calibrated, context_of, error, ops, probed, proposed, reasons, run, smooth_pictures, vit

from hssvd_onnx import finetune, optimize, passes
from hssvd_onnx.analysis.tokens import find_cuts, token_region
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.options import AXES
from hssvd_onnx.passes.restructuring.base import edited
from hssvd_onnx.passes.restructuring.token_merge import merge_tokens


def merged(original, counts, side=24):
    analysis = context_of(original, smooth_pictures(4, side)).original
    return edited(analysis, [partial(merge_tokens, token_region(analysis, find_cuts(analysis)), counts)])


def without_places(original):
    (places,) = (x for x in original.graph.initializer if x.name == "places")
    places.raw_data = bytes(len(places.raw_data))
    return original


def batch_of(samples):
    return {"images": np.concatenate([x["images"] for x in samples])}


@pytest.mark.parametrize("readout", ["first", "mean", "both"])
def test_equal_tokens_merge_without_changing_the_output(readout):
    """One colour fills 12 patches and another 24, so the result is right only if sizes weigh attention and the mean."""
    original, colours = without_places(vit(readout)), np.random.default_rng(0).standard_normal((3, 3, 2, 1), np.float32)
    feed = {"images": colours.repeat([8, 16], 2).repeat(24, 3)}
    assert_same(original, merged(original, [22, 14, 10]).to_model(), feed, 1e-4)


def test_a_merge_is_the_one_that_the_rule_describes():
    original, (feed,) = vit("first", blocks=2), smooth_pictures(1)
    graph = merged(original, [27, 27])
    (stream,) = (node.inputs[0] for node in graph.nodes if node.output == "b0")
    values = Session(graph, ["y0", "e0", stream])(feed)
    x, attention = values["y0"][0], values["e0"][0, :, 0].sum(0)
    unit, sources, destinations = x / np.linalg.norm(x, axis=1, keepdims=True), range(2, 37, 2), range(1, 37, 2)
    partner = {s: max(destinations, key=lambda d: unit[s] @ unit[d]) for s in sources}
    ranked = sorted(sources, key=lambda s: -np.sqrt(attention[s]) * (1 - unit[s] @ unit[partner[s]]))
    parts = [x[[d, *(s for s in ranked[8:] if partner[s] == d)]] for d in destinations]
    lengths = [(np.linalg.norm(part, axis=1).mean() + 1e-4, np.linalg.norm(part.mean(0)) + 1e-4) for part in parts]
    means = [part.mean(0) * wanted / own for part, (wanted, own) in zip(parts, lengths, strict=True)]
    np.testing.assert_allclose(values[stream][0], [x[0], *means, *x[ranked[:8]]], atol=1e-5)


class Encoder(torch.nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        layer = partial(torch.nn.TransformerEncoderLayer, 16, 2, 32, 0, batch_first=batch_first)
        self.patches, self.blocks = torch.nn.Conv2d(3, 16, 4, 4), torch.nn.Sequential(layer(), layer(), layer())
        self.order, self.axis = ((0, 2, 1), 1) if batch_first else ((2, 0, 1), 0)

    def forward(self, x):
        return self.blocks(self.patches(x).flatten(2).permute(self.order)).mean(self.axis)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("batch_first", "opset"), [(True, 14), (False, 18)])
def test_pytorchs_own_encoder_merges_in_either_layout_and_at_any_batch(tmp_path, batch_first, opset):
    torch.manual_seed(0)
    names = {"input_names": ["images"], "output_names": ["y"], "dynamic_axes": {"images": [0], "y": [0]}}
    example = (torch.zeros(2, 3, 24, 24),)
    torch.onnx.export(Encoder(batch_first), example, tmp_path / "m.onnx", opset_version=opset, dynamo=False, **names)
    original, colours = (
        onnx.load(tmp_path / "m.onnx"),
        np.random.default_rng(0).standard_normal((3, 3, 2, 1), np.float32),
    )
    assert not reasons(passes.merge_tokens, probed(original, smooth_pictures(20)))
    result = merged(original, [22, 14, 10]).to_model()
    assert ops(result).count("TopK") == 6
    assert_same(original, result, {"images": colours.repeat([8, 16], 2).repeat(24, 3)}, 1e-4)


def test_tokens_stay_where_the_output_depends_on_their_places_or_their_number_is_free():
    assert "where each one is" in reasons(passes.merge_tokens, probed(vit("weighted"), smooth_pictures(20)))[0]
    free = vit()
    free.graph.input[0].type.tensor_type.shape.dim[2].dim_param = "height"
    assert reasons(passes.merge_tokens, probed(free, smooth_pictures(20))) == ["the number of tokens isn't fixed"]


def test_schedules_save_more_as_they_drift_more_and_the_npu_is_offered_none_that_is_slower():
    original, samples = vit("mean", side=48, width=64), smooth_pictures(24, 48)
    changes = proposed(passes.merge_tokens, probed(original, samples))
    assert len(changes) > 3
    assert changes[-1].saving > 0.4
    assert changes[0].drift < changes[-1].drift
    assert not proposed(passes.merge_tokens, probed(vit(), smooth_pictures(24), "latency", target="rk3588"))


def test_a_merged_model_is_refitted_on_the_same_tokens_and_keeps_its_gradients():
    original, samples = vit("mean", side=48, width=64), smooth_pictures(40, 48)
    alone = passes.merge_tokens.run(original, samples, flops=0.85)
    assert alone.changed
    result, report = optimize(alone.model, samples, flops=0.85, method="narrow")
    assert not any("gradients" in note for note in report.notes)
    fresh = batch_of(smooth_pictures(20, 48, seed=1))
    assert error(original, result, fresh) < 0.02
    np.testing.assert_allclose(run(result, fresh)[0][:1], run(result, {"images": fresh["images"][:1]})[0], atol=1e-4)


def test_a_teacher_that_merges_tokens_is_made_to_merge_the_same_ones():
    """A small change picks other tokens. A layer that is fitted to the wrong rows shrinks towards their mean."""
    teacher, samples = merged(vit(), [28, 20, 14]), smooth_pictures(64, detail=12)
    student = teacher.copy()
    student.tensors["down0"] = 1.5 * student.tensors["down0"]
    found = calibrated(student.to_model(), samples)
    found = replace(found, teacher=found.of(teacher))
    (layer,) = (x for x in found.layers if x.output == "v2")
    (regression,) = passes.Refit(found, passes.RewriteState.of(found.graph, found.sites), 0).regressions([layer])
    weight, _ = regression.refine(layer.weight)
    assert np.vdot(weight, layer.weight) / np.vdot(layer.weight, layer.weight) > 0.97


def test_a_merged_model_runs_in_pytorch_and_is_stored_in_float16_and_quantized(monkeypatch):
    monkeypatch.setattr("hssvd_onnx.compression.quantization.own_share", lambda *_: 0.5)
    original, samples = vit("both", width=64), smooth_pictures(40)
    smaller = merged(original, [28, 20, 12]).to_model()
    training = finetune(smaller, original, samples, time=1).report.training
    assert not training.barriers
    assert (
        len(optimize(smaller, samples, without=AXES, weights="fp16").model.SerializeToString())
        < 0.6 * smaller.ByteSize()
    )
    assert "MatMulInteger" in ops(passes.quantize(smaller, samples, max_drift=1))
