"""More views of a set of images: for fits, which would learn the few objects in it, and to steady the drift's bound."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
from PIL import Image

from hssvd_onnx.arrays import Array, Feed, is_float
from hssvd_onnx.data.images import channel_axis
from hssvd_onnx.errors import ModelError, one_line
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.system.threads import parallel

_log = logging.getLogger(__name__)

FOLDS = 6
"""A refit checks itself on every sixth sample. The views of one image are a multiple of that apart."""
_ENOUGH, _MOST_COPIES = 512, 4
_TRIED, _LEAST_SIDE = 12, 8
_SHIFT = 1 / 14
_SAME = 0.6
"""A view is the same picture to a model if it moves the outputs by under this share of what another picture does."""


@dataclass(frozen=True)
class Views:
    """A model's one input, once it is known to be a picture."""

    name: str
    axis: int
    """Of the channels."""
    mirrors: bool = False
    """Whether a mirror image shows the same thing, which it doesn't for text."""

    def shifted(self, feed: Feed, index: int) -> Feed:
        """A crop that is moved by whole pixels, so that nothing is blurred. Every other one is mirrored."""
        planes = np.moveaxis(feed[self.name], self.axis, 1)[..., :: -1 if self.mirrors and not index % 2 else 1]
        for axis, turn in ((2, np.sin), (3, np.cos)):
            size = planes.shape[axis]
            offset = round(max(_SHIFT * size, 1) * turn(2.4 * index))  # the golden angle never repeats a direction
            planes = planes.take(np.arange(size) + offset, axis, mode="clip")
        return {self.name: np.ascontiguousarray(np.moveaxis(planes, 1, self.axis))}

    def for_fitting(self, samples: Sequence[Feed], seed: int) -> Iterator[Feed] | None:
        """Mirrored and zoomed copies and then the samples themselves, or `None` if there are enough of those."""
        copies, rng = min(_ENOUGH // len(samples) - 1, _MOST_COPIES), np.random.default_rng(seed)
        whole_folds = samples[: len(samples) - len(samples) % FOLDS]
        zoomed = (self._zoomed(feed, not copy % 2, rng) for copy in range(copies) for feed in whole_folds)
        return chain(zoomed, samples) if copies > 0 else None

    def shrunk(self, feed: Feed, scale: float) -> Feed:
        """A smaller picture in the top left corner, with its mean colour around it."""
        value = feed[self.name]
        planes = np.moveaxis(value, self.axis, 1).astype(np.float32)
        height, width = np.rint(scale * np.array(planes.shape[2:])).astype(int).tolist()
        canvas = np.broadcast_to(planes.mean((2, 3), keepdims=True), planes.shape).copy()
        for at in np.ndindex(planes.shape[:2]):
            canvas[at][:height, :width] = Image.fromarray(planes[at]).resize((width, height), Image.Resampling.BICUBIC)
        return {self.name: np.moveaxis(canvas, 1, self.axis).astype(value.dtype)}

    def _zoomed(self, feed: Feed, mirrored: bool, rng: np.random.Generator) -> Feed:
        value = feed[self.name]
        planes = np.moveaxis(value, self.axis, 1)[..., :: -1 if mirrored and self.mirrors else 1].astype(np.float32)
        size, zoom = np.array(planes.shape[:1:-1]), rng.uniform(0.6, 1)
        corner = rng.random(2) * (1 - zoom) * size
        box = (*corner, *(corner + zoom * size))
        flat = [Image.fromarray(plane) for plane in planes.reshape(-1, *planes.shape[2:])]
        zoomed = np.stack([np.asarray(x.resize(x.size, Image.Resampling.BICUBIC, box)) for x in flat])
        return {self.name: np.moveaxis(zoomed.reshape(planes.shape), 1, self.axis).astype(value.dtype)}


def picture_axis(values: Sequence[Array]) -> int | None:
    """The axis of the channels, if these are pictures: neighbouring pixels are alike, both down and across."""
    axis = channel_axis(values[0].shape)
    if axis is None or not is_float(values[0]):
        return None
    planes = [np.moveaxis(value, axis, 1).astype(np.float32) for value in values]
    if min(min(x.shape[2:]) for x in planes) < _LEAST_SIDE:
        return None
    # The steps between unrelated pixels would hold twice their variance.
    steps = [sum(np.square(np.diff(x, axis=side)).mean() for x in planes) for side in (2, 3)]
    return axis if max(steps) < 1.4 * sum(x.var((2, 3)).mean() for x in planes) else None


def find_views(session: Session, samples: Sequence[Feed]) -> Views | None:
    """An input is a picture if it looks like one, and if the model sees the same in it after a small shift."""
    tried, (name, *others) = list(samples[:_TRIED]), samples[0]
    axis = None if others or len(tried) < 4 else picture_axis([feed[name] for feed in tried])
    if axis is None:
        return None

    def gists(view: Callable[[Feed], Feed]) -> Array:
        return np.stack([_gist(outputs) for outputs in parallel(lambda feed: session(view(feed)), tried)])

    try:
        plain = gists(dict)
        usual = np.median(np.linalg.norm(plain - np.roll(plain, 1, 0), axis=1))
        shifts, mirrors = (
            np.median(np.linalg.norm(plain - gists(lambda feed: views.shifted(feed, 0)), axis=1)) <= _SAME * usual  # noqa: B023
            for views in (Views(name, axis), Views(name, axis, mirrors=True))
        )
    except (ModelError, ValueError) as error:
        _log.info("no views of the pictures are used, since their outputs can't be compared: %s", one_line(error))
        return None
    return Views(name, axis, bool(mirrors)) if shifts else None


def _gist(outputs: Feed) -> Array:
    """What the outputs say, apart from where in the picture they say it."""
    values = [np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in outputs.values() if is_float(x)]
    shares = np.linspace(0, 1, 64)
    return np.concatenate(
        [x.ravel() if x.ndim < 3 else np.quantile(x, shares) for x in values if x.size] or [np.zeros(1)]
    )
