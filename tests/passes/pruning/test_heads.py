import numpy as np
import pytest
from graphs import SAMPLES, assert_same, built, calibrated, error, feeds, model, ops, proposed

from hssvd_onnx import inspect, optimize, passes
from hssvd_onnx.analysis.model import analyze
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.passes.pruning import heads
from hssvd_onnx.targets import Cpu

SEPARATE = "pq = MatMul(x, wq) q = Add(pq, bq) k = MatMul(x, wk) v = MatMul(x, wv)"
HEADS = """rq = Reshape(q, split) rk = Reshape(k, split) rv = Reshape(v, split)
    Q = Transpose<perm=[0,2,1,3]>(rq) K = Transpose<perm=[0,2,1,3]>(rk) V = Transpose<perm=[0,2,1,3]>(rv)"""
SCORES = "T = Transpose<perm=[0,1,3,2]>(K) s = MatMul(Q, T) z = Div(s, three) p = Softmax(z) c = MatMul(p, V)"
MERGE = "t = Transpose<perm=[0,2,1,3]>(c) m = Reshape(t, merge) y = MatMul(m, wo)"
PACKED = "pf = MatMul(x, wf) f = Add(pf, bf) r = Reshape(f, five) u = Transpose<perm=[2,0,3,1,4]>(r)"
STYLES = {
    "separate": f"{SEPARATE} {HEADS} {SCORES} {MERGE}",
    "scale from the head size, on both sides": f"""{SEPARATE} {HEADS}
        shape = Shape(Q) size = Gather(shape, last) real = Cast<to=1>(size) scale = Pow(real, quarter)
        T = Transpose<perm=[0,1,3,2]>(K) sq = Mul(Q, scale) sk = Mul(T, scale)
        s = MatMul(sq, sk) p = Softmax(s) c = MatMul(p, V) {MERGE}""",
    "masked, with computed shapes": f"""{SEPARATE} lead = Shape<end=2>(k) computed = Concat<axis=0>(lead, tail)
        {HEADS.replace("split", "computed")} T = Transpose<perm=[0,1,3,2]>(K) s = MatMul(Q, T)
        all = Shape(s) ones = ConstantOfShape<value=float[1] {{1}}>(all) causal = Trilu<upper=0>(ones)
        seen = Cast<to=9>(causal) z = Where(seen, s, low) p = Softmax(z) c = MatMul(p, V) {MERGE}""",
    "heads in the batch": f"""{SEPARATE} {HEADS} length = Shape<start=1, end=2>(x)
        flat = Concat<axis=0>(any, length, eight) back = Concat<axis=0>(any, four, length, eight)
        q3 = Reshape(Q, flat) k3 = Reshape(K, flat) v3 = Reshape(V, flat) T = Transpose<perm=[0,2,1]>(k3)
        s = MatMul(q3, T) p = Softmax(s) c3 = MatMul(p, v3) c = Reshape(c3, back) {MERGE}""",
    "grouped": f"""pq = MatMul(x, wq) q = Add(pq, bq) k = MatMul(x, gk) v = MatMul(x, gv)
        rq = Reshape(q, split) Q = Transpose<perm=[0,2,1,3]>(rq) rk = Reshape(k, pairs) rv = Reshape(v, pairs)
        tk = Transpose<perm=[0,2,3,1,4]>(rk) tv = Transpose<perm=[0,2,3,1,4]>(rv)
        ek = Expand(tk, double) ev = Expand(tv, double) K = Reshape(ek, repeated) V = Reshape(ev, repeated)
        {SCORES} {MERGE}""",
    "fused, then split": f"pf = MatMul(x, wf) f = Add(pf, bf) q, k, v = Split<axis=2>(f) {HEADS} {SCORES} {MERGE}",
    "fused, then unbound": f"""{PACKED} q, k, v = Split<axis=0>(u)
        Q = Squeeze(q, first) K = Squeeze(k, first) V = Squeeze(v, first) {SCORES} {MERGE}""",
    "fused, then indexed": f"{PACKED} Q = Gather(u, zero) K = Gather(u, one) V = Gather(u, two) {SCORES} {MERGE}",
}


