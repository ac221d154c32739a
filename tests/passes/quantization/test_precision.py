from itertools import compress, product

import numpy as np
import pytest
from graphs import evaluator_of, feeds, model

from hssvd_onnx.analysis.model import analyze
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.passes.quantization.finder import find_kernels
from hssvd_onnx.passes.quantization.precision import Noise, PrecisionChoice
from hssvd_onnx.passes.quantization.quantizer import measure_ranges
from hssvd_onnx.system.progress import silent
from hssvd_onnx.targets import Cpu, Rk3588

TEXT = """(float[1, 32, 40, 40] x) => (float[1, 32, 40, 40] y) {
    a = Conv<pads=[1,1,1,1]>(x, u) b = Relu(a) c = Conv(b, v) d = Add(b, c) e = Sin(d) f = Conv<pads=[1,1,1,1]>(e, w)
    g = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(d) h = Concat<axis=1>(f, g) y = Conv(h, z) }"""


@pytest.mark.parametrize("target", [Cpu(), Rk3588()])
@pytest.mark.parametrize("seed", range(6))
def test_the_cut_is_the_best_of_all_choices(target, seed):
    proto = model(TEXT, u=(32, 32, 3, 3), v=(32, 32, 1, 1), w=(32, 32, 3, 3), z=(32, 64, 1, 1))
    analysis = analyze(load_graph(proto), feeds(1, x=(1, 32, 40, 40))[0], target)
    kernels, rng = list(find_kernels(analysis, True)), np.random.default_rng(seed)
    tensors = sorted({name for kernel in kernels for name in (*kernel.inputs, *kernel.outputs)})
    noise = Noise({x: rng.random() ** 4 for x in kernels}, {name: rng.random() ** 4 for name in tensors})
    choice = PrecisionChoice(analysis, kernels)
    price = choice.float_time * 0.03 * (seed + 1)

    def cost(chosen):
        return choice.time(chosen) + price * noise.of(chosen)

    least = min(cost(list(compress(kernels, mask))) for mask in product([0, 1], repeat=len(kernels)))
    assert len(kernels) == 7
    assert cost(choice.at(noise, price)) == pytest.approx(least, rel=1e-3)
    assert noise.of(choice.within(noise, 0.5, 1e-3)) <= 0.5


@pytest.mark.parametrize("last", ["Relu", "Sin"])
def test_the_outputs_of_an_npu_build_have_one_type(last):
    text = f"""(float[1, 64, 80, 80] x) => (float[1, 64, 80, 80] y, float[1, 64, 80, 80] z) {{
        [shared] a = Conv<pads=[1,1,1,1]>(x, w) [left] y = Conv<pads=[1,1,1,1]>(a, u)
        [right] b = Conv<pads=[1,1,1,1]>(a, v) z = {last}(b) }}"""
    proto = model(text, **dict.fromkeys("wuv", (64, 64, 3, 3)))
    analysis = analyze(load_graph(proto), feeds(1, x=(1, 64, 80, 80))[0], Rk3588())
    choice = PrecisionChoice(analysis, list(find_kernels(analysis, True)))

    def outputs_in_int8(noise):
        return {name for kernel in choice.within(noise, 1, 1e-3) for name in kernel.outputs} & {"y", "z"}

    assert outputs_in_int8(Noise()) == ({"y", "z"} if last == "Relu" else set())
    assert outputs_in_int8(Noise(tensors={"y": 2})) == set()


def test_the_rounding_of_an_output_is_priced_at_the_drift_that_it_causes():
    """Nearly all of these scores are below one step, where a gradient would overrate the rounding."""
    text = "(float[1, 32, 20, 20] x) => (float[1, 32, 20, 20] y) { a = Conv(x, u, b) y = Sigmoid(a) }"
    proto, samples = model(text, u=(32, 32, 1, 1), b=np.full(32, -7.0)), feeds(16, x=(1, 32, 20, 20))
    analysis, evaluator = analyze(load_graph(proto), samples[0], Rk3588()), evaluator_of(proto, samples)
    ranges, _ = measure_ranges(analysis, list(find_kernels(analysis, True)), evaluator, 0, silent)
    (drift,) = evaluator.measure(lambda feed: {"y": ranges.grids["y"].round(evaluator.session(feed)["y"])})
    assert drift.drift > 0
    assert ranges.noise.tensors["y"] == pytest.approx(drift.drift / drift.limit, rel=0.2)
