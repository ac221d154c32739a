"""Keeping padding tokens out of statistics and drift."""

from dataclasses import replace

import numpy as np

from hssvd_onnx.arrays import Array, Feed, Shape, is_float
from hssvd_onnx.calibration.samples import Dataset, Samples
from hssvd_onnx.errors import ModelError
from hssvd_onnx.graph.model import Graph, declared_shape
from hssvd_onnx.graph.runtime import Session


def _mask_name(feed: Feed) -> str | None:
    masks = (name for name, value in feed.items() if "mask" in name.lower() and value.ndim == 2)
    return next((name for name in masks if feed[name].max(initial=0) == 1 and feed[name].min() >= 0), None)


def real_tokens(feed: Feed, shape: Shape) -> Array | None:
    """Which of the `[batch, tokens]` rows of a tensor are not padding, where the feed has a mask that says so."""
    name = _mask_name(feed)
    return feed[name] != 0 if name and len(shape) == 3 and feed[name].shape == shape[:2] else None


def without_padding(graph: Graph, session: Session, data: Dataset) -> Dataset:
    """Cut trailing padding off the samples, if the model gives the same outputs without it. It is most of the work."""
    mask = _mask_name(data.first)
    axes = {value.name: shape[1] for value in graph.inputs if (shape := declared_shape(value)) and len(shape) > 1}
    if mask is None or not isinstance(axes.get(mask), str):
        return data

    def trimmed(feed: Feed) -> Feed:
        length = feed[mask].shape[1]
        end = length - int(feed[mask].max(0)[::-1].argmax())
        along = [name for name, axis in axes.items() if isinstance(axis, str) and feed[name].shape[1] == length]
        return feed | {name: np.ascontiguousarray(feed[name][:, :end]) for name in along}

    sample = min(data.fit[:16], key=lambda feed: float(feed[mask].mean()))
    try:
        padded, cut = session(sample), session(trimmed(sample))
    except ModelError:
        return data
    for name, value in cut.items():
        if not is_float(value):
            return data
        whole = padded[name][tuple(map(slice, np.shape(value)))]
        if whole.shape != value.shape or not np.allclose(whole, value, 1e-3, 1e-3 * np.abs(value).max(initial=0)):
            return data
    return replace(data, fit=Samples.of(map(trimmed, data.fit)), held_out=Samples.of(map(trimmed, data.held_out)))
