"""Recurrent cells as exporters spell them, and a way to run a streaming model that uses nothing from the package."""

import numpy as np
import onnxruntime as ort
from graphs import decaying, model

WIDTH, INPUTS = 32, 24
UPDATE = """si = Sigmoid(i) sf = Sigmoid(f) so = Sigmoid(o) tg = Tanh(g) kept = Mul(c, sf) new = Mul(si, tg)
    c2 = Add(new, kept) tc = Tanh(c2) h2 = Mul(tc, so)"""
RESET = """gx = Gemm(x, w3, b3) gh = Gemm(h, r3, b3) xr, xz, xn = Split<axis=1>(gx) hr, hz, hn = Split<axis=1>(gh)
    ar = Add(xr, hr) r = Sigmoid(ar) az = Add(hz, xz) z = Sigmoid(az)"""
AFTER = "m = Mul(hn, r) an = Add(xn, m) n = Tanh(an)"
STEPS = {
    "keras lstm": f"""a = MatMul(x, w4) b = MatMul(h, r4) s = Add(a, b) all = Add(s, b4)
        i, f, g, o = Split<axis=1>(all) {UPDATE}""",
    "torch lstm": f"""a = Gemm(x, w4, b4) all = Gemm(h, r4, a) i, f, g, o = Split<axis=1>(all, quarters) {UPDATE}""",
    "tensorflow lstm": f"""u = Concat<axis=1>(x, h) all = Gemm(u, wr, b4) i = Slice(all, at0, at1, one)
        g = Slice(all, at1, at2, one) raw = Slice(all, at2, at3, one) o = Slice(all, at3, at4, one)
        f = Add(raw, unit) {UPDATE}""",
    "native lstm": """xs = Unsqueeze(x, zero) hs = Unsqueeze(h, zero) cs = Unsqueeze(c, zero)
        ys, hn, cn = LSTM<hidden_size=32>(xs, W4, R4, B4, , hs, cs) h2 = Squeeze(hn, zero) c2 = Squeeze(cn, zero)""",
    "torch gru": f"{RESET} {AFTER} d = Sub(h, n) e = Mul(d, z) h2 = Add(e, n)",
    "keras gru": f"{RESET} {AFTER} d = Mul(z, h) e = Sub(unit, z) p = Mul(e, n) h2 = Add(d, p)",
    "cho gru": """a = MatMul(x, w2) b = MatMul(h, r2) s = Add(a, b) both = Sigmoid(s) z, r = Split<axis=1>(both)
        m = Mul(r, h) p = MatMul(m, r1) q = Gemm(x, w1, b1) an = Add(q, p) n = Tanh(an)
        e = Sub(unit, z) d = Mul(e, h) t = Mul(z, n) h2 = Add(d, t)""",
    **{
        f"native gru {late}": f"""xs = Unsqueeze(x, zero) hs = Unsqueeze(h, zero)
        ys, hn = GRU<hidden_size=32, linear_before_reset={late}>(xs, W3, R3, B3, , hs) h2 = Squeeze(hn, zero)"""
        for late in (0, 1)
    },
}


def weights(text, silent=0):
    """Those that a text names. The last `silent` units are never read."""
    rng, heard = np.random.default_rng(0), (np.arange(WIDTH) < WIDTH - silent)[:, None]
    found = {
        "unit": 1.0,
        "one": [1],
        "zero": [0],
        "quarters": [WIDTH] * 4,
        "head": heard * decaying(rng, WIDTH, 40, 0.95),
    }
    for gates in range(1, 5):
        w, r = rng.standard_normal((INPUTS, gates * WIDTH)) / 5, heard * rng.standard_normal((WIDTH, gates * WIDTH)) / 6
        b = rng.standard_normal(gates * WIDTH) / 4
        found |= {f"w{gates}": w, f"r{gates}": r, f"b{gates}": b, "wr": np.vstack([w, r])}
        found |= {f"W{gates}": w.T[None], f"R{gates}": r.T[None], f"B{gates}": np.append(b, -b / 2)[None]}
    found |= {f"at{n}": [n * WIDTH] for n in range(5)}
    words = set(text.replace("(", " ").replace(")", " ").replace(",", " ").split())
    return {name: value for name, value in found.items() if name in words}


def streaming(spelling, batch=1, tail="y = MatMul(h2, head)", outputs=40, silent=0, opset=17):
    """One step, with a state for `h` and for an LSTM's `c`."""
    states = "hc" if "lstm" in spelling else "h"
    inputs, results = ("".join(f", float[{batch}, {WIDTH}] {x}{end}" for x in states) for end in ("", "2"))
    body = f"{STEPS[spelling]} {tail}"
    text = f"(float[{batch}, {INPUTS}] x{inputs}) => (float[{batch}, {outputs}] y{results}) {{ {body} }}"
    return model(text, opset, **weights(body, silent))


def sequences(count=40, steps=16, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal((count, steps, 1, INPUTS), np.float32)}


def rolled(proto, steps):
    """The first output at each step. The other outputs are fed back to the inputs after the first, in order."""
    session = ort.InferenceSession(proto.SerializeToString())
    (name, *states), outputs = [value.name for value in session.get_inputs()], []
    carried = [
        np.zeros([n if isinstance(n, int) else 1 for n in x.shape], np.float32) for x in session.get_inputs()[1:]
    ]
    for step in steps:
        output, *carried = session.run(None, dict(zip([name, *states], [step, *carried], strict=True)))
        outputs.append(output)
    return np.array(outputs)


def rolled_error(original, other):
    old, new = (rolled(proto, sequences(1, 200, seed=1)["x"][0]) for proto in (original, other))
    return np.square(new - old).mean() / old.var()
