import numpy as np
import onnx
import pytest
from graphs import assert_same, detector, feeds, mlp, model, run
from onnx import helper
from scipy.special import expit

from hssvd_onnx import UsageError, inspect, optimize
from hssvd_onnx.analysis.layers import find_layers
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.resizing import hide_resize, resized
from hssvd_onnx.graph.runtime import Session, describe


def test_metadata_and_dynamic_axes_survive_a_lossy_rewrite():
    original = onnx.shape_inference.infer_shapes(mlp())
    original.doc_string, original.domain, original.model_version, original.producer_name = "doc", "org.x", 7, "maker"
    original.graph.doc_string, original.graph.node[0].doc_string = "graph", "node"
    helper.set_model_props(original, {"names": "{0: 'cat'}"})
    for part in (original.graph, original.graph.node[0], original.graph.input[0]):
        part.metadata_props.add(key="origin", value="here")
    result = optimize(original, feeds(80, x=(1, 64)), size=0.5).model
    onnx.checker.check_model(result, full_check=True)
    for field in ("doc_string", "domain", "model_version", "producer_name", "metadata_props", "opset_import"):
        assert getattr(result, field) == getattr(original, field)
    for field in ("name", "doc_string", "metadata_props", "input", "output"):
        assert getattr(result.graph, field) == getattr(original.graph, field)
    (node,) = (node for node in result.graph.node if node.name == "first")
    assert (node.doc_string, node.metadata_props) == ("node", original.graph.node[0].metadata_props)
    assert run(result, feeds(1, x=(7, 64))[0])[0].shape == (7, 32)


def test_ir_3_models_list_their_weights_as_inputs():
    original = mlp()
    original.ir_version, original.opset_import[0].version = 3, 9
    original.graph.input.extend(helper.make_tensor_value_info(t.name, 1, t.dims) for t in original.graph.initializer)
    result, report = optimize(original, feeds(80, x=(1, 64)), size=0.5, weights="fp16")
    onnx.checker.check_model(result, full_check=True)
    assert [value.name for value in result.graph.input] == ["x"]
    assert report.outputs[0].drift < 0.02


def test_subgraphs_keep_reading_outer_weights_which_are_not_copied():
    original = model(
        """(float[2, 32] x, bool c) => (float[2, 32] y) {
            h = MatMul(x, w)
            y = If(c) <then_branch = a () => (float[2, 32] p) { [inner] p = MatMul(h, w) },
                       else_branch = b () => (float[2, 32] q) { q = Neg(h) }> }""",
        w=(32, 32),
    )
    result, report = optimize(original)
    assert report.after.parameters == 32 * 32
    assert [layer.reason for layer in report.layers if layer.name == "inner"] == [
        "no lossy rewrite was needed or allowed"
    ]
    assert_same(original, result, feeds(1, x=(2, 32))[0] | {"c": np.array(True)}, 0)


def test_an_untouched_graph_keeps_its_order():
    original = detector(3)
    assert list(load_graph(original).to_model().graph.node) == list(original.graph.node)


@pytest.mark.parametrize("classes", [1, 64, 80])
def test_a_raw_head_has_the_model_zoos_nine_outputs(classes):
    original, (feed,) = detector(classes), feeds(1, images=(1, 3, 64, 64))
    raw = optimize(original, head="raw").model
    onnx.checker.check_model(raw, full_check=True)
    outputs = run(raw, feed)
    assert [x.shape for x in outputs] == [(1, n, side, side) for side in (8, 4, 2) for n in (64, classes, 1)]
    scores = np.concatenate([x.reshape(1, classes, -1) for x in outputs[1::3]], 2)
    np.testing.assert_allclose(scores, run(original, feed)[0][:, 4:], atol=1e-6)
    np.testing.assert_allclose(outputs[2], outputs[1].sum(1, keepdims=True).clip(0, 1), atol=1e-6)


def test_a_yolov5_head_ends_in_a_sigmoid_for_each_scale():
    original = model(
        """(float[1, 3, 8, 8] x) => (float[1, 18, 80] y) {
            f = Conv<strides=[2,2]>(x, d) small = Conv(f, v) large = Conv(x, w)
            a = Reshape(small, rows) b = Reshape(large, rows) y = Concat<axis=2>(b, a) }""",
        **{"d": (3, 3, 2, 2), "v": (18, 3, 1, 1), "w": (18, 3, 1, 1), "rows": [1, 18, -1]},
    )
    (feed,) = feeds(1, x=(1, 3, 8, 8))
    large, small = run(optimize(original, head="raw").model, feed)
    joined = np.concatenate([large.reshape(1, 18, 64), small.reshape(1, 18, 16)], 2)
    np.testing.assert_allclose(joined, expit(run(original, feed)[0]), atol=1e-6)


def test_outputs_cut_the_graph_in_the_order_given():
    result = optimize(mlp(), outputs=["a", "h"]).model
    assert [value.name for value in result.graph.output] == ["a", "h"]
    assert [layer.name for layer in inspect(result).layers] == ["first"]
    assert result.graph.output[0].type.tensor_type.shape.dim[0].dim_param == "N"
    for options in ({"outputs": ["nothing"]}, {"head": "raw"}):
        with pytest.raises(UsageError, match="--outputs"):
            optimize(mlp(), **options)


def test_layers_have_names_of_their_own_when_nodes_and_tensors_share_theirs():
    text = "(float[2, 4] x) => (float[2, 4] y) { b = Relu(x) [b] c = MatMul(b, u) [c] y = MatMul(c, w) }"
    layers, _ = find_layers(Graph(model(text, u=(4, 4), w=(4, 4))))
    assert [layer.name for layer in layers] == ["b/c", "c"]


def test_a_resized_reshape_keeps_the_form_that_onnxruntime_folds():
    text = """(float[N, T, 8] x) => (float[N, T, 2, ?] y) {
        s = Shape(x) n = Gather(s, zero) t = Gather(s, one) nn = Unsqueeze(n, first) tt = Unsqueeze(t, first)
        shape = Concat<axis=0>(nn, tt, two, four) y = Reshape(x, shape) }"""
    graph = Graph(model(text, zero=0, one=1, first=[0], two=[2], four=[4]))
    before = [node.op for node in graph.nodes]
    hide_resize(graph, "x", (1, 5, 8), (2,))
    graph.add(resized(graph, graph.producers["y"], (1, 5, 2, 4), (4,), {3: 3}))
    assert [node.op for node in graph.nodes] == before
    assert Session(graph, given={"x": describe("x", [x := np.ones((3, 7, 6), np.float32)])})({"x": x})["y"].shape == (
        3,
        7,
        2,
        3,
    )
