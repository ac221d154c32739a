"""What is proved about samples by running the model, and the samples that are refused."""

import numpy as np
import onnx
import pytest
from graphs import SAMPLES, decaying, feeds, mlp, model, run
from PIL import Image
from scipy.stats import entropy
from scipy.stats import t as student

from hssvd_onnx import DataError, Preprocessing, optimize, verify
from hssvd_onnx.compression.reference import load_reference
from hssvd_onnx.data.dataset import split
from hssvd_onnx.drift.bounds import by_group, ratio_bound
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.options import DataOptions

CNN, IMAGES = SAMPLES / "cnn.onnx", np.load(SAMPLES / "calibration.npz")["images"]
RNG = np.random.default_rng(0)
REAL = np.arange(12) < RNG.integers(3, 9, (80, 1))
MASKINGS = {
    "true on tokens": ("bool[N, T] m", "k = Unsqueeze(m, one) z = Where(k, s, low)", REAL),
    "true on padding": ("bool[N, T] m", "k = Unsqueeze(m, one) z = Where(k, low, s)", ~REAL),
    "added": ("float[N, 1, T] m", "z = Add(s, m)", np.where(REAL, 0, -1e4)[:, None]),
    "a length": (
        "int64[N] m",
        """n = Shape<start=1, end=2>(x) t = Squeeze(n) r = Range(zero, t, step) l = Unsqueeze(m, both)
        k = Less(r, l) z = Where(k, s, low)""",
        REAL.sum(1),
    ),
}


@pytest.fixture(autouse=True)
def reseeded():
    RNG.bit_generator.state = np.random.default_rng(0).bit_generator.state


def data_of(proto, samples, **options):
    return load_reference(proto, samples, DataOptions(**options)).data


def attending(mask, masking, length):
    text = f"""(float[N, T, 32] x, {mask}) => (float[N, T, 32] y) {{
        keys = Transpose<perm=[0,2,1]>(x) s = MatMul(x, keys) {masking}
        p = Softmax(z) c = MatMul(p, x) y = MatMul(c, w) }}"""
    constants = {"w": (32, 32), "one": [1], "both": [1, 2], "low": -1e9, "zero": 0, "step": 1}
    return model(text.replace(", T", f", {length}"), **constants)


@pytest.mark.parametrize("length", ["T", 12])
@pytest.mark.parametrize("style", MASKINGS)
def test_padding_of_any_polarity_steers_nothing(style, length):
    *text, mask = MASKINGS[style]
    original = attending(*text, length)
    tokens = RNG.standard_normal((80, 12, 4)) @ RNG.standard_normal((4, 32)) / 4  # real ones span four dimensions
    data = {"x": np.where(REAL[..., None], tokens, RNG.standard_normal((80, 12, 32))).astype(np.float32), "m": mask}
    found = data_of(original, data)
    assert found.padding.proved
    np.testing.assert_array_equal(found.padding.real(found.first), REAL[:1])
    assert all(found.padding.real(feed).all() for feed in found.fit) == (length == "T")
    result, report = optimize(original, data, size=0.35)
    assert report.outputs[0].drift < 1e-3
    assert verify(original, result, data).outputs == report.outputs


def test_a_mask_that_masks_nothing_hides_nothing():
    text = "(float[N, 12, 32] x, int64[N, 12] attention_mask) => (float[N, 12, 32] y) { y = MatMul(x, w) }"
    data = {"x": RNG.standard_normal((80, 12, 32), np.float32), "attention_mask": REAL}
    assert data_of(model(text, w=(32, 32)), data).padding is None


def test_padding_without_a_mask_does_not_dilute_the_drift():
    table = RNG.standard_normal((50, 8))
    moved = table + 0.1 * (np.arange(50) > 0)[:, None]
    original, other = (
        model("(int64[N, 12] ids) => (float[N, 12, 8] y) { y = Gather(w, ids) }", w=w) for w in (table, moved)
    )
    ids = RNG.integers(1, 50, (80, 12))
    whole, padded = (verify(original, other, x).outputs[0].drift for x in (ids, ids * REAL))
    assert padded == pytest.approx(whole, rel=0.3)


LSTM = "(float[T, N, 8] x) => (float[T, 1, N, 16] y) { y = LSTM<hidden_size=16>(x, w, r) }"


