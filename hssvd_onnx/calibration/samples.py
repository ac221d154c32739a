"""Splitting a stream of feeds into those that fits may see and those held out, in bounded memory."""

import hashlib
import heapq
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, overload

import numpy as np

from hssvd_onnx.arrays import Feed, Shape
from hssvd_onnx.calibration.streaming import Stream
from hssvd_onnx.errors import DataError

MIN_SAMPLES = 32
"""The least number of distinct samples that a lossy rewrite needs."""
MAX_FIT, MAX_HELD_OUT = 1024, 256
MOST_TO_TRAIN = 1_000_000, 2048
_Record = tuple[int, list[tuple[str, Shape, np.dtype[Any]]]]


class _Spill:
    """A temporary file of feeds, which has no name and so can't be left behind."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(), threading.Lock()  # noqa: SIM115
        weakref.finalize(self, self._file.raw.close)  # what a full disk left in the buffer is of no use

    def write(self, feed: Feed) -> _Record:
        offset = self._file.seek(0, 2)
        try:
            self._file.writelines(value.tobytes() for value in feed.values())
            self._file.flush()
        except OSError as error:
            raise DataError(f"can't keep the samples in {tempfile.gettempdir()}: {error.strerror}") from error
        return offset, [(name, value.shape, value.dtype) for name, value in feed.items()]

    def read(self, record: _Record) -> Feed:
        feed = {name: np.empty(shape, dtype) for name, shape, dtype in record[1]}
        with self._lock:
            self._file.seek(record[0])
            for value in feed.values():
                self._file.readinto(value.reshape(-1).view(np.uint8).data)
        return feed


class Samples(Sequence[Feed]):
    """Feeds on disk, read when asked for."""

    def __init__(self, records: Sequence[_Record], spill: _Spill) -> None:
        self._records, self._spill = records, spill

    @classmethod
    def of(cls, feeds: Iterable[Feed]) -> "Samples":
        spill = _Spill()
        return cls([spill.write(feed) for feed in feeds], spill)

    def __len__(self) -> int:
        return len(self._records)

    @overload
    def __getitem__(self, index: int) -> Feed: ...
    @overload
    def __getitem__(self, index: slice) -> "Samples": ...
    def __getitem__(self, index: int | slice) -> "Feed | Samples":
        if isinstance(index, slice):
            return Samples(self._records[index], self._spill)
        return self._spill.read(self._records[index])


@dataclass(frozen=True)
class Dataset:
    first: Feed
    """The first sample as it was given, whose shape is the one that costs are counted at."""
    fit: Sequence[Feed]
    held_out: Sequence[Feed]
    count: int
    """Distinct samples read."""
    read: int
    """Samples read, with their duplicates."""
    places: tuple[Sequence[int], Sequence[int]]
    """Where each sample of the two parts stood among those read."""
    digest: str
    """Of the samples, in any order."""
    stream: Stream | None = None
    """For a streaming model. The samples counted and held out are then whole sequences."""

    @property
    def usual(self) -> "Dataset":
        """The samples that are kept where nothing is trained."""
        return replace(self, fit=self.fit[:MAX_FIT], held_out=self.held_out[:MAX_HELD_OUT])

    def require(self, least: int, purpose: str) -> None:
        if self.count < least:
            raise DataError(f"too few samples: {purpose} needs {least} different ones, and the data has {self.count}")


def split(feeds: Iterable[Feed], hold_out: bool = True, whole: bool = False) -> Dataset:
    """Hold out a fifth by a hash of content, and keep the samples of each part whose hashes are largest.

    So neither the order of the data nor its duplicates matter, and any prefix of a part is a random subset.
    """
    spill, first, place = _Spill(), None, 0
    seen: set[int] = set()
    parts: tuple[list[tuple[int, int, _Record]], ...] = ([], [])
    for place, feed in enumerate(feeds):
        first = first or feed
        key = _digest(feed)
        if key in seen:
            continue
        seen.add(key)
        side = hold_out and key % 5 == 0
        if len(parts[side]) < (MOST_TO_TRAIN if whole else (MAX_FIT, MAX_HELD_OUT))[side]:
            heapq.heappush(parts[side], (key, place, spill.write(feed)))
        elif key > parts[side][0][0]:
            heapq.heapreplace(parts[side], (key, place, spill.write(feed)))
    if first is None:
        raise DataError("the calibration data holds no samples")
    fit, held_out = (sorted(heap, reverse=True) for heap in parts)
    while hold_out and len(held_out) < min(3, len(seen) // 2):  # by chance, a small set can have next to none
        held_out.append(fit.pop())
    fit, held_out = fit or held_out, held_out or fit
    return Dataset(
        first,
        Samples([record for *_, record in fit], spill),
        Samples([record for *_, record in held_out], spill),
        len(seen),
        place + 1,
        ([entry[1] for entry in fit], [entry[1] for entry in held_out]),
        f"{sum(seen):x}",
    )


def _digest(feed: Feed) -> int:
    digest = hashlib.sha256()
    for name in sorted(feed):
        digest.update(feed[name].tobytes())
    return int.from_bytes(digest.digest()[:16], "big")
