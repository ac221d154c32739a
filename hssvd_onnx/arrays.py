"""Type aliases shared by every stage."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Shape = tuple[int, ...]
Feed = dict[str, Array]
"""One sample: an array for each model input, batch axis included."""

Count = Any
"""An integer, or an array of them that broadcasts, so that many candidates are priced at once."""


def is_float(output: object) -> bool:
    """Whether an output is a tensor of floats, and not of labels, a sequence or a map."""
    return isinstance(output, np.ndarray) and output.dtype.kind == "f"
