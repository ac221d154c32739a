"""The rewrites, each of which also runs alone: a `ModelProto` in, a new one out, and the argument unchanged."""

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto

from hssvd_onnx.analysis.model import Selection, analyze
from hssvd_onnx.arrays import Shape
from hssvd_onnx.graph.io import load_graph
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import synthetic_feeds
from hssvd_onnx.passes import float16
from hssvd_onnx.passes.exact import (
    batch_normalization,
    column_pairs,
    query_key,
    redundancy,
    thin_convolutions,
    token_selection,
    unfuse,
)
from hssvd_onnx.passes.exact.guard import ExactRewrites, Rewrite
from hssvd_onnx.targets import choose_target

__all__ = [
    "factorize",
    "fold_batch_normalization",
    "fold_query_key",
    "hoist_token_selection",
    "narrow",
    "pair_columns",
    "rearrange_thin_convolutions",
    "remove_dead_channels",
    "split_low_rank",
    "store_float16",
    "unfuse_projections",
]


class _ExactPass:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite

    def __call__(
        self,
        model: ModelProto,
        *,
        target: str = "cpu",
        dtype: str = "i8",
        input_shapes: Mapping[str, Shape] | None = None,
    ) -> ModelProto:
        graph = load_graph(model)
        feeds = synthetic_feeds(graph, session := Session(graph), input_shapes or {}, 2)
        analysis = analyze(graph, feeds[0], choose_target(target, dtype))
        return ExactRewrites(session, feeds).apply(analysis, [self._rewrite]).graph.to_model()


fold_batch_normalization = _ExactPass(batch_normalization.fold_batch_normalization)
fold_query_key = _ExactPass(query_key.fold_query_key)
hoist_token_selection = _ExactPass(token_selection.hoist_token_selection)
pair_columns = _ExactPass(column_pairs.pair_columns)
rearrange_thin_convolutions = _ExactPass(thin_convolutions.rearrange_thin_convolutions)
remove_dead_channels = _ExactPass(redundancy.remove_dead_channels)
split_low_rank = _ExactPass(redundancy.split_low_rank)
unfuse_projections = _ExactPass(unfuse.unfuse_projections)


def store_float16(model: ModelProto) -> ModelProto:
    """Store weights as float16 behind a `Cast`, as far as that leaves the outputs alone on made-up inputs."""
    graph = load_graph(model)
    return (
        float16.with_float16_weights(graph, Selection(), synthetic_feeds(graph, Session(graph), {}, 2), real=False)
        or graph
    ).to_model()


def factorize(model: ModelProto, calibration: Any, **options: Any) -> ModelProto:
    """`optimize` with low-rank forms only."""
    from hssvd_onnx.api.optimize import optimize

    return optimize(model, calibration, method="factorize", **options).model


def narrow(model: ModelProto, calibration: Any, **options: Any) -> ModelProto:
    """`optimize` with narrowing only, which adds no layers."""
    from hssvd_onnx.api.optimize import optimize

    return optimize(model, calibration, method="narrow", **options).model
