import numpy as np
import onnx
import pytest
from graphs import SAMPLES, accuracy, assert_same, decaying, error, feeds, mlp, model, ops, run

import hssvd_onnx
from hssvd_onnx import UsageError, linalg
from hssvd_onnx.analysis.layers import find_layers
from hssvd_onnx.graph.io import load_graph

CNN, DATA = SAMPLES / "cnn.onnx", np.load(SAMPLES / "calibration.npz")["images"][:160]


def linear(weight, opset=17, tokens=""):
    rows, columns = weight.shape
    text = f"(float[N, {tokens}{rows}] x) => (float[N, {tokens}{columns}] features) {{ features = MatMul(x, w) }}"
    return model(text, opset, w=weight)


def matrix_of(proto, rows):
    return run(proto, {"x": np.eye(rows, dtype=np.float32)})[0]


def forms(report):
    return [layer.form for layer in report.layers]


@pytest.mark.parametrize("opset", [9, 17])
@pytest.mark.parametrize("shape", [(256, 144), (97, 131)])
def test_hssvd_stores_algorithm_1s_factors(shape, opset):
    weight = decaying(np.random.default_rng(0), *shape, 0.9)
    result, report = hssvd_onnx.optimize(linear(weight, opset), method="hssvd", ranks=(12, 3, 2))
    expected = linalg.hssvd(weight, (12, 3, 2))
    onnx.checker.check_model(result, full_check=True)
    np.testing.assert_allclose(matrix_of(result, shape[0]), expected.matrix(), atol=1e-4)
    assert sum(np.prod(t.dims) for t in result.graph.initializer if len(t.dims) == 3) == expected.parameters
    assert report.after.macs == 12 * sum(shape)
    assert {"accuracy was not checked", "second-level factors shr"} <= {note[:24] for note in report.notes}


def test_an_npu_counts_the_parameters_that_its_compiler_rebuilds():
    proto = linear(decaying(np.random.default_rng(0), 256, 144))
    _, report = hssvd_onnx.optimize(proto, method="hssvd", ranks=(16, 3, 2), target="rk3588")
    assert report.after.parameters >= 16 * (256 + 144)


@pytest.mark.parametrize("mse", [1e-4, 1e-5])
def test_mse_bounds_the_error_of_the_weight_even_with_data(mse):
    weight = decaying(np.random.default_rng(0), 96, 64)
    result, _ = hssvd_onnx.optimize(linear(weight), feeds(40, x=(1, 96)), method="hssvd", mse=mse)
    assert mse / 10 < np.square(matrix_of(result, 96) - weight).mean() <= mse


def test_the_savings_in_macs_are_equations_20_and_26():
    steps, inputs, hidden, rank = 6, 40, 48, 8
    cell = model(
        f"""(float[{steps}, 1, {inputs}] x) => (float[{steps}, 1, 1, {hidden}] y) {{
            y = LSTM<hidden_size={hidden}>(x, w, r) }}""",
        w=(1, 4 * hidden, inputs),
        r=(1, 4 * hidden, hidden),
    )
    _, report = hssvd_onnx.optimize(cell, method="hssvd", ranks=(rank, 2, 2))
    assert report.before.macs / report.after.macs == pytest.approx(
        4 * hidden * (inputs + hidden) / (rank * (inputs + 5 * hidden))
    )
    b, m, n = 16, 64, 64
    attention = model(
        f"""(float[1, {b}, {m}] x) => (float[1, {b}, {n}] features) {{
            q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
            kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)  p = Softmax(s)  features = MatMul(p, v) }}""",
        **dict.fromkeys(("wq", "wk", "wv"), (m, n)),
    )
    joined, _ = hssvd_onnx.optimize(attention, method="hssvd", ranks=(rank, 99, 99))
    folded = hssvd_onnx.passes.fold_query_key(joined)
    assert_same(joined, folded, feeds(1, x=(1, b, m))[0], 1e-4)
    before, after = (hssvd_onnx.inspect(x).totals.macs for x in (attention, folded))
    assert before / after == pytest.approx(
        (3 * b * m * n + 2 * b * b * n) / (b * (m + n + rank) * rank + b * b * (n + rank))
    )


