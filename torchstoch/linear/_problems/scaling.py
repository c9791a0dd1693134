"""The change of units under which the stochastic methods take their steps.

A column x is read as (x − center) × scale. The model is converted back, and the penalty on a scaled weight is
l2 × scale², so the objective is still the user's.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from ..._kernels.linear.arguments import ColumnMap, Indices, SparseRows, Table, Visits
from ..._kernels.linear.losses import SQUARED
from .design import Design
from .moments import Moments
from .problem import Problem

# A column is centered if it is non-zero in this fraction of the rows. Rarer ones have means that are small beside their
# spread, and a sparse row would grow by more than a constant factor if they were.
_LEAST_CENTERED_DENSITY = 0.2
_RIDGE_A_PENALTY = 100  # Near its optimum, a classifier's loss has far less curvature than the squared loss.
_PIECE_ENTRIES = 2**18


@dataclass(frozen=True)
class Scaling:
    """`center` and `scale` have shape (columns,). The scale of a column that can tell nothing is 0."""

    center: Tensor
    scale: Tensor

    @classmethod
    def of(cls, problem: Problem, moments: Moments, ridge: float = 0.0, rarity: float = 0.5) -> "Scaling":
        """Divide each column by the root of its mean square plus a term for the penalty, which is at least `ridge`.

        The mean square is first divided by the column's density to the power `rarity`. With 0, a rare column gets a
        variance of 1, which makes the few rows that have it very long.
        """
        is_centered = (moments.density >= _LEAST_CENTERED_DENSITY) & problem.bias
        mean_square = moments.variance + moments.mean.square() * ~is_centered
        ridge = max(ridge, problem.l2 if problem.loss == SQUARED else _RIDGE_A_PENALTY * problem.l2)
        scale = (mean_square / moments.density**rarity + ridge).rsqrt().where(moments.spread(problem.bias) > 0, 0)
        dtype = problem.design.dtype  # The kernels must see the very numbers that convert the model.
        scale = scale.clamp(max=torch.finfo(dtype).max)
        return cls((moments.mean * is_centered).to(dtype).double(), scale.to(dtype).double())

    def mean_squared_length(self, moments: Moments) -> float:
        """Return that of the scaled rows."""
        return float((moments.variance + (moments.mean - self.center).square()) @ self.scale.square())

    def penalties(self, l2: float) -> Tensor:
        """Return the factor of the penalty on each scaled coefficient, of shape (columns + 1,)."""
        return torch.cat([l2 * self.scale.square(), self.scale.new_zeros(1)])

    def to_user(self, scaled: Tensor) -> Tensor:
        """Convert coefficients of the scaled columns to the user's units."""
        weights = scaled[:, :-1] * self.scale
        return torch.column_stack([weights, scaled[:, -1] - weights @ self.center])

    def from_user(self, coefficients: Tensor, moments: Moments) -> Tensor:
        """Undo `to_user`. The bias takes over from a constant column."""
        weights = coefficients[:, :-1]
        scaled = (weights / self.scale).where(self.scale > 0, 0)
        return torch.column_stack(
            [scaled, coefficients[:, -1] + weights @ self.center.where(self.scale > 0, moments.mean)]
        )

    def scale_gradient(self, gradient: Tensor) -> Tensor:
        """Convert a gradient in the user's coefficients to one in the scaled ones."""
        centered = gradient[:, :-1] - gradient[:, -1:] * self.center
        return torch.column_stack([centered * self.scale, gradient[:, -1]])

    def column_map(self, dtype: torch.dtype) -> ColumnMap:
        is_centered = (self.center != 0).numpy()
        center = self.center.to(dtype).numpy()
        return ColumnMap(center, self.scale.to(dtype).numpy(), is_centered.nonzero()[0], is_centered.cumsum() - 1)


class ScaledDesign(Design):
    """A view of the rows `picks` of a design, which may repeat, in the units of a `Scaling`."""

    def __init__(self, source: Design, scaling: Scaling, picks: Tensor | None = None) -> None:
        vars(self).update(vars(source))
        self.source = source
        self.scaling = scaling
        self.picks = torch.arange(source.rows, device=source.device) if picks is None else picks
        self.rows = len(self.picks)

    def take(self, rows: Tensor) -> Tensor:
        features = self.source.take(self.picks[rows])
        return (features - self.scaling.center.to(self.dtype)) * self.scaling.scale.to(self.dtype)

    @cached_property
    def _column_map(self) -> ColumnMap:
        return self.scaling.column_map(self.dtype)

    def pieces(self, order: Indices, multiple: int = 1) -> Iterator[tuple[Table, Visits]]:
        from ..._kernels.linear.standardised import gather

        entries_a_row = self.stored // self.source.rows + 1 + self.sparse * len(self._column_map.centered)
        size = -(-_PIECE_ENTRIES // (entries_a_row * multiple)) * multiple
        done = 0
        for table, visits in self.source.pieces(self.picks.numpy()[order], multiple):
            for start in range(0, len(visits.rows), size):
                rows = visits.rows[start : start + size]
                buffer = self._buffer(table, rows)
                gather(table, Visits(rows, rows), self._column_map, buffer)
                yield buffer, Visits(np.arange(len(rows)), order[done : done + len(rows)])
                done += len(rows)

    def _buffer(self, table: Table, rows: Indices) -> Table:
        if not self.sparse:
            return np.empty((len(rows), self.columns), table.dtype)
        entries = int((table.starts[rows + 1] - table.starts[rows]).sum()) + len(rows) * len(self._column_map.centered)
        starts = np.zeros(len(rows) + 1, table.starts.dtype)
        return SparseRows(starts, np.empty(entries, table.columns.dtype), np.empty(entries, table.values.dtype))
