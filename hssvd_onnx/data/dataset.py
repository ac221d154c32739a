"""Splitting a stream of feeds into those that fits may see and those held out, in bounded memory."""

import hashlib
import heapq
import tempfile
import threading
import weakref
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any, NamedTuple, overload

import numpy as np

from hssvd_onnx.arrays import Array, Feed, Shape
from hssvd_onnx.data.groups import Likeness
from hssvd_onnx.data.padding import Padding
from hssvd_onnx.data.streaming import Stream
from hssvd_onnx.data.views import Views
from hssvd_onnx.errors import DataError

MIN_SAMPLES = 32
"""The least number of distinct samples that a lossy rewrite needs."""
MAX_FIT, MAX_HELD_OUT = 1024, 256
MOST_TO_TRAIN = 1_000_000, 2048
_Record = tuple[int, list[tuple[str, Shape, np.dtype[Any]]]]


class _Entry(NamedTuple):
    key: int
    place: int
    record: _Record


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
    groups: Array
    """For each held-out sample, a number that it shares with those that are nearly the same."""
    count: int
    """Distinct samples read."""
    unlike: int
    """How many groups of like samples those make."""
    read: int
    """Samples read, with their duplicates."""
    places: tuple[Sequence[int], Sequence[int]]
    """Where each sample of the two parts stood among those read."""
    digest: str
    """Of the samples, in any order."""
    is_real: bool = True
    read_from: frozenset[str] = frozenset()
    """Which of "images" and "sentences" were among the files."""
    stream: Stream | None = None
    """For a streaming model. The samples counted and held out are then whole sequences."""
    sequences: Sequence[Feed] = ()
    """Those that `fit` has some steps of."""
    constants: Feed = field(default_factory=dict)
    """The inputs that hold one and the same number in every sample."""
    padding: Padding | None = None
    views: Views | None = None

    @classmethod
    def synthetic(cls, feeds: Sequence[Feed]) -> "Dataset":
        count, places = len(feeds), range(len(feeds))
        return cls(feeds[0], feeds, feeds, np.arange(count), count, count, count, (places, places), "", is_real=False)

    @property
    def usual(self) -> "Dataset":
        """The samples that are kept where nothing is trained."""
        held_out, groups = self.held_out[:MAX_HELD_OUT], self.groups[:MAX_HELD_OUT]
        return replace(self, fit=self.fit[:MAX_FIT], held_out=held_out, groups=groups)

    def without(self, names: Collection[str]) -> "Dataset":
        """The same samples for a model that lacks these inputs."""

        def less(feed: Feed) -> Feed:
            return {name: value for name, value in feed.items() if name not in names}

        fit, held_out, sequences = (Samples.of(map(less, part)) for part in (self.fit, self.held_out, self.sequences))
        padding = None if self.padding and self.padding.source in names else self.padding
        return replace(self, first=less(self.first), fit=fit, held_out=held_out, sequences=sequences, padding=padding)

    def require(self, least: int, purpose: str) -> None:
        if self.count < least:
            raise DataError(f"too few samples: {purpose} needs {least} different ones, and the data has {self.count}")
        if self.unlike < least:
            raise DataError(
                f"too few samples: {purpose} needs {least} different ones, and these {self.count} are near copies of "
                f"only {self.unlike}, as a video's frames are; if they are independent, give --trust-data"
            )


def split(feeds: Iterable[Feed], hold_out: bool = True, whole: bool = False, grouped: bool = True) -> Dataset:
    """Hold out a fifth by a hash of content, and keep the samples of each part whose hashes are largest.

    So neither the order of the data nor its duplicates matter, and any prefix of a part is a random subset. If
    `grouped`, samples that are nearly the same end up on one side.
    """
    spill, first, place = _Spill(), None, 0
    seen: set[int] = set()
    parts: tuple[list[_Entry], ...] = ([], [])
    for place, feed in enumerate(feeds):
        first = first or feed
        key = _digest(feed)
        if key in seen:
            continue
        seen.add(key)
        side = hold_out and _is_held_out(key)
        if len(parts[side]) < (MOST_TO_TRAIN if whole else (MAX_FIT, MAX_HELD_OUT))[side]:
            heapq.heappush(parts[side], _Entry(key, place, spill.write(feed)))
        elif key > parts[side][0].key:
            heapq.heapreplace(parts[side], _Entry(key, place, spill.write(feed)))
    if first is None:
        raise DataError("the calibration data holds no samples")
    fit, held_out = (sorted(heap, reverse=True) for heap in parts)
    groups, unlike = list(range(len(held_out))), len(seen)
    if hold_out:
        fit, held_out, groups, unlike = _by_groups(fit, held_out, spill, grouped)
    return Dataset(
        first=first,
        fit=Samples([entry.record for entry in fit], spill),
        held_out=Samples([entry.record for entry in held_out], spill),
        groups=np.array(groups),
        count=len(seen),
        unlike=unlike,
        read=place + 1,
        places=([entry.place for entry in fit], [entry.place for entry in held_out]),
        digest=f"{sum(seen):x}",
    )


def _is_held_out(key: int) -> bool:
    return key % 5 == 0


def _by_groups(
    fit: list[_Entry], held_out: list[_Entry], spill: _Spill, grouped: bool
) -> tuple[list[_Entry], list[_Entry], list[int], int]:
    """Both parts again, each held-out sample's group, and the number of groups. A group goes where its first does."""
    usual = sorted([*fit[:MAX_FIT], *held_out[:MAX_HELD_OUT]], key=lambda entry: entry.place)
    likeness = Likeness(Samples([entry.record for entry in usual], spill)) if grouped else None
    members: dict[int, list[_Entry]] = {}
    numbers = likeness.groups() if likeness else range(len(usual))
    for entry, number in sorted(zip(usual, numbers, strict=True), reverse=True):
        members.setdefault(number, []).append(entry)
    sides = [[group for group in members.values() if _is_held_out(group[0].key) == side] for side in (False, True)]
    while len(sides[1]) < min(3, len(members) // 2):  # by chance, a small set can have next to none
        sides[1].append(sides[0].pop())
    # One of each group comes before a second of any, so that a prefix is as varied as it can be.
    new_fit, new_held_out = (
        [(number, entry) for turn in zip_longest(*side) for number, entry in enumerate(turn) if entry]
        for side in (sides[0] or sides[1], sides[1] or sides[0])
    )
    groups = [number for number, _ in new_held_out]
    more_fit, more_held_out = fit[MAX_FIT:], held_out[MAX_HELD_OUT:]
    if likeness and len(members) < 0.9 * len(usual):  # of the samples that only training uses, none may leak either
        places = {entry.place for _, entry in new_held_out}
        points = likeness.points[[entry.place in places for entry in usual]]
        more_fit = [x for x in (*more_fit, *more_held_out) if not likeness.is_near(spill.read(x.record), points)]
        more_held_out = []
    groups += range(len(members), len(members) + len(more_held_out))
    return [*(x for _, x in new_fit), *more_fit], [*(x for _, x in new_held_out), *more_held_out], groups, len(members)


def _digest(feed: Feed) -> int:
    digest = hashlib.sha256()
    for name in sorted(feed):
        digest.update(feed[name].tobytes())
    return int.from_bytes(digest.digest()[:16], "big")