def test_kcpstack_has_the_papers_defaults_and_layers():
    result, report = hssvd_onnx.optimize(CNN, method="kcpstack")
    assert forms(report) == ["whole", *["kcpstack"] * 4, "whole"]
    assert [layer.ranks[:2] for layer in report.layers[1:5]] == [[32, 8], [32, 8], [64, 8], [64, 8]]
    assert report.layers[2].macs_after / report.layers[2].macs_before == pytest.approx(5 / 9)
    assert ops(result).count("Conv") == 9


def test_a_shortcut_carries_the_identity():
    rng = np.random.default_rng(0)
    kernel = np.einsum("o,ihw->oihw", rng.standard_normal(16), rng.standard_normal((16, 3, 3))) / 20
    kernel[:, :, 1, 1] += np.eye(16)
    proto = model(
        """(float[1, 3, 8, 8] x) => (float[1, 4, 8, 8] y) {
            a = Conv(x, first)  b = Conv<pads=[1,1,1,1]>(a, w)  c = Relu(b)  y = Conv(c, last) }""",
        first=(16, 3, 1, 1),
        w=kernel,
        last=(4, 16, 1, 1),
    )
    feed = feeds(1, x=(1, 3, 8, 8))[0]
    with_shortcut, without = (
        hssvd_onnx.optimize(proto, method="kcpstack", ranks=(1, 99, 99), shortcut=x).model for x in (True, False)
    )
    assert_same(proto, with_shortcut, feed, 1e-4)
    assert error(proto, without, feed) > 0.01
    assert list(hssvd_onnx.optimize(proto, method="kcpstack", shortcut=True).report.exact) == ["add_shortcuts"]


def test_tucker_takes_its_ranks_from_both_sides_of_a_boundary():
    rng = np.random.default_rng(0)
    bases = [np.linalg.qr(rng.standard_normal((32, rank)))[0] for rank in (4, 8, 12)]

    def kernel(inputs, outputs):
        core = rng.standard_normal((outputs.shape[1], inputs.shape[1], 3, 3))
        return np.einsum("or,rshw,is->oihw", outputs, core, inputs) + 0.01 * rng.standard_normal((32, 32, 3, 3))

    proto = model(
        "(float[1, 32, 8, 8] x) => (float[1, 32, 4, 4] y) { a = Conv(x, v)  b = Relu(a)  y = Conv(b, w) }",
        v=kernel(*bases[:2]),
        w=kernel(*bases[1:]),
    )
    result, report = hssvd_onnx.optimize(proto, method="tucker")
    assert [layer.ranks for layer in report.layers] == [[4, 8], [8, 12]]
    assert error(proto, result, feeds(1, x=(1, 32, 8, 8))[0]) < 0.02


def test_tucker_pca_keeps_the_depth_and_needs_training():
    with pytest.raises(UsageError, match="needs --finetune"):
        hssvd_onnx.optimize(CNN, DATA, method="tucker-pca", size=0.5)
    result, report = hssvd_onnx.optimize(CNN, DATA, method="tucker-pca", size=0.5, finetune="2s")
    assert ops(result) == ops(onnx.load(CNN))
    assert report.after.parameters <= report.before.parameters / 2
    assert accuracy(result) > 85


def planted_train(rng, rows, columns, rank):
    bonds = [1, rank, rank, 1]
    return linalg.train_matrix([rng.standard_normal((bonds[k], rows[k], columns[k], bonds[k + 1])) for k in range(3)])


@pytest.mark.parametrize("opset", [9, 17])
def test_a_tensor_train_layer_computes_its_matrix(opset):
    proto = linear(planted_train(np.random.default_rng(0), (6, 5, 4), (4, 4, 6), 3).T, opset, "T, ")
    result, report = hssvd_onnx.optimize(proto, method="htt", alpha=0, ranks=(3, 3))
    assert forms(report) == ["htt"]
    assert "Einsum" not in ops(result)
    assert_same(proto, result, feeds(1, x=(2, 7, 96))[0], 1e-4)


