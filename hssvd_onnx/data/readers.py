"""Every kind of calibration data, as a stream of feeds that have been checked against the model."""

import math
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from itertools import chain, islice, product
from pathlib import Path
from typing import IO, Any, Protocol, runtime_checkable

import numpy as np
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from hssvd_onnx.arrays import Array, Feed, Shape
from hssvd_onnx.data.batching import are_independent
from hssvd_onnx.data.images import SUFFIXES, Preprocessing, read_image
from hssvd_onnx.data.states import find_states, likeliest_input, named_states
from hssvd_onnx.data.text import read_lines, read_sentences
from hssvd_onnx.errors import DataError, one_line
from hssvd_onnx.graph.fixing import fixed_inputs
from hssvd_onnx.graph.graph import Graph, declared_shape, element_type
from hssvd_onnx.graph.runtime import Session
from hssvd_onnx.graph.trace import check_shapes, fits

_ARRAYS = {".npy", ".npz"}


@runtime_checkable
class CalibrationReader(Protocol):
    """onnxruntime's `CalibrationDataReader`."""

    def get_next(self) -> Mapping[str, ArrayLike] | None: ...


Calibration = (
    str
    | os.PathLike[str]
    | Mapping[str, ArrayLike]
    | Iterable[Mapping[str, ArrayLike] | ArrayLike]
    | CalibrationReader
    | None
)
"""A path, an array, a mapping of arrays, an iterable of feeds, or a `CalibrationDataReader`."""


