"""New images made from a few, so that a student can't just learn the answers for those by heart."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.nn import functional

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.data.views import Views

_LEAST_ZOOM = 0.45


def views(feeds: Sequence[Feed], picture: Views, rng: np.random.Generator) -> list[Feed]:
    """Each image zoomed, perhaps mirrored, and half the time with a part of another pasted in."""
    name, axis = picture.name, picture.axis
    images = [_zoomed(np.moveaxis(feed[name], axis, 1), picture.mirrors, rng) for feed in feeds]
    result = []
    for image, other in zip(images, [*images[1:], images[0]], strict=True):
        if rng.random() < 0.5:
            image, box = image.copy(), _box(image, rng.uniform(0.3, 0.7), rng)
            image[box] = other[box]
        result.append({name: np.ascontiguousarray(np.moveaxis(image, 1, axis), feeds[0][name].dtype)})
    return result


def _box(image: Array, share: float, rng: np.random.Generator) -> tuple[slice, ...]:
    whole = np.array(image.shape[2:])
    sizes = np.ceil(whole * np.minimum(share * rng.uniform(0.85, 1.15, 2), 1)).astype(int)
    corner = rng.integers(whole - sizes + 1)
    return slice(None), slice(None), *map(slice, corner, corner + sizes)


def _zoomed(image: Array, mirrors: bool, rng: np.random.Generator) -> Array:
    part = image[_box(image, rng.uniform(_LEAST_ZOOM, 1.1), rng)][..., :: rng.choice([-1, 1]) if mirrors else 1]
    planes = torch.from_numpy(part.astype(np.float32))
    return np.asarray(functional.interpolate(planes, image.shape[2:], mode="bicubic").numpy())
