import numpy as np
import pytest
from graphs import model

from hssvd_onnx import sweep

CELLS = np.indices((30, 30))[::-1].reshape(1, 2, -1) * 4 + 2.0


def finder():
    """Each cell of 4×4 pixels fires where it is bright, and reports a box around its own place."""
    text = """(float[1, 3, 120, 120] images) => (float[1, 900, 5] y) {
        z = Conv<strides=[4,4]>(images, w, b) p = Sigmoid(z) s = Reshape(p, flat)
        near = Add(boxes, s) c = Concat<axis=1>(near, s) y = Transpose<perm=[0,2,1]>(c) }"""
    boxes = np.concatenate([CELLS, np.full((1, 2, 900), 40.0)], 1)
    return model(text, w=np.full((1, 3, 4, 4), 0.4), b=[-9.0], flat=[1, 1, -1], boxes=boxes)


def pictures():
    rng, images = np.random.default_rng(0), np.zeros((60, 3, 120, 120), np.float32)
    for image, (x, y, side) in zip(images, rng.integers(14, 60, (60, 3)), strict=True):
        image[:, y : y + side, x : x + side] = 1
    return images + rng.random(images.shape, np.float32) / 50


@pytest.mark.parametrize(("share", "advised"), [(0.8, True), (0.1, False)])
def test_a_sweep_advises_a_smaller_picture_only_where_that_keeps_the_detections(share, advised):
    """At a quarter of the side, the boxes that it reports are four times too large."""
    notes = sweep(finder(), pictures(), shares=[share], trust_data=True, without=["resolution"]).notes
    assert bool(notes) == advised
    assert all("pictures of 104×104" in note for note in notes)