@pytest.mark.parametrize("shape", [(20, 1, 8), (20, 8)])
def test_steps_are_not_taken_for_samples(shape):
    data = data_of(model(LSTM, w=(1, 64, 8), r=(1, 64, 16)), feeds(40, x=shape))
    assert (data.count, data.first["x"].shape) == (40, (20, 1, 8))


def test_a_true_batch_is_split():
    assert data_of(mlp(), feeds(5, x=(10, 64))).count == 50


def frames(scenes, each, noise=0.01):
    return np.repeat(IMAGES[:scenes], each, 0) + noise * RNG.standard_normal((scenes * each, 1, 28, 28), np.float32)


@pytest.mark.parametrize("order", [np.arange, RNG.permutation])
def test_the_frames_of_a_scene_stay_on_one_side(order):
    places = order(400)
    data = split({"x": x[None]} for x in frames(50, 8)[places])
    fit, held_out = (places[part] // 8 for part in data.places)
    assert 45 <= data.unlike <= 50
    assert not set(fit) & set(held_out)
    assert all(len(set(data.groups[held_out == scene])) == 1 for scene in held_out)


def test_a_slow_recording_is_held_out_in_stretches():
    steps = np.linspace(0, 1, 10, endpoint=False).reshape(-1, 1, 1, 1)
    video = ((1 - steps) * IMAGES[:60, None] + steps * IMAGES[1:61, None]).reshape(-1, 1, 1, 28, 28)
    held_out = np.sort(split({"x": x} for x in video).places[1])
    assert np.mean(np.diff(held_out) == 1) > 0.75


@pytest.mark.parametrize(
    "samples",
    [
        RNG.standard_normal((300, 1)),
        RNG.standard_normal((300, 2)) * [1000, 1],
        np.exp(2 * RNG.standard_normal((300, 3))),
        RNG.standard_normal((300, 2)) @ RNG.standard_normal((2, 200)),
        RNG.integers(0, 20, (300, 30)),
        IMAGES[:300],
    ],
    ids=["one column", "uneven columns", "heavy tails", "low rank", "tokens", "images"],
)
def test_independent_samples_are_not_grouped_much(samples):
    assert split({"x": x[None]} for x in samples).unlike > 200


@pytest.mark.parametrize("scenes", [1, 2, 12])
def test_a_few_scenes_are_refused_unless_the_user_insists(scenes):
    with pytest.raises(DataError, match=r"near copies of only \d+,.*--trust-data"):
        optimize(CNN, frames(scenes, 120 // scenes))
    assert data_of(CNN, frames(scenes, 120 // scenes), trust_data=True).unlike == 120


def test_the_bound_is_students_and_counts_groups():
    errors = RNG.exponential(size=12)
    table = np.stack([errors, np.ones(12)], 1)[..., None]
    upper = student.interval(0.9, 11, errors.mean(), errors.std(ddof=1) / 12**0.5)[1]
    assert ratio_bound(table)[1] == pytest.approx(upper)
    assert ratio_bound(by_group(np.repeat(table, 9, 0), np.arange(108) // 9))[1] == pytest.approx(upper)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (255 * IMAGES[:60], "from 0 to 1 .--mean 0 --std 255"),
        (2 * IMAGES[:60] - 1, "from 0 to 1 .--mean 0 --std 255"),
        (IMAGES[:60] / 255, "nearly black"),
    ],
)
def test_pictures_that_cannot_be_right_are_refused_with_the_likely_cause(samples, cause):
    with pytest.raises(DataError, match=f"{cause}.*--trust-data"):
        optimize(CNN, samples)
    assert data_of(CNN, samples, trust_data=True).count == 60


def test_raw_pixels_are_refused_for_a_model_without_classes():
    text = "(float[N, 1, 28, 28] x) => (float[N, 1, 24, 24] y) { h = Conv(x, u) a = Relu(h) y = Conv(a, w) }"
    proto = model(text, u=4 * decaying(RNG, 8, 9).reshape(8, 1, 3, 3), w=(1, 8, 3, 3))
    assert data_of(proto, IMAGES[:60]).count == 60
    with pytest.raises(DataError, match="from 0 to 255"):
        data_of(proto, 255 * IMAGES[:60])


def test_twelve_bit_pixels_are_refused_and_keep_their_precision_once_described(tmp_path):
    for index, image in enumerate(IMAGES[:40, 0]):
        Image.fromarray((image * 4095).round().astype(np.uint16)).save(tmp_path / f"{index:02}.png")
    with pytest.raises(DataError, match="12-bit"):
        data_of(CNN, tmp_path, preprocessing=Preprocessing(mean=(0,), std=(255,)))
    data = data_of(CNN, tmp_path, preprocessing=Preprocessing(mean=(0,), std=(4095 / 257,)))
    np.testing.assert_allclose(data.first["images"], IMAGES[:1], atol=2e-4)


def test_linked_folders_are_read_once(tmp_path):
    for index, x in enumerate(feeds(6, x=(64,))):
        folder = tmp_path / ("data", "elsewhere")[index % 2]
        folder.mkdir(exist_ok=True)
        np.save(folder / f"{index}.npy", x["x"])
    (tmp_path / "data/link").symlink_to("../elsewhere")
    (tmp_path / "data/loop").symlink_to(".")
    assert data_of(mlp(), tmp_path / "data").read == 6


def test_only_pictures_get_views():
    assert data_of(CNN, IMAGES[:60]).views.axis == 1
    assert data_of(CNN, feeds(60, images=(1, 1, 28, 28))).views is None


def test_views_make_a_sharp_classifiers_bound_steadier_and_no_less_safe():
    sharp = onnx.load(CNN)
    sharp.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(4), "gain"))
    sharp.graph.node.extend([onnx.helper.make_node("Mul", ["logits", "gain"], ["z"])])
    sharp.graph.node.extend([onnx.helper.make_node("Softmax", ["z"], ["y"])])
    sharp.graph.output[0].name = "y"
    small, images = optimize(sharp, IMAGES, flops=0.3).model, np.load(SAMPLES / "test.npz")["images"]
    truth, bounds = entropy(*(run(x, {"images": images})[0].astype(float) + 1e-30 for x in (sharp, small)), axis=1), []
    for part in np.split(images, 10):
        evaluator = load_reference(sharp, part, DataOptions(max_drift=truth.mean() * 10)).evaluator
        session = evaluator.open(load_graph(small))
        (plain,) = evaluator.compare(
            [(feed, evaluator.session(feed), session(feed))] for feed in evaluator.data.held_out
        )
        (viewed,) = evaluator.measure(session)
        assert viewed.upper >= viewed.drift == pytest.approx(plain.drift)
        bounds.append([plain.upper, viewed.upper])
    plain, viewed = np.log(np.array(bounds) / truth.mean()).T
    assert viewed.std() < plain.std()
    assert (viewed > 0).sum() >= (plain > 0).sum()


def test_made_up_inputs_that_check_nothing_pass_nothing():
    def logs(seed, first="Log"):
        return model(f"(float[N, 64] x) => (float[N, 8] y) {{ a = {first}(x) y = MatMul(a, w) }}", seed=seed, w=(64, 8))

    assert verify(logs(0), logs(0)).passed
    assert not verify(logs(0), logs(1)).passed
    with pytest.raises(DataError, match="checks nothing"):
        verify(logs(0, "Acosh"), logs(1, "Acosh"))


def test_without_data_the_first_layer_is_not_rounded():
    mean, std = np.linspace(50, 1e5, 16), np.geomspace(0.01, 600, 16)
    first = RNG.standard_normal((16, 64)) / std[:, None]
    text = "(float[N, 16] x) => (float[N, 64] y) { h = Gemm(x, u, b) a = Relu(h) y = MatMul(a, w) }"
    original = model(text, u=first, b=-mean @ first, w=(64, 64))
    result, report = optimize(original, weights="fp16")
    feed = {"x": np.float32(mean + std * RNG.standard_normal((50, 16)))}
    np.testing.assert_allclose(run(result, feed)[0], run(original, feed)[0], atol=0.02)
    assert report.float16_bytes_saved == 64 * 64 * 2


def test_a_weak_classifiers_right_data_is_not_refused():
    """More contrast makes it surer of the same answers."""
    weight = np.linalg.svd((IMAGES - IMAGES.mean(0)).reshape(640, -1), full_matrices=False)[2][:1].T * [-0.1, 0.1]
    text = "(float[N, 1, 28, 28] x) => (float[N, 2] y) { f = Flatten(x) z = Gemm(f, w, b) y = Softmax(z) }"
    assert data_of(model(text, w=weight, b=-IMAGES.mean(0).ravel() @ weight), IMAGES[:100]).count == 100
