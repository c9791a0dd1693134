"""Products with the table and a column of ones for the bias, in float64, over the rows of all processes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..._processes import ProcessGroup
from .problem import Problem, block_count

_MOST_KERNEL_OUTPUTS = 3  # With more, a matrix product of dense rows is faster.


@dataclass
class Products:
    """Scores and factors have shape (rows, outputs), and belong to this process's rows."""

    problem: Problem
    processes: ProcessGroup

    def total(self, values: Tensor) -> float:
        """Return the sum of `values` on all processes."""
        total = values.sum().double()
        self.processes.add(total)
        return float(total)

    def scores(self, coefficients: Tensor, rows: Tensor | None = None) -> Tensor:
        """Return the scores of `rows`, or of all. Those of the other rows are 0."""
        return self._multiply(coefficients, None, rows)[0]

    def transposed(self, factors: Tensor) -> Tensor:
        """Return the sum of the rows times their factors, in the shape of coefficients."""
        return self._multiply(None, factors, factors.any(1).nonzero()[:, 0])[1]

    def both(self, coefficients: Tensor, factors: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores of `rows`, and `transposed(factors * scores)`, from one reading."""
        return self._multiply(coefficients, factors, rows)

    def _multiply(
        self, coefficients: Tensor | None, factors: Tensor | None, rows: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        design = self.problem.design
        outputs = factors.shape[1] if factors is not None else len(coefficients)  # type: ignore[arg-type]
        scores = self.problem.targets.new_zeros(0 if coefficients is None else design.rows, outputs)
        if self.problem.is_compiled and (design.sparse or outputs <= _MOST_KERNEL_OUTPUTS):
            from ..._kernels.linear.passes import multiply

            order = np.arange(design.rows) if rows is None else rows.numpy()
            blocks = block_count(outputs * design.columns, outputs * design.stored * len(order) // design.rows)
            partial = np.zeros((blocks, outputs, 0 if factors is None else design.columns + 1))
            for table, visits in design.pieces(order):
                multiply(table, visits, _or_empty(coefficients), scores.numpy(), _or_empty(factors), partial)
            sums = torch.from_numpy(partial.sum(0))
        else:
            sums = scores.new_zeros(outputs, design.columns + 1)
            for chunk in design.chunks(rows):
                features = design.take(chunk).double()
                own_scores: Tensor | float = 1.0
                if coefficients is not None:
                    own_scores = torch.addmm(coefficients[:, -1], features, coefficients[:, :-1].T)
                    scores[chunk] = own_scores
                if factors is not None:
                    own_factors = factors[chunk] * own_scores
                    sums[:, :-1] += own_factors.T @ features
                    sums[:, -1] += own_factors.sum(0)
        if factors is not None:
            self.processes.add(sums)
        return scores, sums


def _or_empty(matrix: Tensor | None) -> np.ndarray:
    return np.empty((0, 0)) if matrix is None else matrix.contiguous().numpy()
