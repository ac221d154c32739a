"""A site is a place in the graph that a lossy pass may rewrite: a layer, an embedding table or a recurrent cell.

Statistics, probes and the refit work on sites. They need only the rows that a site reads and writes.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hssvd_onnx.analysis.geometry import ConvGeometry
from hssvd_onnx.arrays import Array, Shape
from hssvd_onnx.graph.node import Node
from hssvd_onnx.linalg.moments import WIDEST


@dataclass(frozen=True, eq=False, kw_only=True)
class Site(ABC):
    name: str
    nodes: tuple[Node, ...]
    dtype: np.dtype[Any]
    """That of its stored weights."""
    geometry: ConvGeometry = field(default_factory=ConvGeometry)
    groups: int = 1

    @property
    @abstractmethod
    def inputs(self) -> int:
        """The number of channels that it reads."""

    @property
    @abstractmethod
    def outputs(self) -> int:
        """The number of channels in the tensor `output`."""

    @property
    def op(self) -> str:
        return self.nodes[0].op

    @property
    def is_conv(self) -> bool:
        return bool(self.geometry.kernel)

    @property
    def input(self) -> str:
        return self.nodes[0].inputs[0]

    @property
    def output(self) -> str:
        """The tensor at which a rewrite's error is measured."""
        return self.nodes[-1].output

    @property
    def columns(self) -> int:
        """The length of one group's patch."""
        return self.inputs // self.groups * self.geometry.taps

    @property
    def strip(self) -> int:
        """The width of the covariance that is kept for it: one group's channels, along the kernel's first axis."""
        return self.inputs // self.groups * (self.geometry.kernel or (1,))[0]

    @property
    def is_wide(self) -> bool:
        """Whether it has too many outputs for a full metric. It can then be factorized, but only alone."""
        return self.outputs // self.groups > WIDEST

    @property
    def is_depthwise(self) -> bool:
        return self.groups == self.inputs == self.outputs > 1

    @property
    def transposed(self) -> bool:
        return bool(self.nodes[0].attributes.get("transA"))

    def positions(self, shape: Shape) -> int:
        """The number of pixels or tokens in an output of this shape."""
        return shape[0] * math.prod(shape[2:]) if self.is_conv else math.prod(shape[:-1])

    def patches(self, x: Array, at: Array) -> Array:
        """The rows that the weight multiplies at the output positions `at`: `[len(at), taps · channels]`."""
        if self.is_conv:
            return self.geometry.patches(x, at)
        x = x.T if self.transposed else x
        return np.asarray(x.reshape(-1, x.shape[-1])[at], np.float32)

    def rows(self, y: Array, at: Array) -> Array:
        """The channels, at the positions `at`, of a tensor laid out like the output."""
        if not self.is_conv:
            return np.asarray(y.reshape(-1, y.shape[-1])[at], np.float32)
        planes = y.reshape(*y.shape[:2], -1)
        return np.asarray(planes[at // planes.shape[2], :, at % planes.shape[2]], np.float32)

    def power(self, y: Array) -> Array:
        """The squared length, at every position, of a tensor laid out like the output."""
        planes = y.reshape(*y.shape[:2], -1) if self.is_conv else y.reshape(-1, y.shape[-1], 1)
        return np.asarray(np.einsum("ncp,ncp->np", planes, planes, dtype=np.float32)).ravel()
