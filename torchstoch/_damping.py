"""Shrinking a step along the principal axes of a layer's units. `optim.DampedAdam` and its fused kernels share this."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

RANK = 8
"""The axes along which a step is shrunk one by one."""


class Damping(NamedTuple):
    """The matrix P = scale · (I − Σₖ cutₖ aₖ aₖᵀ).

    Attributes:
        axes: The aₖ, which are orthonormal or 0, of shape (`RANK`, units).
        cuts: Between 0 and 1, of shape (`RANK`,).
        scale: Of shape (1,).
    """

    axes: Tensor
    cuts: Tensor
    scale: Tensor

    @classmethod
    def identity(cls, units: int, like: Tensor) -> Self:
        return cls(like.new_zeros(RANK, units), like.new_zeros(RANK), like.new_ones(1))

    def apply_(self, rows: Tensor) -> Tensor:
        """Multiply a vector, or each row of a matrix, by P in place."""
        matrix = rows if rows.ndim == 2 else rows[None]
        # `out` keeps a caller's autocast away.
        along = torch.mm(matrix, self.axes.T, out=matrix.new_empty(len(matrix), RANK)).mul_(self.cuts)
        matrix.addmm_(along, self.axes, alpha=-1).mul_(self.scale)
        return rows
