"""The inputs as the board will give them: before `--mean` and `--std`, which move into the model."""

from collections.abc import Collection
from typing import Any

import numpy as np

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.data.images import Preprocessing, channel_axis
from hssvd_onnx.errors import UsageError


class BoardInputs:
    def __init__(self, feed: Feed, images: Collection[str], how: Preprocessing) -> None:
        self._how, self._feed = how.resolved(), feed
        self._axes = {
            name: axis
            for name, value in feed.items()
            if name in images and (axis := channel_axis(value.shape)) and value.dtype.kind == "f"
        }
        self.channels_last = [name for name, axis in self._axes.items() if axis == 3]
        normalised = self._axes if self._how.mean or self._how.std else {}
        self._statistics = {name: self._how.statistics(feed[name].shape[axis]) for name, axis in normalised.items()}
        if (self._how.mean or self._how.std) and not self._axes:
            raise UsageError("--mean and --std apply to image inputs, and the model has none")
        if (how.bgr or how.resize) and not self._statistics:
            raise UsageError("--bgr and --resize describe the board's images, so they need --mean and --std")

    def raw(self, feed: Feed) -> list[Array]:
        arrays = []
        for name in self._feed:
            value = feed[name].transpose(0, 3, 1, 2) if name in self.channels_last else feed[name]
            if name in self._statistics:
                mean, std = (x[:, None, None] for x in self._statistics[name])
                value = value * std + mean
            arrays.append(value)
        return arrays

    @property
    def image_size(self) -> list[int] | None:
        return next(
            (list(x.shape[2:]) for name, x in zip(self._feed, self.raw(self._feed), strict=True) if name in self._axes),
            None,
        )

    @property
    def normalisation(self) -> dict[str, Any]:
        if not self._statistics:
            return {}
        channels = {name: (value.shape[1:] or (1,))[0] for name, value in self._feed.items()}
        pairs = [self._statistics.get(name, (np.zeros(count), np.ones(count))) for name, count in channels.items()]
        return {"mean_values": [mean.tolist() for mean, _ in pairs], "std_values": [std.tolist() for _, std in pairs]}

    @property
    def description(self) -> list[dict[str, Any]]:
        inputs = []
        for name, value in zip(self._feed, self.raw(self._feed), strict=True):
            entry: dict[str, Any] = {"name": name, "shape": list(value.shape), "type": value.dtype.name}
            if value.ndim == 4:
                entry |= {"shape": list(value.transpose(0, 2, 3, 1).shape), "layout": "NHWC"}
            if name in self._statistics:
                mean, std = (x.astype(float).round(6).tolist() for x in self._statistics[name])
                entry |= {
                    "type": "uint8",
                    "mean": mean,
                    "std": std,
                    "order": "BGR" if self._how.bgr else "RGB",
                    "resize": self._how.resize,
                }
            inputs.append(entry)
        return inputs
