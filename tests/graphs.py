"""Small models in ONNX's text syntax, and ways to run them that use nothing from the package."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper
from scipy.ndimage import zoom

from hssvd_onnx.calibration.trials import Trials
from hssvd_onnx.compression.budgets import cost_of
from hssvd_onnx.compression.calibrate import calibrate
from hssvd_onnx.compression.context import make_context
from hssvd_onnx.compression.methods import choose_method
from hssvd_onnx.compression.reference import Reference
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.options import CompressionOptions
from hssvd_onnx.passes import Match
from hssvd_onnx.passes.restructuring.base import ProbedModel
from hssvd_onnx.passes.state import RewriteState

SAMPLES = Path(__file__).parent.parent / "samples"


def model(text, opset=17, seed=0, **constants):
    """A tuple stands for a random weight of that shape, and a list or a number for itself."""
    result = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> graph {text}')
    rng = np.random.default_rng(seed)
    for name, value in constants.items():
        if isinstance(value, tuple):
            value = rng.standard_normal(value) / np.sqrt(np.prod(value) / max(value[0], value[-1]) + max(value) ** 0.5)
        value = np.asarray(value)
        value = value.astype(np.float32) if value.dtype == np.float64 else value
        result.graph.initializer.append(numpy_helper.from_array(value, name))
    return result


def mlp(width=64, hidden=128, outputs=32, name="features", seed=0):
    """Two layers whose weights have decaying spectra, as trained ones do."""
    rng = np.random.default_rng(seed)
    return model(
        f"""(float[N, {width}] x) => (float[N, {outputs}] {name}) {{
            [first] h = Gemm(x, w1, b1)
            a = Relu(h)
            [second] {name} = Gemm(a, w2, b2) }}""",
        w1=decaying(rng, width, hidden),
        b1=(hidden,),
        w2=decaying(rng, hidden, outputs),
        b2=(outputs,),
    )


def decaying(rng, rows, columns, rate=0.75):
    left, values, right = np.linalg.svd(rng.standard_normal((rows, columns)), full_matrices=False)
    return left * rate ** np.arange(len(values)) @ right


def feeds(count, seed=1, **shapes):
    rng = np.random.default_rng(seed)
    return [{name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()} for _ in range(count)]


def run(proto, feed):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = proto.SerializeToString() if isinstance(proto, onnx.ModelProto) else proto
    return ort.InferenceSession(source, options).run(None, feed)


def assert_same(original, rewritten, feed, tolerance=1e-5):
    onnx.checker.check_model(rewritten, full_check=True)
    for old, new in zip(run(original, feed), run(rewritten, feed), strict=True):
        assert old.shape == new.shape
        assert np.linalg.norm(new - old) <= tolerance * np.linalg.norm(old)


def error(original, rewritten, feed):
    old, new = run(original, feed)[0], run(rewritten, feed)[0]
    return np.square(new - old).mean() / old.var()


def ops(proto):
    return [node.op_type for node in proto.graph.node]


def context_of(proto, samples, budget="size", **options):
    """One whose evaluator both learns from these samples and measures on them."""
    method = choose_method(CompressionOptions(**options), budget)
    evaluator = evaluator_of(proto, samples)
    reference = Reference(load_graph(proto), 0, evaluator.session, {}, samples[0], samples[:4], evaluator, None)
    return make_context(reference, method)


def calibrated(proto, samples, target=None):
    context = context_of(proto, samples, target=target or "cpu")
    return calibrate(context, context.original)


def evaluator_of(proto, samples, **kinds):
    """One that both learns from these samples and measures on them."""
    graph = load_graph(proto)
    return DriftEvaluator(graph, Session(graph), Dataset.synthetic(samples), kinds)


def proposed(module, found):
    return [curve for match in module.find(found) if isinstance(match, Match) for curve in match.apply()]


def built(found, curve, *ranks):
    """The model that a curve builds at ranks of our own choosing."""
    curve.ranks = np.array([ranks])
    state = RewriteState.of(found.graph, found.sites)
    curve.build(state, 0, None)
    return state.graph.to_model()


def accuracy(proto):
    test = np.load(SAMPLES / "test.npz")
    return 100 * (run(proto, {"images": test["images"]})[0].argmax(1) == test["labels"]).mean()


def detector(classes, size=64):
    """A YOLOv8-style network with three scales, decoded as Ultralytics exports it."""
    rng, body, weights = np.random.default_rng(classes), ["f = Conv<strides=[4,4]>(images, stem)"], {}
    for scale, source in enumerate(["f", "f0", "f1"]):
        body.append(f"""
            c{scale} = Conv<strides=[2,2], pads=[1,1,1,1]>({source}, w{scale})
            f{scale} = Relu(c{scale})
            box{scale} = Conv(f{scale}, b{scale})
            class{scale} = Conv(f{scale}, k{scale}, bias)
            both{scale} = Concat<axis=1>(box{scale}, class{scale})
            flat{scale} = Reshape(both{scale}, rows)""")
        weights[f"w{scale}"] = rng.standard_normal((16, 16, 3, 3)) / 8
        weights[f"b{scale}"], weights[f"k{scale}"] = (rng.standard_normal((n, 16, 1, 1)) / 3 for n in (64, classes))
    cells = sum((size // stride) ** 2 for stride in (8, 16, 32))
    return model(
        f"""(float[1, 3, {size}, {size}] images) => (float[1, {4 + classes}, {cells}] output0) {{ {" ".join(body)}
            all = Concat<axis=2>(flat0, flat1, flat2)
            logits, classes = Split<axis=1>(all, parts)
            sides = Reshape(logits, bins)
            across = Transpose<perm=[0,2,1,3]>(sides)
            odds = Softmax<axis=1>(across)
            mean = Conv(odds, steps)
            distances = Reshape(mean, four)
            boxes = Mul(distances, stride)
            scores = Sigmoid(classes)
            output0 = Concat<axis=1>(boxes, scores) }}""",
        stem=rng.standard_normal((16, 3, 4, 4)) / 7,
        bias=np.full(classes, -3.0),
        rows=[1, 64 + classes, -1],
        parts=[64, classes],
        bins=[1, 4, 16, -1],
        steps=np.arange(16.0).reshape(1, 16, 1, 1),
        four=[1, 4, -1],
        stride=32.0,
        **weights,
    )


def vit(readout="first", blocks=3, side=24, width=32, batch="N", opset=17):
    """A vision transformer on patches of 4×4 with two heads. `readout` is how its output reads the tokens."""
    rng, leads = np.random.default_rng(0), readout in ("first", "both")
    count = (side // 4) ** 2 + leads
    body = ["p = Conv<strides=[4,4]>(images, patch) f = Reshape(p, flat) t = Transpose<perm=[0,2,1]>(f)"]
    body.append("padded = Pad(t, front) x0 = Add(padded, places)" if leads else "x0 = Add(t, places)")
    weights = {}
    for n in range(blocks):
        body.append(f"a{n} = LayerNormalization(x{n}, ones)")
        for part, order in (("q", "0,2,1,3"), ("k", "0,2,3,1"), ("v", "0,2,1,3")):
            body.append(f"""{part}{n} = MatMul(a{n}, w{part}{n}) {part}r{n} = Reshape({part}{n}, heads)
                {part}t{n} = Transpose<perm=[{order}]>({part}r{n})""")
        body.append(f"""s{n} = MatMul(qt{n}, kt{n}) e{n} = Softmax(s{n}) c{n} = MatMul(e{n}, vt{n})
            ct{n} = Transpose<perm=[0,2,1,3]>(c{n}) cr{n} = Reshape(ct{n}, joined) o{n} = MatMul(cr{n}, wo{n})
            y{n} = Add(x{n}, o{n}) b{n} = LayerNormalization(y{n}, ones) h{n} = MatMul(b{n}, up{n}) r{n} = Relu(h{n})
            d{n} = MatMul(r{n}, down{n}) x{n + 1} = Add(y{n}, d{n})""")
        weights |= {f"w{part}{n}": rng.standard_normal((width, width)) / width**0.5 / 2 for part in "qkvo"}
        weights |= {f"up{n}": (width, 4 * width), f"down{n}": rng.standard_normal((4 * width, width)) / width}
    body.append(f"z = LayerNormalization(x{blocks}, ones)")
    endings = {
        "first": "g = Gather<axis=1>(z, zero)",
        "mean": "g = ReduceMean<axes=[1], keepdims=0>(z)",
        "both": """l = Gather<axis=1>(z, zero) others = Slice(z, one, end, one)
            m = ReduceMean<axes=[1], keepdims=0>(others) g = Add(l, m)""",
        "weighted": "u = Mul(z, by_place) g = ReduceMean<axes=[1], keepdims=0>(u)",
    }
    return model(
        f"""(float[{batch}, 3, {side}, {side}] images) => (float[{batch}, 32] features) {{
            {" ".join(body)} {endings[readout]} features = MatMul(g, head) }}""",
        opset,
        patch=(width, 3, 4, 4),
        flat=[0, width, -1],
        front=[0, 1, 0, 0, 0, 0],
        places=rng.standard_normal((count, width)) / 20,
        ones=np.ones(width),
        heads=[-1, count, 2, width // 2],
        joined=[-1, count, width],
        zero=0,
        one=[1],
        end=[10**6],
        by_place=rng.random((count, 1)),
        head=(width, 32),
        **weights,
    )


def smooth_pictures(count, side=24, seed=0, detail=3):
    """Each is a few random colours, blended."""
    coarse = np.random.default_rng(seed).standard_normal((count, 1, 3, detail, detail))
    return [{"images": zoom(x, (1, 1, side / detail, side / detail), order=1).astype(np.float32)} for x in coarse]


def probed(proto, samples, budget="flops", **options):
    """What a restructuring pass is given."""
    context = context_of(proto, samples, budget, **options)
    found = calibrate(context, context.original)
    trials = Trials(found, context.reference.evaluator)
    return ProbedModel(**found.fields, trials=trials, cost=cost_of(budget, found.target), is_gated=True)


def reasons(restructuring, found):
    return [x.reason for x in restructuring.find(found) if not isinstance(x, Match)]
