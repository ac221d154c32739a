"""`--simulate`: the user's own samples through the simulator of the build that is delivered."""

import zipfile
from pathlib import Path

import numpy as np

from hssvd_onnx.arrays import Array, Feed
from hssvd_onnx.compression.reference import Reference
from hssvd_onnx.data.dataset import Dataset, Samples
from hssvd_onnx.data.readers import Reader
from hssvd_onnx.data.streaming import Stream, length
from hssvd_onnx.drift.rounding import Run
from hssvd_onnx.errors import DataError
from hssvd_onnx.rknn.build import shaped
from hssvd_onnx.rknn.options import ExportOptions
from hssvd_onnx.system.files import atomic
from hssvd_onnx.system.progress import track


class Simulation:
    """The samples are read at once, so that bad ones are refused before any work. Nothing is fitted to them."""

    def __init__(self, reference: Reference, data: Dataset, options: ExportOptions) -> None:
        assert options.simulate
        source, target = options.simulate
        graph, self._path, self._progress = reference.graph, Path(target), options.progress
        states = reference.states
        reader = Reader(graph, options.input_shapes, options.preprocessing, states, reference.session)
        self._samples = Samples.of(
            feed if reader.streaming else shaped(feed, reference.feed, data) for feed in reader.feeds(source)
        )
        if reader.left_over:
            raise DataError(
                f"--simulate needs whole batches of {reader.batch}, and has {reader.left_over} samples over"
            )
        if not self._samples:
            raise DataError("--simulate was given no samples")
        self._stream = Stream(graph, reader.states) if reader.streaming else None
        if self._stream and len({length(sequence) for sequence in self._samples}) > 1:
            raise DataError("--simulate needs sequences of one length, since each output is one array")
        self._batch, self._names = reader.batch, graph.outputs

    def run(self, simulate: Run) -> Feed:
        """An array for each output, whose first axis counts the samples."""
        results = [self._rows(simulate, sample) for sample in track(self._samples, "simulating", self._progress)]
        return {name: np.concatenate([result[name] for result in results]) for name in self._names}

    def _rows(self, simulate: Run, sample: Feed) -> Feed:
        if self._stream:
            steps = [outputs for _, outputs in self._stream.roll(simulate, sample)]
            return {name: np.stack([step[name] for step in steps])[None] for name in self._names}
        return {name: self._by_sample(value) for name, value in simulate(sample).items()}

    def _by_sample(self, value: Array) -> Array:
        return value if value.shape[:1] == (self._batch,) else value[None]

    def save(self, outputs: Feed) -> None:
        """As `numpy.savez` would, which can't take every name."""
        with atomic(self._path) as scratch, zipfile.ZipFile(scratch, "w") as archive:
            for name, value in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.save(file, value)
