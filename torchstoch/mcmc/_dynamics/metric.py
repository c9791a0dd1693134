"""Metrics: a linear map L, such that LLᵀ is about the target's covariance.

Momenta live in the whitened coordinates, where they are standard normal. Every method takes and returns rows of shape
(chains, coordinates). A metric that `stack` made has one more leading dimension, for the levels of a ladder.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Diagonal(NamedTuple):
    """L is diag(scale). `scale` has the shape (coordinates,), or (chains, coordinates) if each chain has its own."""

    scale: Tensor

    def velocity(self, momentum: Tensor) -> Tensor:
        """L times each row."""
        return (_by_level(momentum, self.scale) * self.scale).view(momentum.shape)

    def force(self, gradient: Tensor) -> Tensor:
        """Lᵀ times each row."""
        return self.velocity(gradient)

    def whiten(self, offsets: Tensor) -> Tensor:
        """L⁻¹ times each row."""
        return offsets / self.scale


class Dense(NamedTuple):
    """L is `factor`, which is lower triangular, of shape (coordinates, coordinates)."""

    factor: Tensor

    def velocity(self, momentum: Tensor) -> Tensor:
        return _times(momentum, self.factor.mT)

    def force(self, gradient: Tensor) -> Tensor:
        return _times(gradient, self.factor)

    def whiten(self, offsets: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.factor.mT, offsets, upper=True, left=False)

    def log_volume(self) -> Tensor:
        """The log of the determinant of L."""
        return self.factor.diagonal().log().sum()


class LowRank(NamedTuple):
    """L is diag(scale) (I + U diag(stretches − 1) Uᵀ), where U is `axes`, of shape (coordinates, rank).

    The axes whose stretch is not 1 are orthonormal.
    """

    scale: Tensor
    axes: Tensor
    stretches: Tensor

    def velocity(self, momentum: Tensor) -> Tensor:
        return Diagonal(self.scale).velocity(self._stretched(momentum, self.stretches))

    def force(self, gradient: Tensor) -> Tensor:
        return self._stretched(Diagonal(self.scale).force(gradient), self.stretches)

    def whiten(self, offsets: Tensor) -> Tensor:
        return self._stretched(offsets / self.scale, 1 / self.stretches)

    def log_volume(self) -> Tensor:
        return self.scale.log().sum() + self.stretches.log().sum()

    def _stretched(self, rows: Tensor, stretches: Tensor) -> Tensor:
        along = Diagonal(stretches - 1).velocity(_times(rows, self.axes))
        return rows + _times(along, self.axes.mT)


Metric = Diagonal | Dense | LowRank


def from_factor(factor: Tensor) -> Diagonal | Dense:
    """The metric of a triangular factor, or of a diagonal one that is given as a vector."""
    return Diagonal(factor) if factor.ndim == 1 else Dense(factor)


def stack(metrics: Sequence[Metric]) -> Metric:
    """One metric for the chains of all levels, from one of the same kind for each level."""
    if len(metrics) == 1:
        return metrics[0]
    fields = [torch.stack([torch.atleast_2d(value) for value in values]) for values in zip(*metrics, strict=True)]
    return type(metrics[0])(*fields)


def _by_level(rows: Tensor, other: Tensor) -> Tensor:
    return rows.reshape(other.shape[0], -1, rows.shape[1]) if other.ndim == 3 else rows


def _times(rows: Tensor, matrix: Tensor) -> Tensor:
    return rows @ matrix if matrix.ndim == 2 else (_by_level(rows, matrix) @ matrix).flatten(0, 1)
