"""More views of a small set of images, so that fits don't learn the few objects in it. Drift never uses them."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np
from PIL import Image

from hssvd_onnx.arrays import Feed
from hssvd_onnx.calibration.images import image_axis
from hssvd_onnx.calibration.samples import Samples

FOLDS = 6
"""A refit checks itself on every sixth sample. The views of one image are a multiple of that apart."""
_ENOUGH, _MOST_COPIES = 512, 4


def augmented(samples: Sequence[Feed], seed: int) -> Sequence[Feed]:
    """Mirrored and zoomed copies, then the samples themselves, if the model's one input is an image."""
    name, value = next(iter(samples[0].items()))
    axis, copies = image_axis(samples[0]), min(_ENOUGH // len(samples) - 1, _MOST_COPIES)
    if axis is None or copies < 1:
        return samples
    rng = np.random.default_rng(seed)

    def views() -> Iterator[Feed]:
        for copy in range(copies):
            for feed in samples[: len(samples) - len(samples) % FOLDS]:
                planes = np.moveaxis(feed[name], axis, 1)[..., :: 1 if copy % 2 else -1].astype(np.float32)
                size, zoom = np.array(planes.shape[:1:-1]), rng.uniform(0.6, 1)
                corner = rng.random(2) * (1 - zoom) * size
                box = (*corner, *(corner + zoom * size))
                flat = [Image.fromarray(plane) for plane in planes.reshape(-1, *planes.shape[2:])]
                zoomed = np.stack([np.asarray(x.resize(x.size, Image.Resampling.BICUBIC, box)) for x in flat])
                yield {name: np.moveaxis(zoomed.reshape(planes.shape), 1, axis).astype(value.dtype)}

    return Samples.of(chain(views(), samples))
