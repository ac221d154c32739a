"""Models as exporters really write them: each gives a valid model with the same interface, or a clear refusal."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from graphs import assert_same, built, calibrated, decaying, error, feeds, mlp, model, ops, proposed, run
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

import hssvd_onnx
import hssvd_onnx.passes
from hssvd_onnx import BudgetError, ModelError
from hssvd_onnx.passes.factorization import low_rank

X = feeds(120, x=(1, 64))
FRESH = feeds(1, 9, x=(50, 64))[0]


def reasons(proto):
    return [layer.reason for layer in hssvd_onnx.inspect(proto).layers]


@pytest.mark.parametrize(
    ("attributes", "x", "w"),
    [
        ("ConvTranspose<strides=[2,2]>", (1, 6, 5, 4), (6, 8, 2, 2)),
        ("ConvTranspose<strides=[2,3], pads=[1,0,1,1], output_padding=[1,2]>", (2, 6, 5, 4), (6, 8, 3, 4)),
        ("ConvTranspose<strides=[4], pads=[2,2], dilations=[1]>", (1, 6, 9), (6, 8, 8)),
        ("ConvTranspose<strides=[2,2]>", (1, 6, 5, 4), (6, 8, 1, 1)),
        ("Conv<strides=[1,2,1], pads=[1,1,0,1,0,1]>", (1, 6, 5, 6, 4), (8, 6, 3, 3, 2)),
    ],
)
def test_every_form_of_a_transposed_or_3d_convolution_is_exact_at_full_rank(attributes, x, w):
    sizes = ",".join("ABCDE"[: len(x)])
    proto = model(f"(float{list(x)} x) => (float[{sizes}] y) {{ y = {attributes}(x, w, b) }}", w=w, b=(8,))
    samples = feeds(60, x=x)
    found = calibrated(proto, samples)
    (layer,), y = found.layers, run(proto, samples[0])[0]
    every = np.arange(layer.positions(y.shape))
    np.testing.assert_allclose(
        layer.patches(samples[0]["x"], every) @ layer.weight.T + layer.bias, layer.rows(y, every), atol=1e-5
    )
    for curve in proposed(low_rank, found):
        full = [size - 1 for size in curve._splits[0].errors.shape]
        rewritten = built(found, curve, *full)
        assert_same(proto, rewritten, samples[0], 1e-3)
        predicted = sum(op.macs for op in curve.ops({layer.name: (layer.inputs, layer.outputs)}))
        assert hssvd_onnx.inspect(rewritten).totals.macs == predicted


def test_a_transposed_convolution_meets_a_budget():
    rng = np.random.default_rng(0)
    proto = model(
        """(float[1, 32, 12, 12] x) => (float[1, 32, 24, 24] features) {
            a = Conv(x, v)  b = Relu(a)  features = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(b, w) }""",
        v=(64, 32, 1, 1),
        w=decaying(rng, 64, 32 * 16, 0.6).reshape(64, 32, 4, 4),
    )
    result, report = hssvd_onnx.optimize(proto, feeds(60, x=(1, 32, 12, 12)), flops=0.4)
    assert report.after.macs <= 0.4 * report.before.macs
    assert error(proto, result, feeds(1, 9, x=(1, 32, 12, 12))[0]) < 1e-3


def test_layers_in_local_functions_are_optimized():
    proto = model("(float[N, 64] x) => (float[N, 32] features) { features = mine.Block(x, w1, w2) }")
    proto.graph.initializer.extend(t for t in mlp().graph.initializer if t.name[0] == "w")
    proto.opset_import.add(domain="mine", version=1)
    text = """<domain: "mine", opset_import: ["": 17]>
        Block (x, v, w) => (y) { a = MatMul(x, v)  b = Relu(a)  y = MatMul(b, w) }"""
    proto.functions.append(onnx.parser.parse_function(text))
    result, report = hssvd_onnx.optimize(proto, X, flops=0.5)
    assert report.after.macs <= 0.5 * (64 * 128 + 128 * 32)
    assert error(proto, result, FRESH) < 0.05


def test_random_operators_stay_random_and_do_not_count_as_drift():
    proto = mlp(name="clean")
    proto.graph.node.extend(
        [helper.make_node("RandomNormalLike", ["clean"], ["noise"]), helper.make_node("Add", ["clean", "noise"], ["y"])]
    )
    proto.graph.output[0].name = "y"
    result, report = hssvd_onnx.optimize(proto, weights="fp16")
    assert "RandomNormalLike" in ops(result)
    assert report.float16_bytes_saved
    assert hssvd_onnx.verify(proto, result).passed
    assert hssvd_onnx.verify(proto, proto, X).outputs[0].drift == 0


def test_weights_in_front_of_a_rounding_stay_in_float32():
    proto = model(
        "(float[N, 64] x) => (float[N, 64] y) { a = MatMul(x, v)  b = Ceil(a)  y = MatMul(b, w) }",
        v=(64, 64),
        w=(64, 64),
    )
    result = hssvd_onnx.optimize(proto, weights="fp16").model
    assert [t.name for t in result.graph.initializer if t.data_type == TensorProto.FLOAT] == ["v"]


def test_a_model_stored_in_16_bits_stays_so():
    proto = mlp()
    for tensor in (t for t in proto.graph.initializer if t.name[0] == "w"):
        name = tensor.name
        tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(ml_dtypes.bfloat16), name + "h"))
        proto.graph.node.insert(0, helper.make_node("Cast", [name + "h"], [name], to=TensorProto.FLOAT))
    result, _ = hssvd_onnx.optimize(proto, X, flops=0.7)
    assert result.ByteSize() < proto.ByteSize()
    assert error(proto, result, FRESH) < 0.05


def test_quantized_layers_are_left_with_a_reason(tmp_path):
    onnx.save(mlp(), tmp_path / "m.onnx")
    quantize_dynamic(tmp_path / "m.onnx", tmp_path / "q.onnx")
    proto = onnx.load(tmp_path / "q.onnx")
    assert reasons(proto) == ["it is quantized"] * 2
    assert_same(proto, hssvd_onnx.optimize(proto, X, weights="fp16").model, FRESH, 0)
    with pytest.raises(BudgetError, match=r"no layer can be changed.*the least that can is 1"):
        hssvd_onnx.optimize(proto, X, flops=0.5)


def test_models_that_onnxruntime_cannot_run_say_why():
    custom = model("(float[N, 4] x) => (float[N, 4] y) { y = mine.Thing(x) }")
    custom.opset_import.add(domain="mine", version=1)
    brief = model(
        "(bfloat16[1, 4, 3, 3] x) => (bfloat16[1, 4, 3, 3] y) { y = Conv(x, w) }",
        w=np.ones((4, 4, 1, 1), ml_dtypes.bfloat16),
    )
    for proto, cause in ((custom, "custom operator"), (brief, "computes in bfloat16")):
        with pytest.raises(ModelError, match=cause):
            hssvd_onnx.optimize(proto)


def test_a_long_chain_of_constant_nodes_is_followed():
    chain = " ".join(f"w{n + 1} = Identity(w{n})" for n in range(3000))
    assert reasons(model(f"(float[N, 8] x) => (float[N, 8] y) {{ {chain} y = MatMul(x, w3000) }}", w0=(8, 8))) == [""]


def saved_apart(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(mlp(), folder / "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=0)
    proto = onnx.load(folder / "m.onnx", load_external_data=False)
    for entry in (e for t in proto.graph.initializer for e in t.external_data if e.key == "location"):
        entry.value = location
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def test_external_data_is_read_and_counted(tmp_path):
    result, report = hssvd_onnx.optimize(saved_apart(tmp_path))
    assert_same(mlp(), result, FRESH)
    assert report.before.bytes == sum(file.stat().st_size for file in tmp_path.iterdir())


@pytest.mark.parametrize("location", ["../weights.bin", "{}/weights.bin", "link.bin", "missing.bin"])
def test_external_data_is_read_only_from_the_models_folder(tmp_path, location):
    saved_apart(tmp_path)
    path = saved_apart(tmp_path / "inner", location.format(tmp_path))
    (path.parent / "link.bin").symlink_to(tmp_path / "weights.bin")
    with pytest.raises(ModelError, match="must be in its folder"):
        hssvd_onnx.optimize(path)


def test_a_model_too_large_for_one_file_is_written_with_its_data(cli, monkeypatch, tmp_path):
    onnx.save(mlp(), "m.onnx")
    monkeypatch.setattr("hssvd_onnx.graph.io._PROTOBUF_LIMIT", 1000)
    for _ in range(2):
        assert cli("optimize", "m.onnx", "-o", "out.onnx", "--weights", "keep")[0] == 0
    assert (tmp_path / "out.onnx.data").stat().st_size == 4 * (64 * 128 + 128 * 32)
    assert_same(mlp(), onnx.load("out.onnx"), FRESH)


def test_models_past_a_limit_are_refused():
    huge = mlp()
    huge.graph.initializer[0].dims[:] = [10**6, 10**6]
    body = "y0 = Relu(x)"
    for n in range(25):
        otherwise = f"e{n} () => (float[1] z{n}) {{ z{n} = Neg(x) }}"
        body = f"y{n + 1} = If(c) <then_branch = t{n} () => (float[1] y{n}) {{ {body} }}, else_branch = {otherwise}>"
    deep = model(f"(float[1] x, bool c) => (float[1] y25) {{ {body} }}")
    for proto, what in ((huge, "parameters, and the limit"), (deep, "25 levels of subgraphs")):
        with pytest.raises(ModelError, match=what):
            hssvd_onnx.optimize(proto)


def test_a_size_that_is_declared_free_but_is_not_is_found():
    proto = model(
        "(float[N, 3, H, W] x) => (float[N, 4, W] y) { a = Conv<strides=[48,1]>(x, w)  y = Squeeze(a, rows) }",
        w=(4, 3, 48, 1),
        rows=[2],
    )
    assert hssvd_onnx.inspect(proto).input_shapes["x"][2] == 48


def test_a_small_sensitive_weight_stays_in_float32_while_the_large_one_is_halved():
    rng = np.random.default_rng(0)
    common = 30 * rng.standard_normal((16, 16))
    proto = model(
        "(float[N, 16] x) => (float[N, 512] y) { xx = Concat<axis=1>(x, x)  a = MatMul(xx, v)  y = MatMul(a, w) }",
        v=np.vstack([common, rng.standard_normal((16, 16)) - common]),
        w=(16, 512),
    )
    result = hssvd_onnx.optimize(proto, feeds(40, x=(1, 16)), flops=1, weights="fp16").model
    assert {t.dims[1]: t.data_type for t in result.graph.initializer} == {
        16: TensorProto.FLOAT,
        512: TensorProto.FLOAT16,
    }


def test_layers_that_decide_later_shapes_are_left_alone():
    rng = np.random.default_rng(0)
    proto = model(
        """(float[1, 64] x) => (float[T, 64] features) {
            [durations] a = MatMul(x, v)  b = Abs(a)  c = ReduceSum(b, last)  d = Ceil(c)  n = Cast<to=7>(d)
            s = Concat<axis=1>(n, one)  shape = Reshape(s, last)  rows = Expand(x, shape)
            [decoder] features = MatMul(rows, w) }""",
        v=2 * decaying(rng, 64, 64),
        w=decaying(rng, 64, 64),
        last=[-1],
        one=[[1]],
    )
    result, report = hssvd_onnx.optimize(proto, X, size=0.75)
    assert {layer.name: layer.reason for layer in report.layers} == {
        "decoder": "",
        "durations": "later shapes depend on its values",
    }
    assert all(error(proto, result, feed) < 0.05 for feed in feeds(20, 9, x=(1, 64)))


def test_the_reported_sizes_are_those_of_the_files():
    result, report = hssvd_onnx.optimize(mlp(), weights="fp16")
    assert (report.before.bytes, report.after.bytes) == (mlp().ByteSize(), result.ByteSize())


@pytest.mark.parametrize(
    ("body", "macs"),
    [
        ("y = Attention<q_num_heads=4, kv_num_heads=4>(x, m, m)", 2 * 10 * 6 * 16),
        ("y = com.microsoft.MultiHeadAttention<num_heads=4>(x, m, m)", 2 * 10 * 6 * 16),
        ("y = com.microsoft.Attention<num_heads=4>(x, w, b)", 10 * 16 * 48 + 2 * 10 * 10 * 16),
        ('y = Einsum<equation="...ic,...jc->...ij">(x, m)', 10 * 6 * 16),
    ],
)
def test_the_products_inside_an_operator_are_counted(body, macs):
    text = f"(float[1, 10, 16] x, float[1, 6, 16] m) => (float[1, 10, ?] y) {{ {body} }}"
    proto = model(text, 23, w=(16, 48), b=(48,))
    proto.opset_import.add(domain="com.microsoft", version=1)
    assert hssvd_onnx.inspect(proto).totals.macs == macs


@pytest.mark.parametrize("target", ["cpu", "rk3588"])
def test_folding_batch_normalization_is_not_claimed_as_a_gain(target):
    proto = model(
        """(float[1, 32, 20, 20] x) => (float[1, 32, 20, 20] y) {
            h = Conv(x, w)  n = BatchNormalization(h, one, b, b, one)  s = Add(n, x)  y = Relu(s) }""",
        **{"w": (32, 32, 1, 1), "one": np.ones(32), "b": (32,)},
    )
    folded = hssvd_onnx.passes.fold_batch_normalization(proto)
    before, after = (hssvd_onnx.inspect(x, target=target).totals for x in (proto, folded))
    assert "BatchNormalization" not in ops(folded)
    assert (before.time_us, before.cycles) == (after.time_us, after.cycles)


@pytest.mark.parametrize(
    "weight", ["w = Add(u, v)", "w = Sub(u, v)", "w = Div(u, two)", "d = MatMul(a, b) w = Add(u, d)"]
)
def test_a_weight_made_of_constants_is_a_layer(weight):
    u, v = (decaying(np.random.default_rng(seed), 64, 64) for seed in (0, 1))
    text = f"(float[N, 64] x) => (float[N, 64] y) {{ {weight} y = MatMul(x, w) }}"
    proto = model(text, u=u, v=v, two=2.0, a=(64, 2), b=(2, 64))
    result, report = hssvd_onnx.optimize(proto, X, method="balf", flops=0.8)
    assert report.after.macs <= 0.8 * 64 * 64
    assert error(proto, result, FRESH) < 0.01