def attention(body, extra_inputs="", width=32):
    """Four heads of 8, each of whose projections has rank 4."""
    rng = np.random.default_rng(0)

    def projection(count):
        return np.hstack([rng.standard_normal((width, 4)) @ rng.standard_normal((4, 8)) / 12 for _ in range(count)])

    wq, wk, wv = projection(4), projection(4), projection(4)
    bq = rng.standard_normal(width) @ wq
    result = model(
        f"(float[N, L, {width}] x {extra_inputs}) => (float[N, L, 32] y) {{ {body} }}",
        **{"wq": wq, "wk": wk, "wv": wv, "bq": bq, "gk": projection(2), "gv": projection(2), "wo": (32, 32)},
        **{"wf": np.hstack([wq, wk, wv]), "bf": np.pad(bq, (0, 64)), "five": [0, 0, 3, 4, 8], "tail": [-1, 8]},
        **{"split": [0, 0, 4, 8], "merge": [0, 0, 32], "pairs": [0, 0, 2, 1, 8], "repeated": [0, 4, -1, 8]},
        **{"double": [1, 2, 2, 1, 8], "any": [-1], "eight": [8], "four": [4], "first": [0], "turn": (8,)},
        **{"three": 3.0, "quarter": -0.25, "low": -1e9, "last": -1, "zero": 0, "one": 1, "two": 2},
    )
    used = {name for node in result.graph.node for name in node.input}
    for tensor in [tensor for tensor in result.graph.initializer if tensor.name not in used]:
        result.graph.initializer.remove(tensor)
    return result


@pytest.mark.parametrize("style", STYLES)
def test_heads_shrink_to_their_rank_and_keep_their_scale(style):
    original, other = attention(STYLES[style]), feeds(1, seed=2, x=(3, 5, 32))[0]
    unfused = passes.unfuse_projections(original)
    assert ops(unfused).count("MatMul") == 6
    assert_same(original, unfused, other)
    found = calibrated(unfused, feeds(60, x=(1, 12, 32)))
    curves = proposed(heads, found)
    assert [curve.form for curve in curves] == ["query-key size", "value size"]
    for curve in curves:
        assert_same(original, built(found, curve, 8), other)
        # Two query heads that share a key head span 8 dimensions between them.
        if not (style == "grouped" and curve is curves[0]):
            narrow = built(found, curve, 4)
            assert ops(narrow).count("MatMul") == 6
            assert error(original, narrow, other) < 1e-3
        assert error(original, built(found, curve, 2), other) > 1e-2


def test_a_cache_fixes_the_head_size():
    cached = SCORES.replace("(K)", "(keys)").replace("p, V", "p, values")
    joined = "keys = Concat<axis=2>(past, K) values = Concat<axis=2>(past, V)"
    original = attention(f"{SEPARATE} {HEADS} {joined} {cached} {MERGE}", ", float[N, 4, P, 8] past")
    shapes = {"x": (1, 3, 32), "past": (1, 4, 2, 8)}
    (description,) = inspect(original, input_shapes=shapes).attention.values()
    assert description.count("a cache fixes") == 2


def test_rotary_embeddings_fix_only_the_queries_and_keys():
    rotated = SCORES.replace("MatMul(Q,", "MatMul(turned,")
    original = attention(f"{SEPARATE} {HEADS} a = Mul(Q, turn) b = Neg(Q) turned = Add(a, b) {rotated} {MERGE}")
    (description,) = inspect(original).attention.values()
    assert description == "query-key size stays: a position embedding acts within its heads; value size can shrink"


@pytest.mark.parametrize(("width", "products"), [(4, 5), (32, 6)])
@pytest.mark.parametrize("style", list(STYLES)[:3])
def test_keys_fold_into_the_queries_only_where_that_is_cheaper(style, width, products):
    original = attention(STYLES[style], width=width)
    folded = passes.fold_query_key(original)
    assert ops(folded).count("MatMul") == products
    assert_same(original, folded, feeds(1, x=(3, 5, width))[0])


@pytest.mark.parametrize(
    ("masking", "folds"),
    [
        ("z = Add(s, gate)", True),
        ("on = Cast<to=9>(gate) z = Where(on, s, low)", True),
        ("z = Mul(s, gate)", False),
        ("on = Cast<to=9>(gate) z = Where(on, s, three)", False),
    ],
)
def test_the_keys_bias_is_dropped_only_where_the_softmax_ignores_it(masking, folds):
    body = STYLES["separate"].replace("k = MatMul(x, wk)", "pk = MatMul(x, wk) k = Add(pk, bq)")
    original = attention(body.replace("z = Div(s, three)", masking), ", float[N, 1, 1, L] gate", width=4)
    graph = load_graph(original)
    feed = feeds(1, x=(1, 64, 4))[0] | {"gate": np.ones((1, 1, 1, 64), np.float32)}
    (found,) = passes.fold_query_key.find(analyze(graph, feed, Cpu()))
    assert isinstance(found, passes.Match) == folds
    if folds:
        found.apply()
    feed["gate"][..., 32:] = 0
    assert_same(original, graph.to_model(), feed)


def test_the_rewrites_of_attention_keep_the_names_that_stored_reports_have():
    narrow = optimize(attention(STYLES["separate"], width=4), feeds(40, x=(1, 64, 4)), flops=1)
    assert list(narrow.report.exact) == ["fold_query_key"]
    fused = optimize(SAMPLES / "transformer.onnx", feeds(40, images=(1, 1, 28, 28)), method="narrow", flops=0.6)
    assert "unfuse_projections" in fused.report.exact
