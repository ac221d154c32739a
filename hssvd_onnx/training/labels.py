"""Labels for training: a class for each row of an output, or the values that the output should have."""

import hashlib
import os
from pathlib import Path

import numpy as np
from scipy.special import log_softmax

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.data.dataset import Dataset
from hssvd_onnx.data.readers import reading
from hssvd_onnx.drift.classes import Classes
from hssvd_onnx.drift.evaluator import DriftEvaluator
from hssvd_onnx.errors import DataError
from hssvd_onnx.options import Labels

_WEIGHT = 0.25
"""Of the labels beside the original's outputs, which say more about each sample."""


def read_labels(source: Labels) -> Array:
    """From an array, a `.npy` file, or a `.npz` file with an array named `labels`."""
    if isinstance(source, str | os.PathLike):
        with reading(Path(source)):
            loaded = np.load(source, allow_pickle=False)
            if not isinstance(loaded, np.ndarray) and "labels" not in loaded:
                raise DataError(f"{source} has no array named 'labels': it has {list(loaded)}")
            source = loaded if isinstance(loaded, np.ndarray) else loaded["labels"]
    labels = np.asarray(source)
    if labels.dtype.kind not in "fiu" or not labels.ndim or not np.isfinite(labels).all():
        raise DataError("labels must be an array of finite numbers, with a first axis that counts samples")
    return labels


class Supervision:
    """The labels of the model's first output, in the order of a data set's two parts."""

    def __init__(self, source: Labels, evaluator: DriftEvaluator, data: Dataset) -> None:
        labels, self._metric = read_labels(source), evaluator.metrics[0]
        self.name, self.digest = self._metric.name, hashlib.sha256(labels.tobytes()).hexdigest()
        if data.stream:
            raise DataError("labels can't be used with sequences that leave out the states")
        first = np.asarray(evaluator.session(data.first)[self.name])
        shape = first.shape
        rows = (shape or (1,))[0]
        if len(labels) // rows != data.read:
            raise DataError(f"there are {len(labels)} labels for {data.read * rows} samples")
        self._classes, traits = None, evaluator.readings[0].traits
        if (
            labels.dtype.kind != "f"
            and traits.axis is not None
            and traits.width > 1
            and labels[:rows].size < first.size
        ):
            self._classes = Classes(self.name, [first], traits.axis, traits.sums_to_one)
        if self._classes:
            if not 0 <= labels.min() <= labels.max() < shape[self._classes.axis]:
                raise DataError(f"labels must be classes of {self.name!r}, from 0 to {shape[self._classes.axis] - 1}")
            shape = tuple(np.delete(shape, self._classes.axis).tolist())
        if labels[:rows].size != np.prod(shape):
            raise DataError(f"a sample's label must have the shape {shape[1:]}, not {labels.shape[1:]}")
        self.fit, self.held_out = (
            [labels[place * rows : (place + 1) * rows].reshape(shape) for place in places] for places in data.places
        )

    def loss(self, labels: Array, outputs: Feed) -> float:
        value = outputs[self.name]
        if self._classes:
            loss = -log_softmax(self._classes.logits(value), 1)[range(labels.size), labels.ravel()].mean()
        else:
            loss = self._metric.loss({**outputs, self.name: labels.astype(np.float32)}, value)
        return float(_WEIGHT * loss / (self._classes or self._metric).limit)

    def gradient(self, labels: Array, outputs: Feed) -> Array:
        value = outputs[self.name]
        if self._classes:
            wanted = labels.reshape(-1, 1) == np.arange(value.shape[self._classes.axis])
            gradient = self._classes.towards(wanted, value, 1)
        else:
            gradient = self._metric.gradient({**outputs, self.name: labels.astype(np.float32)}, value)
        return np.asarray(_WEIGHT / (self._classes or self._metric).limit * gradient)
