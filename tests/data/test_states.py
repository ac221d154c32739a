import numpy as np
import pytest
from cells import STEPS, sequences, streaming
from graphs import feeds, model

from hssvd_onnx import DataError, verify
from hssvd_onnx.compression.reference import load_reference
from hssvd_onnx.options import DataOptions

PICTURES = """(float[1, 3, 16, 16] image_in, float[1, 3, 16, 16] {0}) => (float[1, 3, 16, 16] image_out) {{
    image_out = Add(image_in, {0}) }}"""


@pytest.mark.parametrize("spelling", STEPS)
def test_cells_tell_which_output_goes_back_to_which_input(spelling):
    proto = streaming(spelling)
    states = load_reference(proto, sequences(), DataOptions()).states
    assert states == ({"h2": "h", "c2": "c"} if "lstm" in spelling else {"h2": "h"})


@pytest.mark.parametrize("data", [sequences(), sequences()["x"], list(sequences()["x"])])
def test_an_input_that_the_data_lacks_and_one_output_matches_is_a_state(data):
    text = "(float[1, 24] x, float[1, 8] p) => (float[1, 24] y, float[1, 8] q) { q = Gemm(x, u, p) y = MatMul(q, v) }"
    reference = load_reference(model(text, u=(24, 8), v=(8, 24)), data, DataOptions())
    assert reference.states == {"q": "p"}
    assert [reading.traits.name for reading in reference.evaluator.readings] == ["y"]


def test_two_matching_outputs_need_the_user():
    proto = model("(float[1, 24] x, float[1, 24] p) => (float[1, 24] y, float[1, 24] q) { q = Add(x, p) y = Tanh(q) }")
    with pytest.raises(DataError, match=r"which of \['y', 'q'\] is fed back"):
        verify(proto, proto, sequences())


def test_an_input_that_was_only_forgotten_is_no_state():
    proto = model("(float[1, 24] x, float[1, 24] p) => (float[1, 24] y) { y = Add(x, p) }")
    with pytest.raises(DataError, match="no array for the input 'p'"):
        verify(proto, proto, sequences(steps=1))
    with pytest.raises(DataError, match="no array for the input 'other'"):
        verify(*[model(PICTURES.format("other"))] * 2, feeds(8, image_in=(1, 3, 16, 16)))


def test_an_image_that_goes_in_and_comes_out_is_no_state():
    ramps = np.linspace(0, 1, 16, dtype=np.float32) * np.ones((1, 3, 16, 1), np.float32)
    reference = load_reference(
        model(PICTURES.format("mask")), [{"image_in": n * ramps, "mask": ramps} for n in range(12)], DataOptions()
    )
    assert (reference.states, reference.images) == ({}, ["image_in", "mask"])
    assert reference.evaluator.metrics[0].kind != "features"


def test_a_state_is_judged_where_no_later_output_shows_it():
    proto = streaming("torch gru")
    assert [x.name for x in verify(proto, proto, sequences(steps=3)).outputs] == ["y", "h2"]
    assert [x.name for x in verify(proto, proto, sequences(), output_kinds={"h2": "features"}).outputs] == ["y", "h2"]


def test_only_an_export_fixes_an_input_that_never_changes():
    proto = model(
        "(float[1, 24] x, float[1] gain, float[1] shift) => (float[1, 24] y) { a = Mul(x, gain) y = Add(a, shift) }"
    )
    samples = [feed | {"gain": np.float32([2])} for feed in feeds(12, x=(1, 24), shift=(1,))]
    inputs = [
        [x.name for x in load_reference(proto, samples, DataOptions(), exporting=exporting).graph.inputs]
        for exporting in (False, True)
    ]
    assert inputs == [["x", "gain", "shift"], ["x", "shift"]]


def test_a_list_of_files_feeds_every_input_although_an_output_matches_one(tmp_path):
    proto = model("(float[1, 24] x, float[1, 2] time) => (float[1, 24] y) { y = Gemm(time, w, x) }", w=(2, 24))
    for index, feed in enumerate(feeds(12, x=(1, 24), time=(1, 2))):
        for name, value in feed.items():
            np.save(tmp_path / f"{name}{index}.npy", value)
    (tmp_path / "dataset.txt").write_text("".join(f"x{n}.npy time{n}.npy\n" for n in range(12)))
    assert load_reference(proto, tmp_path / "dataset.txt", DataOptions()).states == {}
    with pytest.raises(DataError, match="lacks the input 'x', so it must be sequences"):
        verify(proto, proto, {"time": np.zeros((12, 2), np.float32)})
