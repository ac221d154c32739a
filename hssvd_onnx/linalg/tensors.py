"""Tucker-2 of a kernel, and a matrix as a tensor-train of three cores, which is Tucker-2 of its regrouped digits."""

import math
from collections.abc import Sequence
from itertools import product

import numpy as np

from hssvd_onnx.arrays import Array, Shape
from hssvd_onnx.linalg.balance import balanced
from hssvd_onnx.linalg.forms import Forms, Split
from hssvd_onnx.linalg.moments import Weighting


def _outer_modes(tensor: Array, steps: int) -> Split:
    """Of `[outputs, taps, inputs]`, in the Frobenius norm."""
    weight = tensor.reshape(len(tensor), -1)
    return Forms(weight, Weighting.plain(weight, (1, tensor.shape[1]))).tucker(steps)


def tucker2(kernel: Array, ranks: tuple[int, int], steps: int = 40) -> tuple[Array, Array, Array]:
    """`outputs [O, r₀]`, `core [r₀, r₁, …]` and `inputs [I, r₁]` of a `kernel [O, I, …]`."""
    tensor = np.asarray(kernel, np.float64).reshape(*kernel.shape[:2], -1).swapaxes(1, 2)
    first, core, last = _outer_modes(tensor, steps).chain(ranks[1], ranks[0])
    return (
        last,
        core.reshape(len(core), -1, len(first)).swapaxes(1, 2).reshape(len(core), -1, *kernel.shape[2:]),
        first.T,
    )


def digits(size: int, padded: bool = False) -> Shape:
    """Three sizes, as even as can be, whose product is `size`, or if `padded` a little more."""
    small = range(1, math.isqrt(size) + 2)
    triples = ((a, b, -(-size // (a * b))) for a, b in product(small[: round(size ** (1 / 3)) + 1], small))
    allowed = (triple for triple in triples if math.prod(triple) <= size * (1.04 if padded else 1))
    return tuple(sorted(min(allowed, key=lambda triple: (sum(triple), math.prod(triple)))))


class TensorTrain:
    """The tensor-trains of a matrix whose rows and columns are numbered by digits of these sizes."""

    def __init__(self, matrix: Array, rows: Shape, columns: Shape) -> None:
        self.rows, self.columns = rows, columns
        self.sizes = [a * b for a, b in zip(rows, columns, strict=True)]
        padding = [(0, math.prod(side) - size) for side, size in zip((rows, columns), matrix.shape, strict=True)]
        paired = np.pad(matrix, padding).reshape(*rows, *columns).transpose(0, 3, 1, 4, 2, 5)
        self._tensor = paired.reshape(self.sizes)

    def concentration(self) -> float:
        """The share of the energy in a quarter of the first rank. Without such structure it is about a third."""
        unfolded = self._tensor.reshape(len(self._tensor), -1)
        energies = np.linalg.eigvalsh(unfolded @ unfolded.T)[::-1]
        return float(energies[: len(energies) // 4].sum() / max(energies.sum(), 1e-30))

    def cores(self, *ranks: Sequence[int]) -> list[list[Array]]:
        """For each pair of ranks, TT-SVD's cores `[rank before, row digit, column digit, rank after]`."""
        split, result = _outer_modes(self._tensor, 1), []
        for before, after in ranks:
            last, middle, first = balanced(split.chain(after, before))
            parts = zip((first, middle, last), (1, len(middle), len(last)), self.rows, self.columns, strict=True)
            result.append([core.reshape(rank, row, column, -1) for core, rank, row, column in parts])
        return result


def tensor_train(
    matrix: Array, ranks: tuple[int, int], rows: Shape | None = None, columns: Shape | None = None
) -> list[Array]:
    """Three cores `[rank before, row digit, column digit, rank after]`. Digits that overshoot pad with zeros."""
    train = TensorTrain(np.asarray(matrix, np.float64), rows or digits(len(matrix)), columns or digits(matrix.shape[1]))
    return train.cores(ranks)[0]


def train_matrix(cores: Sequence[Array]) -> Array:
    """The matrix that the cores stand for, with any padding."""
    joined = np.einsum("xair,rbjs,scky->abcijk", *cores, optimize=True)
    return np.asarray(joined).reshape(math.prod(joined.shape[:3]), -1)
