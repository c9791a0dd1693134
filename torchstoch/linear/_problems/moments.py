"""The mean and variance of each column, from one pass that costs only the non-zeros."""

import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from ..._processes import ProcessGroup
from .problem import Problem, block_count


@dataclass(frozen=True)
class Moments:
    """Weighted moments, each of shape (columns,). The variance of a constant column is exactly 0.

    Attributes:
        mass: The total weight of the rows.
        density: The fraction of that weight in the rows where a column is not 0.
    """

    mass: float
    mean: Tensor
    variance: Tensor
    density: Tensor

    @classmethod
    def of(cls, problem: Problem, weights: Tensor | None = None) -> "Moments":
        """Measure the columns under `weights`, of shape (rows,), or under the problem's own."""
        design = problem.design
        if weights is None and not problem.sample_weight.all():  # Rows of no weight are skipped below.
            design.check_finite()
        weights = problem.row_weights if weights is None else weights.contiguous()
        # Offsets from a real row keep their digits, where the squares of timestamps would cancel.
        origin = design.take(weights.argmax()[None])[0].double()
        sums = _sum_powers(problem, weights, origin)
        mass = float(sums[0, -1])
        if mass == 0:
            return cls.empty(origin)
        non_zero, first, second = sums[:, :-1] / mass
        zeros = (mass - sums[0, :-1]).clamp(min=0) / mass
        shift = first - zeros * origin
        variance = second + zeros * origin.square() - shift.square()
        if not math.isfinite(variance.sum()):
            design.check_finite()
            raise ValueError("X has values whose squares overflow; divide its largest columns by a power of 10")
        return cls(mass, origin + shift, variance.clamp(min=0), non_zero)

    @classmethod
    def of_all(cls, problem: Problem, processes: ProcessGroup) -> "Moments":
        """Measure the columns over all processes, which are weighted by their parts of the objective."""
        return replace(cls.of(problem), mass=processes.weight).gathered(processes)

    @classmethod
    def empty(cls, row: Tensor) -> "Moments":
        """Return the moments of no rows that are like `row`."""
        return cls(0.0, *row.new_zeros(3, len(row)))

    def equals(self, other: "Moments") -> bool:
        return self.mass == other.mass and self.mean.equal(other.mean) and self.variance.equal(other.variance)

    def merged(self, other: "Moments") -> "Moments":
        """Return the moments of the rows of both."""
        if self.mass == 0 or other.mass == 0:
            return self if self.mass else other
        fraction = other.mass / (self.mass + other.mass)
        shift = other.mean - self.mean
        variance = self.variance.lerp(other.variance, fraction) + fraction * (1 - fraction) * shift.square()
        density = self.density.lerp(other.density, fraction)
        return Moments(self.mass + other.mass, self.mean + fraction * shift, variance, density)

    def gathered(self, processes: ProcessGroup) -> "Moments":
        """Return the moments of the rows of all processes, whose weights must be on one scale."""
        if processes.size == 1:
            return self
        parts = processes.gather((self.mass, torch.stack([self.mean, self.variance, self.density]).cpu()))
        return reduce(Moments.merged, [Moments(mass, *columns.to(self.mean.device)) for mass, columns in parts])

    def spread(self, bias: bool) -> Tensor:
        """Return each column's mean square, less the part that a bias, if there is one, can stand in for."""
        return self.variance if bias else self.variance + self.mean.square()


def _sum_powers(problem: Problem, weights: Tensor, origin: Tensor) -> Tensor:
    """Return what the kernel `sum_powers` sums, of shape (3, columns + 1)."""
    design = problem.design
    rows = weights.nonzero()[:, 0]
    if not problem.is_compiled:
        sums = origin.new_zeros(3, design.columns + 1)
        zeros = origin.new_zeros(design.columns)
        for chunk in design.chunks(rows):
            features = design.take(chunk).double()
            offsets = (features - origin) * (features != 0)
            zeros += weights[chunk] @ (features == 0).double()
            sums[1, :-1] += weights[chunk] @ offsets
            sums[2, :-1] += weights[chunk] @ offsets.square()
        sums[0] = weights.sum()
        sums[0, :-1] -= zeros
        return sums

    from ..._kernels.linear.passes import sum_powers

    blocks = block_count(3 * design.columns, design.stored * len(rows) // design.rows)
    partial = np.zeros((blocks, 3, design.columns + 1))
    for table, visits in design.pieces(rows.numpy()):
        sum_powers(table, visits, weights.numpy(), origin.numpy(), partial)
    return torch.from_numpy(partial.sum(0))
