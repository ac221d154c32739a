import numpy as np
import pytest
from graphs import model
from onnxruntime.quantization import CalibrationDataReader
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from hssvd_onnx import DataError, Preprocessing, UsageError
from hssvd_onnx.data.dataset import MAX_FIT, MAX_HELD_OUT, split
from hssvd_onnx.data.readers import Reader
from hssvd_onnx.graph.io import load_graph

ARRAY = np.random.default_rng(0).standard_normal((6, 3, 4, 4)).astype(np.float32)


def read(source, inputs="float[N, 3, 4, 4] x", **how):
    graph = load_graph(model(f"({inputs}) => (float[?] y) {{ y = Identity(x) }}"))
    return list(Reader(graph, {}, Preprocessing(**how)).feeds(source))


class Batches(CalibrationDataReader):
    def __init__(self):
        self.batches = iter(np.split(ARRAY, 3))

    def get_next(self):
        return next(({"x": batch} for batch in self.batches), None)


def test_every_source_of_arrays_gives_the_same_feeds(tmp_path):
    np.save(tmp_path / "all.npy", ARRAY)
    np.save(tmp_path / "fortran.npy", np.asfortranarray(ARRAY))
    np.savez_compressed(tmp_path / "named.npz", x=ARRAY.astype(">f8"), labels=np.arange(6))
    np.savez(tmp_path / "unnamed.npz", ARRAY[:, None])
    for folder in ("npy", "npz"):
        (tmp_path / folder).mkdir()
    for index, sample in enumerate(ARRAY):
        np.save(tmp_path / "npy" / f"{index}.npy", sample)
        np.savez(tmp_path / "npz" / f"{index}.npz", x=sample[None])
    (tmp_path / "dataset.txt").write_bytes(b"\xef\xbb\xbf" + b"".join(b"npy\\%d.npy \r\n\r\n" % i for i in range(6)))
    for source in [*tmp_path.iterdir(), ARRAY, {"x": ARRAY}, list(ARRAY), ({"x": x} for x in ARRAY), Batches()]:
        np.testing.assert_array_equal([feed["x"] for feed in read(source)], ARRAY[:, None], strict=True)


def test_a_fixed_batch_is_filled_from_the_samples():
    np.testing.assert_array_equal([feed["x"] for feed in read(ARRAY, "float[2, 3, 4, 4] x")], np.split(ARRAY, 3))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (ARRAY.transpose(0, 2, 3, 1), r"shape \(4, 4, 3\)"),
        (ARRAY.astype(np.uint8), "takes float32, but the data is uint8"),
        ({"image": ARRAY}, "no array for the input 'x'"),
        (np.where(ARRAY > 2, np.nan, ARRAY), "NaN"),
        (ARRAY.astype(float) * 1e300, "infinity"),
        (3, "type int"),
    ],
)
def test_bad_arrays_name_the_cause(data, cause):
    with pytest.raises(DataError, match=cause):
        read(data)


def test_pickles_and_damaged_files_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}, {}]))
    np.save(tmp_path / "cut.npy", ARRAY)
    np.savez(tmp_path / "cut.npz", x=ARRAY)
    for name in ("cut.npy", "cut.npz"):
        (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-100])
    for path in tmp_path.iterdir():
        with pytest.raises(DataError, match="damaged, or is not an array"):
            read(path)


def test_images_of_any_mode_and_suffix_are_normalised(tmp_path):
    Image.new("RGB", (9, 7), (10, 20, 30)).save(tmp_path / "a é.PNG")
    Image.new("L", (4, 4), 50).save(tmp_path / "b.JPG", "JPEG")
    Image.new("I;16", (4, 4), 50 * 257).save(tmp_path / "c.png")
    Image.new("RGBA", (4, 4), (10, 20, 30, 255)).save(tmp_path / "d.png")
    (tmp_path / "._a.png").write_bytes(b"a Mac's resource fork")
    (tmp_path / "labels.txt").write_text("cat")
    pixels = [feed["x"][0, :, 2, 2] for feed in read(tmp_path, mean=(10,), std=(1, 2, 4), bgr=True)]
    np.testing.assert_allclose(pixels, [[20, 5, 0], [40, 20, 10], [40, 20, 10], [20, 5, 0]])
    with pytest.raises(UsageError, match="--mean and --std"):
        read(tmp_path)


def test_the_ultralytics_preset_letterboxes_in_either_layout(tmp_path):
    Image.new("RGB", (8, 4), (255, 255, 255)).save(tmp_path / "wide.png")
    (feed,) = read(tmp_path, "float[1, 4, 4, 3] x", preset="ultralytics")
    np.testing.assert_allclose(feed["x"][0, :, 0, 0], [114 / 255, 1, 1, 114 / 255])


def test_sentences_are_tokenized_and_padded_to_a_fixed_length(tmp_path):
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1, "café": 2}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "lines.txt").write_bytes("\ufeffa café\r\n\r\ncafé a a a a\r\n".encode())
    inputs = "int64[1, 4] x, int32[1, 4] attention_mask"
    short, long = read(tmp_path / "lines.txt", inputs, tokenizer=tmp_path)
    assert (short["x"].tolist(), short["attention_mask"].tolist()) == ([[1, 2, 0, 0]], [[1, 1, 0, 0]])
    assert long["x"].tolist() == [[2, 1, 1, 1]]
    with pytest.raises(DataError, match="--tokenizer"):
        read(tmp_path / "lines.txt", inputs)


def test_the_held_out_fifth_ignores_order_and_duplicates_and_is_capped():
    def parts(numbers):
        data = split({"x": np.random.default_rng(number).standard_normal(32)} for number in numbers)
        return [[feed["x"][0] for feed in part] for part in (data.fit, data.held_out)]

    fit, held_out = parts(range(500))
    assert len(set(fit + held_out)) == len(fit + held_out) == 500
    assert 75 < len(held_out) < 125
    assert parts([*range(499, -1, -1), *range(100)]) == [fit, held_out]
    assert set(parts(range(300))[1]) <= set(held_out)
    assert [len(part) for part in parts(range(5000))] == [MAX_FIT, MAX_HELD_OUT]
