"""Statistics kept on disk, so that another budget on the same model and data doesn't gather them again.

A file's name is a hash of all that went into it. Any file may be deleted at any time.
"""

import hashlib
import logging
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import numpy as np

from hssvd_onnx.analysis.sites import Site
from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.calibration.statistics import LayerStatistics, Statistics, weighted_groups
from hssvd_onnx.errors import UsageError
from hssvd_onnx.graph.graph import Graph
from hssvd_onnx.linalg.moments import Weighting
from hssvd_onnx.system.files import atomic
from hssvd_onnx.system.logs import Tolerating

_log = logging.getLogger(__name__)

MOST_BYTES = 2**32
_FORMAT = 2


def cache_path(folder: Path, graph: Graph, layers: Sequence[Site], samples: Sequence[Feed], *others: object) -> Path:
    job = version("hssvd-onnx"), _FORMAT, graph.digest(), [layer.name for layer in layers], others
    digest = hashlib.sha256(repr(job).encode())
    for name, value in (item for feed in samples for item in feed.items()):
        digest.update(repr((name, value.shape)).encode() + value.tobytes())
    return folder / f"{digest.hexdigest()[:32]}.statistics"


def cached(path: Path, layers: Sequence[Site], gather: Callable[[], Statistics]) -> Statistics:
    with (
        Tolerating(_log, "no cached statistics are used", OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
        np.load(path, allow_pickle=False) as archive,
    ):
        statistics = _unpacked(dict(archive), layers)
        path.touch()
        _log.info("reusing the statistics in %s", path)
        return statistics
    arrays = _packed(statistics := gather(), layers)
    size = sum(value.nbytes for value in arrays.values())
    with Tolerating(_log, "the statistics are not cached", OSError, UsageError):
        path.parent.mkdir(parents=True, exist_ok=True)
        if size < MOST_BYTES:
            for old in sorted(
                path.parent.glob("[0-9a-f]" * 32 + ".statistics"), key=lambda file: -file.stat().st_mtime
            ):
                if (size := size + old.stat().st_size) > MOST_BYTES:
                    old.unlink()
            with atomic(path) as scratch, scratch.open("wb") as file:
                np.savez(file, **arrays)  # type: ignore[arg-type]
    return statistics


def _packed(statistics: Statistics, layers: Sequence[Site]) -> dict[str, Array]:
    arrays = {"no_gradients": np.array(statistics.no_gradients)}
    for place, layer in enumerate(statistics.layers[layer.name] for layer in layers):
        arrays[f"{place}.importance"] = np.concatenate(layer.importance)
        arrays[f"{place}.ends"] = np.cumsum([len(shares) for shares in layer.importance])[:-1]
        for group, weighting in enumerate(layer.groups):
            arrays |= {f"{place}.{group}.{k}": np.asarray(v) for k, v in vars(weighting).items() if v is not None}
    return arrays


def _unpacked(arrays: dict[str, Array], layers: Sequence[Site]) -> Statistics:
    def weighting(stem: str) -> Weighting:
        found = {x.name: arrays[stem + x.name] for x in fields(Weighting) if stem + x.name in arrays}
        first = int(found.pop("first"))
        return Weighting(first=first, **found)

    found = {
        layer.name: LayerStatistics(
            [weighting(f"{place}.{group}.") for group in range(weighted_groups(layer))],
            np.split(arrays[f"{place}.importance"], arrays[f"{place}.ends"]),
        )
        for place, layer in enumerate(layers)
    }
    return Statistics(found, str(arrays["no_gradients"]))
