"""Where a run of training stands, in a file that a later run of the same job takes up."""

import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hssvd_onnx.arrays import Array
from hssvd_onnx.errors import DataError
from hssvd_onnx.system.files import atomic


@dataclass
class Checkpoint:
    weights: list[Array]
    best: list[Array]
    first_loss: float
    best_loss: float
    seconds: float = 0
    steps: float = 0
    setbacks: float = 0
    """How often the held-out loss has stalled, each of which lowers the step size."""

    def save(self, path: Path) -> None:
        figures = [self.first_loss, self.best_loss, self.seconds, self.steps, self.setbacks]
        with atomic(path) as scratch, scratch.open("wb") as file:
            np.savez(file, np.array(figures), *self.weights, *self.best)

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        try:
            with np.load(path, allow_pickle=False) as archive:
                figures, *arrays = archive.values()
        except (OSError, ValueError, EOFError, zipfile.BadZipFile) as error:
            raise DataError(f"the checkpoint {path} is damaged: delete it to start again") from error
        return cls(arrays[: len(arrays) // 2], arrays[len(arrays) // 2 :], *figures.tolist())
