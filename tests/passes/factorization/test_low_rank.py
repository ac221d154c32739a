import numpy as np
import pytest
from graphs import assert_same, built, calibrated, feeds, model, ops, proposed, run

from hssvd_onnx import inspect
from hssvd_onnx.analysis.layers import find_layers
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.passes.factorization import low_rank
from hssvd_onnx.passes.refit import Refit
from hssvd_onnx.passes.state import RewriteState
from hssvd_onnx.targets import Rk3588


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.integers(1, 4)), int(rng.choice([1, 1, 2, 3]))
    kernel, strides, dilations = (rng.integers(1, most, rank).tolist() for most in (5, 3, 3))
    mode = rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"])
    padding = f"pads={rng.integers(0, 3, 2 * rank).tolist()}" if mode == "NOTSET" else f'auto_pad="{mode}"'
    dilations = [1] * rank if mode.startswith("SAME") else dilations  # onnxruntime doesn't run the two together
    inputs, outputs = (groups * int(rng.integers(3, 7)) for _ in range(2))
    shape, free = (2, inputs, *rng.integers(8, 11, rank).tolist()), ",".join("?" * (rank + 2))
    text = f"""(float[{free}] x) => (float[{free}] y) {{
        y = Conv<strides={strides}, dilations={dilations}, group={groups}, {padding}>(x, w{", b" * (seed % 2)}) }}"""
    return model(text, seed=seed, w=(outputs, inputs // groups, *kernel), b=(outputs,)), feeds(8, x=shape)


def full_ranks(offer):
    return [size - 1 for size in offer._splits[0].errors.shape]


@pytest.mark.parametrize("seed", range(30))
def test_every_form_of_a_convolution_is_exact_at_full_rank(seed):
    original, samples = random_convolution(seed)
    found = calibrated(original, samples)
    offers = proposed(low_rank, found)
    assert offers
    for offer in offers:
        rewritten = built(found, offer, *full_ranks(offer))
        assert ops(rewritten) == ["Conv"] * (len(full_ranks(offer)) + 1)
        assert_same(original, rewritten, samples[0])


@pytest.mark.parametrize("seed", range(30))
def test_patches_are_what_the_convolution_multiplies(seed):
    original, (feed, *_) = random_convolution(seed)
    (layer,), _ = find_layers(load_graph(original))
    (y,) = run(original, feed)
    at = np.arange(layer.positions(y.shape))
    patches = layer.patches(feed["x"], at).reshape(len(at), layer.geometry.taps, layer.groups, -1)
    weights = layer.weight.reshape(layer.groups, layer.outputs // layer.groups, layer.geometry.taps, -1)
    rows = np.einsum("ntgc,gotc->ngo", patches, weights).reshape(len(at), -1) + (layer.bias if seed % 2 else 0)
    np.testing.assert_allclose(rows, layer.rows(y, at), atol=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_a_refit_for_int8_is_exact_at_full_rank_and_predicts_its_macs(seed):
    original, samples = random_convolution(seed)
    found = calibrated(original, samples, Rk3588("i8"))
    for form in low_rank.forms_of(found.layers[0].geometry):
        layer = found.layers[0]
        groups = list(map(low_rank.Forms, np.split(layer.weight, layer.groups), found.statistics.layers["y"].groups))
        offer = low_rank.LowRank(found, [layer], form, groups)
        offer.ranks = np.array([full_ranks(offer)])
        state = RewriteState.of(found.graph, found.sites)
        offer.build(state, 0, Refit(found, state, 0))
        assert_same(original, state.graph.to_model(), samples[0], 1e-4)
        counted = inspect(state.graph.to_model(), input_shapes={"x": samples[0]["x"].shape}).totals.macs
        assert sum(op.macs for op in offer.ops({"y": (layer.inputs, layer.outputs)})) == counted


PRODUCTS = {
    "gemm": ("y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", {"w": (6, 8), "b": (8,)}),
    "both transposed": ("t = Transpose(x) y = Gemm<transA=1, transB=1>(t, w, b)", {"w": (8, 6), "b": (1, 8)}),
    "scalar bias": ("y = Gemm(x, w, b)", {"w": (6, 8), "b": 1.5}),
    "no bias": ("y = Gemm(x, w)", {"w": (6, 8)}),
    "bias for each row": ("y = Gemm<beta=0.5>(x, w, b)", {"w": (6, 8), "b": (5, 1)}),
    "live addend": ("r = ReduceMean<axes=[1]>(x) y = Gemm<beta=3.0>(x, w, r)", {"w": (6, 8)}),
    "bias on the left": ("p = MatMul(x, w) y = Add(b, p)", {"w": (6, 8), "b": (8,)}),
    "gemm and add": ("p = Gemm(x, w, c) y = Add(p, b)", {"w": (6, 8), "b": (8,), "c": (8,)}),
    "behind nodes": (
        "c = Cast<to=1>(w) i = Identity(c) t = Transpose(i) y = MatMul(x, t)",
        {"w": np.random.default_rng(0).standard_normal((8, 6)).astype(np.float16)},
    ),
    "constant node": (
        f"w = Constant<value=float[6,8] {{{','.join(str(float(n * n % 11)) for n in range(48))}}}>() y = MatMul(x, w)",
        {},
    ),
    "shared": ("p = MatMul(x, w) r = Relu(x) q = MatMul(r, w) y = Mul(p, q)", {"w": (6, 8)}),
    "names like ours": ('["a"] p = MatMul(x, w) ["a/factor1"] y = Relu(p)', {"w": (6, 8)}),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_products_are_exact_at_full_rank(case):
    body, constants = PRODUCTS[case]
    original, samples = model(f"(float[5, 6] x) => (float[5, 8] y) {{ {body} }}", **constants), feeds(12, x=(5, 6))
    found = calibrated(original, samples)
    rewritten = built(found, proposed(low_rank, found)[0], 6)
    products = [sum(op in ("Gemm", "MatMul") for op in ops(proto)) for proto in (original, rewritten)]
    assert products[1] == products[0] + 1
    assert_same(original, rewritten, samples[0])


@pytest.mark.parametrize(
    ("op", "shape", "weight"), [("MatMul", (1, 5, 6), lambda n: (6, n)), ("Conv", (1, 6, 4, 4), lambda n: (n, 6, 1, 1))]
)
def test_siblings_compute_their_first_factor_once(op, shape, weight):
    free = ",".join("?" * len(shape))
    original = model(
        f"(float[{free}] x) => (float[{free}] a, float[{free}] b) {{ a = {op}(x, u) b = {op}(x, v) }}",
        u=weight(4),
        v=weight(7),
    )
    samples = feeds(12, x=shape)
    found = calibrated(original, samples)
    (shared,) = (offer for offer in proposed(low_rank, found) if offer.form == "shared")
    rewritten = built(found, shared, 6)
    assert ops(rewritten).count(op) == 3
    assert sum("x" in node.input for node in rewritten.graph.node) == 1
    assert_same(original, rewritten, samples[0])


@pytest.mark.parametrize(
    ("body", "constants", "reason"),
    [
        ("y = MatMul(w, x)", {"w": (3, 4)}, "on the left"),
        ("y = MatMul(x, w)", {"w": (2, 4, 4)}, "not a matrix"),
        ("y = Conv<group=4>(x, w)", {"w": (4, 1, 1, 1)}, "depthwise"),
        ("y = Conv(x, x)", {}, "computed at run time"),
        ("w = DequantizeLinear(q, s) y = MatMul(x, w)", {"q": np.ones((4, 4), np.int8), "s": 0.1}, "quantized"),
    ],
)
def test_near_misses_say_why(body, constants, reason):
    text = f"(float[1, {2 if 'not a' in reason else 4}, 4, 4] x) => (float[?, ?, ?, ?] y) {{ {body} }}"
    (layer,) = inspect(model(text, **constants)).layers
    assert reason in layer.reason