class Reader:
    def __init__(
        self,
        graph: Graph,
        input_shapes: Mapping[str, Shape],
        how: Preprocessing,
        states: Mapping[str, str] | None = None,
        session: Session | None = None,
    ) -> None:
        check_shapes(graph, input_shapes)
        self.declared = {value.name: declared_shape(value) for value in graph.inputs}
        self.shapes = self.declared | dict(input_shapes)
        self.dtypes = {value.name: element_type(value) for value in graph.inputs}
        self.how, self.states = how.resolved(), dict(states or {})
        """The input that each state output is fed back to. The first sample shows any that weren't given."""
        self._graph, self._fixed, self._named_states = graph, fixed_inputs(graph), named_states(graph)
        self._is_settled = False
        self.streaming = False
        """Whether the data leaves out the states, so that each of its samples is a whole sequence."""
        self.read_from: frozenset[str] = frozenset()
        self.left_over = 0
        """The samples at the end that didn't fill a batch."""
        self._session = session or Session(graph)
        self._splits: bool | None = None
        """Whether the first axis of a feed counts samples, once a run has shown it."""
        self._axes: dict[str, int] = {}
        """Where an input's batch axis goes, in a sample that comes without one."""
        sizes = {shape[0] for shape in self.declared.values() if shape}
        self.batch = size if len(sizes) == 1 and isinstance(size := sizes.pop(), int) else 1

    @property
    def _required(self) -> list[str]:
        return [name for name in self.dtypes if name not in self.states.values()]

    def _settle(self, present: Collection[str]) -> None:
        if not self._is_settled:
            self.states, self._is_settled = find_states(self._graph, self.states, present), True

    def _lacks_states(self, raw: Any) -> bool:
        return bool(self.dtypes.keys() - self._named(raw).keys())

    def feeds(self, source: Calibration) -> Iterator[Feed]:
        """Feeds of one sample each, or of one batch where the model fixes its size."""
        waiting: list[Feed] = []
        raws = map(self._without_fixed, self._raw(source))
        firsts = [deepcopy(raw) for raw in islice(raws, 2)]  # a reader may fill the same arrays again
        if firsts and not self._lacks_states(firsts[0]):
            self._axes = self._batch_axes([{k: np.asarray(v) for k, v in self._named(raw).items()} for raw in firsts])
        for index, raw in enumerate(chain(firsts, raws)):
            if self._lacks_states(raw):
                self.streaming = True
                try:
                    yield self._sequence(raw, index)
                except DataError as error:
                    state = next(iter(self.states.values()))
                    raise DataError(f"the data lacks the input {state!r}, so it must be sequences: {error}") from error
                continue
            for feed in self._conform(raw, index):
                if all(fits(value.shape, self.declared[name]) for name, value in feed.items()):
                    yield feed
                    continue
                waiting.append(feed)
                if len(waiting) == self.batch:
                    yield {name: np.concatenate([one[name] for one in waiting]) for name in feed}
                    waiting = []
        self.left_over = len(waiting)

    def _without_fixed(self, raw: Any) -> Any:
        if not isinstance(raw, Mapping):
            return raw
        for name in self._fixed.keys() & raw.keys():
            fixed, value = self._fixed[name].ravel(), np.ravel(raw[name])
            if not np.array_equal(value, np.resize(fixed, value.shape).astype(value.dtype)):
                raise DataError(f"the input {name!r} is fixed at {self._fixed[name].tolist()}, but a sample differs")
        return {name: value for name, value in raw.items() if name not in self._fixed}

    def _batch_axes(self, samples: list[Feed]) -> dict[str, int]:
        """The batch is the first axis, unless it can't be, or a run shows that the second is, as in `[steps, N, …]`."""
        options = {}
        for name, value in samples[0].items():
            if (declared := self.declared[name]) and value.ndim == len(declared) - 1:
                first = fits(value.shape, declared[1:])
                second = value.ndim > 0 and fits((len(value), 1, *value.shape[1:]), declared)
                options[name] = [0, 1] if first and second else [int(second)]
        choices = [dict(zip(options, axes, strict=True)) for axes in islice(product(*options.values()), 16)]
        alike = all(samples[-1][name].shape == samples[0][name].shape for name in options)
        pair = [
            samples[0],
            samples[-1] if alike and len(samples) > 1 else {k: np.flip(v) for k, v in samples[0].items()},
        ]
        for axes in choices if len(choices) > 1 else ():
            self._axes = axes
            parts = [
                {name: self._checked(name, value, index) for name, value in x.items()} for index, x in enumerate(pair)
            ]
            if are_independent(self._session, parts, axes):
                return axes
        return choices[0]

    def _sequence(self, raw: Any, index: int) -> Feed:
        arrays = {name: np.asarray(value) for name, value in self._named(raw).items()}
        steps = list(_stacked({name: (value.shape, _slices(value)) for name, value in arrays.items()}))
        if not steps:
            raise DataError(f"sequence {index} has no steps")
        return {
            name: np.stack([self._checked(name, np.asarray(step[name]), index) for step in steps]) for name in arrays
        }

    def _raw(self, source: Calibration) -> Iterable[Any]:
        if isinstance(source, str | os.PathLike):
            return self._path(Path(source))
        if isinstance(source, np.ndarray | Mapping):
            arrays = {name: np.asarray(value) for name, value in self._named(source).items()}
            return _stacked({name: (value.shape, _slices(value)) for name, value in arrays.items()})
        if isinstance(source, CalibrationReader):
            return iter(source.get_next, None)
        if not isinstance(source, Iterable):
            raise DataError(f"calibration data can't be of the type {type(source).__name__}")
        return source

    def _path(self, path: Path) -> Iterator[Any]:
        suffix = path.suffix.lower()
        with reading(path):
            if path.is_dir():
                files = sorted(file for file in _visible(path, set()) if file.suffix.lower() in SUFFIXES | _ARRAYS)
                if not files:
                    raise DataError(f"{path} holds no images, .npy or .npz files")
                yield from (self._files([file]) for file in files)
            elif suffix == ".npy":
                with path.open("rb") as file:
                    yield from _stacked(self._named(_stream(file)))
            elif suffix == ".npz":
                with zipfile.ZipFile(path) as archive:
                    members = self._named({name.removesuffix(".npy"): name for name in archive.namelist()})
                    yield from _stacked({name: _stream(archive.open(member)) for name, member in members.items()})
            elif suffix in SUFFIXES:
                yield self._files([path])
            elif self.how.tokenizer:
                self.read_from |= {"sentences"}
                yield from read_sentences(path, Path(self.how.tokenizer), self.shapes)
            else:
                yield from (self._files(self._listed(path, line)) for line in read_lines(path))

    def _listed(self, listing: Path, line: str) -> list[Path]:
        """The files on one line of an RKNN `dataset.txt`."""
        entries = [line] if len(self.dtypes) - len(self.states or self._named_states) == 1 else line.split()
        files = []
        for entry in (entry.strip('"').replace("\\", "/") for entry in entries):
            # os.path, unlike pathlib, takes a sentence too long for a file name as a file that isn't there.
            # macOS and Linux spell an accent in different ways.
            spellings = (entry, unicodedata.normalize("NFC", entry), unicodedata.normalize("NFD", entry))
            places = (folder / name for folder in (listing.parent, Path()) for name in spellings)
            found = next(filter(os.path.isfile, places), None)
            if found is None:
                raise DataError(f"{listing} lists {entry[:80]!r}, which is not a file (sentences need --tokenizer)")
            files.append(found)
        return files

    def _files(self, files: list[Path]) -> Any:
        if files[0].suffix.lower() == ".npz":
            with reading(files[0]), np.load(files[0], allow_pickle=False) as archive:
                return dict(archive)
        if files[0].suffix.lower() == ".npy" and len(files) < len(self._required):
            self._settle(likeliest_input(self._graph, self.states))
        self._settle(self.dtypes)
        if len(files) != len(self._required):
            raise DataError(f"the model has the inputs {self._required}, but a sample is {len(files)} file: {files[0]}")
        feed = {}
        for name, file in zip(self._required, files, strict=True):
            if file.suffix.lower() != ".npy":
                self.read_from |= {"images"}
                feed[name] = read_image(file, name, self.shapes[name], self.dtypes[name], self.how)
                continue
            with reading(file):
                feed[name] = np.load(file, allow_pickle=False)
        return feed

    def _named(self, raw: Any) -> dict[str, Any]:
        is_named = isinstance(raw, Mapping) and list(raw) != ["arr_0"]
        if not self._is_settled:
            self._settle(raw if is_named else likeliest_input(self._graph, self.states))
        names = self._required
        if not isinstance(raw, Mapping):
            if len(names) != 1:
                raise DataError(f"the model has the inputs {names}: give an array for each, by name")
            return {names[0]: raw}
        if len(names) == 1 and list(raw) == ["arr_0"]:  # what numpy calls an array saved without a name
            return {names[0]: raw["arr_0"]}
        if missing := [name for name in names if name not in raw]:
            raise DataError(f"the data has no array for the input {missing[0]!r}: it has {list(raw)}")
        kept = self.dtypes if self.dtypes.keys() <= raw.keys() else names
        return {name: raw[name] for name in (*kept, *self._fixed) if name in raw}

    def _conform(self, raw: Any, index: int) -> Iterator[Feed]:
        feed = {name: self._checked(name, np.asarray(value), index) for name, value in self._named(raw).items()}
        sizes = {len(value) for value in feed.values() if value.ndim}
        firsts = [shape[0] for shape in self.declared.values() if shape]
        free = all(isinstance(first, str) or first not in sizes for first in firsts)
        if len(sizes) == 1 and free and all(shape and len(shape) > 1 for shape in self.declared.values()):
            rows = [{name: value[row : row + 1] for name, value in feed.items()} for row in range(sizes.pop())]
            is_whole = len(rows) > 1 and all(fits(value.shape, self.declared[name]) for name, value in feed.items())
            if is_whole and self._splits is None:
                varied = rows[:: -(-len(rows) // 4)]
                self._splits = are_independent(self._session, varied, dict.fromkeys(feed, 0))
            if self._splits or not is_whole:
                yield from rows
                return
        for name, value in feed.items():
            if not fits(value.shape, self.declared[name]):
                raise self._misshapen(name, value.shape, index)
        yield feed

    def _checked(self, name: str, value: Array, index: int) -> Array:
        dtype, declared, given = self.dtypes[name], self.declared[name], value.shape
        if value.dtype.kind not in {"f": "f", "i": "iub", "u": "iub", "b": "iub"}.get(dtype.kind, dtype.kind):
            raise DataError(f"the input {name!r} takes {dtype.name}, but the data is {value.dtype.name}")
        with np.errstate(over="ignore"):
            cast = np.asarray(value, dtype, order="C")
        if dtype.kind == "f" and not np.isfinite(cast).all():
            raise DataError(f"sample {index} of {name!r} holds NaN or infinity")
        if dtype.kind != "f" and not np.array_equal(cast, value):
            raise DataError(f"sample {index} of {name!r} holds values that don't fit {dtype.name}")
        if declared is None:
            return cast
        cast = np.expand_dims(cast, self._axes.get(name, 0)) if cast.ndim == len(declared) - 1 else cast
        if not fits(cast.shape, ("batch", *declared[1:]) if declared else ()):
            raise self._misshapen(name, given, index)
        return cast

    def _misshapen(self, name: str, shape: Shape, index: int) -> DataError:
        return DataError(f"sample {index} of {name!r} has the shape {shape}, but the model takes {self.declared[name]}")


def _visible(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """The files at any depth that aren't hidden. Linked folders are followed, each once."""
    seen.add(folder.resolve())
    for path in sorted(path for path in folder.iterdir() if not path.name.startswith(".")):
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from _visible(path, seen)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(f"can't read {path}: {error.strerror or one_line(error)}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"{path} is damaged, or is not an array of numbers: {one_line(error)}") from error


def _stacked(arrays: Mapping[str, tuple[Shape, Iterator[Array]]]) -> Iterator[Feed]:
    """Samples from arrays whose first axis counts them. A scalar belongs to every sample."""
    counts = {name: shape[0] for name, (shape, _) in arrays.items() if shape}
    if len(set(counts.values())) != 1:
        raise DataError(f"the arrays must hold the same number of samples along their first axis, not {counts}")
    for values in zip(*(rows for _, rows in arrays.values()), strict=False):
        yield dict(zip(arrays, values, strict=True))


def _slices(array: Array) -> Iterator[Array]:
    while not array.ndim:
        yield array
    yield from array


def _stream(file: IO[bytes]) -> tuple[Shape, Iterator[Array]]:
    """The shape of a `.npy` stream, and its samples, read one at a time."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, fortran, dtype = read_header(file)
    if fortran or not shape or dtype.hasobject:
        file.seek(0)
        return shape, _slices(npy.read_array(file, allow_pickle=False))
    size = math.prod(shape[1:]) * dtype.itemsize
    return shape, (np.frombuffer(file.read(size), dtype).reshape(shape[1:]) for _ in range(shape[0]))
