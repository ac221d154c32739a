"""Whether a detector would do better on a smaller picture than compressed. Its outputs' shapes would change with that,
so only its owner can choose it."""

import math

import numpy as np

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.compression.context import Context
from hssvd_onnx.drift.detection import Detections
from hssvd_onnx.drift.rounding import as_tensors
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.system.threads import parallel

_STRIDE = 32
_BETTER, _USEFUL = 0.02, 0.5
"""A smaller picture must keep this much more of the detections, and at least this share."""


def smaller_picture(context: Context, share: float, compressed: Graph | None) -> str:
    """A sentence, if a picture with this share of the pixels keeps more detections than the compressed model.

    A file takes the size that it was exported at, so the smaller picture is tried in a corner of the full one.
    """
    evaluator = context.reference.evaluator
    metrics = [metric for metric in evaluator.metrics if isinstance(metric, Detections)] if evaluator else []
    if not (evaluator and metrics and (views := evaluator.data.views)) or context.method.budget == "size":
        return ""
    sides = np.delete(context.reference.feed[views.name].shape, [0, views.axis])
    step = math.gcd(_STRIDE, *sides.tolist())
    scale = float(sides.max() * math.sqrt(share) // step * step / sides.max())
    if not 0 < scale < 1:
        return ""

    def kept(session: Session, zoom: float) -> float:
        def count(feed: Feed) -> Array:
            original = as_tensors(evaluator.session(feed))
            new = as_tensors(session(views.shrunk(feed, zoom) if zoom < 1 else feed))
            return np.array([x.found_anywhere(original, new[x.name], zoom) for x in metrics])

        found, total = np.sum(list(parallel(count, evaluator.data.held_out)), (0, 1))
        return float(found / max(total, 1))

    theirs, ours = kept(evaluator.session, scale), kept(Session(compressed), 1) if compressed else 0
    if theirs < max(ours + _BETTER, _USEFUL):
        return ""
    size, other = "×".join(map(str, np.rint(scale * sides).astype(int))), f"--{context.method.budget} {share:g}"
    verdict = f"where {other} keeps {ours:.0%}" if compressed else f"and {other} can't be met"
    return (
        f"the original on pictures of {size} has {scale**2:.0%} of the MACs and keeps {theirs:.0%} of its detections, "
        f"{verdict}: consider exporting the model at a smaller size"
    )
