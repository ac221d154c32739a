import numpy as np
from graphs import feeds, model

from hssvd_onnx.calibration.activations import ActivationCache
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.node import Node

TEXT = "(float[1, 4] x) => (float[1, 4] y) { a = Sin(x) b = Exp(a) c = Cos(b) d = Neg(c) y = Add(d, a) }"
SAMPLES = feeds(6, x=(1, 4))


def test_it_holds_only_what_later_nodes_read_and_lets_samples_join():
    cache = ActivationCache(load_graph(model(TEXT)), SAMPLES)
    cache.advance(["b"], 2)
    assert [set(state) for state in cache.states] == [{"a", "b"}] * 2
    cache.advance(["d"], 6)
    for state, feed in zip(cache.states, SAMPLES, strict=True):
        assert set(state) == {"a", "d"}
        np.testing.assert_allclose(state["d"], -np.cos(np.exp(np.sin(feed["x"]))), atol=1e-6)


def test_an_edited_graph_goes_on_from_the_held_tensors():
    graph = load_graph(model(TEXT))
    cache = ActivationCache(graph, SAMPLES)
    cache.advance(["b"], 6)
    for state in cache.states:
        state["b"] = state["b"] + 1  # running again from the start would lose this
    edited = graph.copy()
    edited.add(Node.make("Mul", ["b", "x"], ["c"]))
    for outputs, feed in zip(cache.run(edited, ["y"]), SAMPLES, strict=True):
        a = np.sin(feed["x"])
        np.testing.assert_allclose(outputs["y"], a - (np.exp(a) + 1) * feed["x"], atol=1e-5)
