"""The two passes that a step of `AutoSGD` makes over the parameters, in PyTorch's operations or in Numba's kernels.

A row has this process's part of one parameter's weights, gradient, start x₀, lead z − x and mean square of the
gradient, all real. In half precision it also has the residual, which is what rounding has left out of the weights.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._kernels.optim.constants import PULL
from .._chunks import add_up, checksums, chunks, squared_norms, sums
from .._fused import address_table, should_fuse, suits_numba
from .._pytorch import (
    foreach_add,
    foreach_add_,
    foreach_addcmul_,
    foreach_copy_,
    foreach_div_,
    foreach_mul,
    foreach_mul_,
    foreach_sqrt,
    foreach_sqrt_,
    foreach_sub,
    foreach_sub_,
)
from .._scalars import Scalar
from .._tensors import without_infinities
from .step_finder import Move

Rows = Sequence[Sequence[Tensor]]


class Objective(NamedTuple):
    """The gradient is `sign` · grad + `l2` · weight, and `decay` · weight is added to the direction."""

    sign: float
    l2: float
    decay: float


class PlainPasses:
    """The reference, for rows of any one device and dtype. It reads nothing from the device."""

    def __init__(self, rows: Rows, objective: Objective) -> None:
        self.rows = rows
        self.objective = objective
        self.like = rows[0][2]
        self.chunks = list(chunks(rows))

    def measure(self, with_offsets: bool) -> Tensor:
        """Return ‖g‖², g·o and ‖o‖² for each row, with o its offset from the start, or else 0."""
        return add_up(self.chunks, [self._measure(chunk.columns, with_offsets) for chunk in self.chunks])

    def apply(self, move: Move, floors: Scalar) -> Tensor:
        """Take the step, with the metric D = √square + floor, and return four numbers for each row.

        They are Σ √square, the squared distances in D of the weights and of the average from the start, and the
        checksum of the new weights.
        """
        move = Move(*map(self._cast, move))
        floors = self._cast(floors).unbind() if isinstance(floors, Tensor) else floors.tolist()
        table = add_up(self.chunks, [self._apply(chunk.columns, move, floors[chunk.rows]) for chunk in self.chunks])
        return torch.column_stack([table, checksums(self.chunks)])

    def _cast(self, value: Scalar) -> Scalar:
        return value.to(self.like.device, self.like.dtype) if isinstance(value, Tensor) else value

    def _exact_weights(self, columns: list[list[Tensor]]) -> list[Tensor]:
        exact = [without_infinities(weight).to(self.like.dtype) for weight in columns[0]]
        for residuals in columns[5:]:
            foreach_add_(exact, residuals)
        return exact

    def _gradients(self, columns: list[list[Tensor]], exact: list[Tensor]) -> list[Tensor]:
        """Return the gradients times `sign`, which may be the given ones themselves."""
        sign, l2, _ = self.objective
        gradients = [gradient.to(self.like.dtype) for gradient in columns[1]]
        return foreach_add(gradients, exact, alpha=sign * l2) if l2 else gradients

    def _measure(self, columns: list[list[Tensor]], with_offsets: bool) -> Tensor:
        exact = self._exact_weights(columns) if with_offsets or self.objective.l2 else []
        gradients = self._gradients(columns, exact)
        squares = squared_norms(gradients)
        if not with_offsets:
            return torch.nn.functional.pad(squares[:, None], (0, 2))
        offsets = exact
        foreach_sub_(offsets, columns[2])
        offset_squares = squared_norms(offsets)
        foreach_mul_(offsets, gradients)
        return torch.stack([squares, self.objective.sign * sums(offsets, is_signed=True), offset_squares], 1)

    def _apply(self, columns: list[list[Tensor]], move: Move, floors: Sequence[Scalar]) -> Tensor:
        weights, _, starts, leads, squares, *residuals = columns
        sign, l2, decay = self.objective
        exact = self._exact_weights(columns) if residuals or l2 or decay else []
        gradients = foreach_mul(self._gradients(columns, exact), sign * move.clip)
        foreach_mul_(squares, move.keep)
        foreach_addcmul_(squares, foreach_mul(gradients, move.add), gradients)
        metrics = foreach_sqrt(squares)
        sizes = sums(metrics)
        foreach_add_(metrics, floors)

        changes = gradients
        foreach_div_(changes, metrics)
        if decay:
            foreach_add_(changes, exact, alpha=decay)
        foreach_mul_(changes, -move.step_size)
        foreach_add_(leads, changes)
        average_changes = foreach_mul(leads, move.fraction)
        foreach_sub_(leads, average_changes)
        foreach_mul_(changes, 1 - PULL)
        foreach_add_(changes, average_changes, alpha=PULL)
        del average_changes
        if residuals:
            foreach_add_(exact, changes)
            _round_into(weights, residuals[0], exact)
        else:
            foreach_add_(weights, changes)
            exact = self._exact_weights(columns)
        del changes, gradients

        offsets, roots = exact, metrics
        foreach_sub_(offsets, starts)
        foreach_sqrt_(roots)
        foreach_mul_(offsets, roots)
        of_weights = squared_norms(offsets)
        foreach_addcmul_(offsets, leads, roots, PULL - 1)
        return torch.stack([sizes, of_weights, squared_norms(offsets)], 1)


def _round_into(weights: list[Tensor], residuals: list[Tensor], exact: list[Tensor]) -> None:
    infinities = foreach_sub(weights, [*map(without_infinities, weights)])
    foreach_copy_(weights, exact)
    foreach_copy_(residuals, exact)
    foreach_sub_(residuals, weights)
    foreach_add_(weights, infinities)


class NumbaPasses:
    """The same for float32 rows on the CPU, with each pass in one kernel."""

    def __init__(self, rows: Rows, objective: Objective) -> None:
        from ..._kernels.optim import auto_sgd

        self.kernels = auto_sgd
        self.rows = rows
        self.objective = objective
        self.table = address_table(rows)

    def measure(self, with_offsets: bool) -> Tensor:
        sign, l2, _ = self.objective
        return torch.from_numpy(self.kernels.measure(self.table, sign, l2, with_offsets))

    def apply(self, move: Move, floors: Scalar) -> Tensor:
        settings = self.kernels.Settings(*map(np.float32, (*self.objective, *move, PULL)))
        return torch.from_numpy(self.kernels.apply(self.table, floors.astype(np.float32), settings))


def plan_passes(rows: Rows, objective: Objective, may_fuse: bool) -> list[PlainPasses | NumbaPasses]:
    """Divide the rows, in their order, into runs that one kind of pass can take together."""
    may_fuse = may_fuse and should_fuse(row[0] for row in rows)
    runs = groupby(rows, lambda row: (may_fuse and suits_numba(row), row[0].device, row[0].dtype))
    return [(NumbaPasses if is_fused else PlainPasses)(list(run), objective) for (is_fused, _, _), run in runs]