def test_a_tensor_train_table_looks_rows_up_by_their_digits():
    table = planted_train(np.random.default_rng(0), (4, 4, 4), (10, 10, 10), 3).T
    proto = model("(int64[N, T] ids) => (float[N, T, 64] features) { features = Gather(t, ids) }", t=table)
    result, report = hssvd_onnx.optimize(proto, method="htt", alpha=0, ranks=(3, 3))
    assert report.after.parameters < 1000
    assert_same(proto, result, {"ids": np.array([[0, 999, -1], [123, 450, 7]])}, 1e-4)


def test_the_most_sensitive_columns_stay_dense():
    rng = np.random.default_rng(0)
    weight, loud = rng.standard_normal((64, 64)), rng.permutation(64)[:16]
    weight[:, loud] *= 10
    result, _ = hssvd_onnx.optimize(
        linear(weight), feeds(200, x=(1, 64)), method="htt", ranks=(4, 4), output_kinds={"features": "features"}
    )
    errors = np.abs(matrix_of(result, 64) - weight).max(0)
    assert set(np.flatnonzero(errors < 1e-2)) == set(loud)


def test_auto_finds_each_kind_of_structure():
    rng = np.random.default_rng(0)
    folded = sum(np.outer(*(np.kron(*rng.standard_normal((2, 16))) for _ in "ab")) for _ in range(6))
    for weight, form in ((planted_train(rng, (8, 8, 8), (8, 8, 8), 2).T, "htt"), (folded, "hssvd")):
        size = len(weight)
        weight = weight + 0.01 * rng.standard_normal(weight.shape)
        result, report = hssvd_onnx.optimize(linear(weight), feeds(300, x=(1, size)), size=0.02)
        assert forms(report) == [form]
        assert error(linear(weight), result, feeds(1, 5, x=(9, size))[0]) < 0.1


@pytest.mark.parametrize("data", [None, DATA], ids=["weights alone", "data"])
@pytest.mark.parametrize(
    ("name", "method", "budget"),
    [
        ("cnn", "hssvd", "flops"),
        ("cnn", "kcpstack", "size"),
        ("cnn", "tucker", "flops"),
        ("lstm", "hssvd", "size"),
        ("transformer", "hssvd", "size"),
        ("transformer", "htt", "size"),
    ],
)
def test_each_method_meets_a_budget(name, method, budget, data):
    result, report = hssvd_onnx.optimize(SAMPLES / f"{name}.onnx", data, method=method, **{budget: 0.6})
    before, after = (x.macs if budget == "flops" else x.parameters for x in (report.before, report.after))
    assert 0.3 < after / before <= 0.6
    assert accuracy(result) > (50 if data is None else 80)
    assert any("not checked" in note for note in report.notes) == (data is None)


def test_rebuilt_weights_are_halved_and_then_left_alone():
    once, _ = hssvd_onnx.optimize(CNN, method="kcpstack", weights="fp16")
    assert {t.data_type for t in once.graph.initializer if len(t.dims) == 3} == {onnx.TensorProto.FLOAT16}
    assert "rebuilt" in find_layers(load_graph(once))[1][0].reason
    assert hssvd_onnx.optimize(once, DATA, flops=0.95).model.ByteSize() < 1.05 * once.ByteSize()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": (4, 2, 2)}, "--ranks needs --method"),
        ({"method": "hssvd", "ranks": (4, 0, 2)}, "whole numbers above 0"),
        ({"method": "hssvd", "ranks": (4, 2, 2), "size": 0.5}, "chooses the first rank"),
        ({"method": "hssvd", "mse": 0}, "above 0"),
        ({"method": "hssvd"}, "without --calib"),
        ({"method": "htt", "alpha": 1, "size": 0.5}, "--alpha is the share"),
    ],
)
def test_options_that_contradict_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        hssvd_onnx.optimize(mlp(), **options)
