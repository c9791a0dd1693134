"""Newton's step, by conjugate gradients under a preconditioner that grows finer if they prove slow."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._problems.moments import Moments
from .._problems.products import Products
from .expansions import Expansion, SoftmaxExpansion
from .preconditioners import Hessian, Preconditioner, best_plan

_DAMPING = 1e-24
_UTMOST_DOUBT = 1e11  # The condition number that a strict solution allows for, if the Hessian is not factored.
_FORCING = 0.05  # Far from the optimum, a step is good enough once the squared residual has fallen to this fraction.
_LEAST_ITERATIONS = 20
_MOST_ITERATIONS = 500

# Costs, in the multiply-adds of a matrix product that take as long.
_DENSE_ENTRY_COST = 6
_SPARSE_ENTRY_COST = 25
_CALL_COST = 2e6
_LEAST_BUDGET = 1e9
_FIRST_BUDGET_PASSES = 5


class Direction(NamedTuple):
    """A solution of Newton's system.

    Attributes:
        step: The change in the coefficients.
        change: The change in the scores.
        decrement: −gradient · step, which is twice the fall in the objective that the step promises.
        remainder: A generous estimate of how much larger the decrement of the exact solution is.
        is_exact: The whole Hessian was factored, so that the remainder can be trusted.
    """

    step: Tensor
    change: Tensor
    decrement: float
    remainder: float
    is_exact: bool


class NewtonSystem:
    """Solves one problem's systems, keeping its preconditioner for as long as that pays."""

    def __init__(self, products: Products, moments: Moments, is_quadratic: bool) -> None:
        problem = products.problem
        self.products = products
        self.is_quadratic = is_quadratic
        spread = torch.cat([moments.spread(problem.bias), moments.mean.new_ones(1)])
        self.is_free = spread > 0
        self.is_free[-1] = problem.bias
        self.penalties = torch.full_like(spread, problem.l2)
        self.penalties[-1] = 0
        self.shift = self.penalties + _DAMPING * spread.where(self.is_free, 1)
        self.rows = sum(products.processes.gather(problem.design.rows))
        stored = sum(products.processes.gather(problem.design.stored))
        self.row_cost = stored / self.rows * (_SPARSE_ENTRY_COST if problem.design.sparse else _DENSE_ENTRY_COST)
        self.budget = 0.0
        self.spent = 0.0  # On passes, since the preconditioner was built.
        self.blocks: list[Preconditioner] = []
        self.is_exact = False
        self.is_strict = False
        self.generator = torch.Generator().manual_seed(0)

    def solve(self, gradient: Tensor, expansion: Expansion, accuracy: float) -> Direction:
        """Solve roughly, unless the decrement is below `accuracy`, in which case the remainder must be too."""
        rows = expansion.curvature.any(1).nonzero()[:, 0]
        active = self.products.total(rows.new_tensor(len(rows)))
        pass_cost = len(gradient) * self.row_cost * active + _CALL_COST
        self._prepare(expansion, len(gradient) * self.row_cost * self.rows)
        doubt = _UTMOST_DOUBT if self.is_strict and not self.is_exact else self.blocks[0].doubt
        residual = -gradient
        search = self._precondition(residual, expansion)
        size = float((residual * search).sum())
        first_size = size
        if doubt * size <= accuracy / 100:  # Iterating on a gradient of rounding errors would magnify them.
            return Direction(search, self.products.scores(search), size, doubt * abs(size), self.is_exact)

        step = torch.zeros_like(gradient)
        change = torch.zeros_like(expansion.slopes)
        decrement = 0.0
        work = 0.0
        for _ in range(int(min(max(2 * self.budget / pass_cost, _LEAST_ITERATIONS), _MOST_ITERATIONS))):
            scores, product = self._hessian_times(search, expansion, rows)
            work += pass_cost
            curvature = self.products.total(scores * expansion.times(scores)) + float((self.shift * search**2).sum())
            length = size / curvature
            step += length * search
            change.add_(scores, alpha=length)
            decrement += length * size
            residual = residual - length * product
            preconditioned = self._precondition(residual, expansion)
            previous_size = size
            size = float((residual * preconditioned).sum())
            is_rough_enough = decrement > accuracy and size <= _FORCING * first_size
            if is_rough_enough or doubt * size <= accuracy / 4:
                break
            search = preconditioned + size / previous_size * search
        self.spent += work + pass_cost
        self.budget = max(self.budget, work)
        if active < self.rows:
            change = self.products.scores(step)
        return Direction(step, change, decrement, doubt * abs(size), self.is_exact)

    def _prepare(self, expansion: Expansion, full_pass_cost: float) -> None:
        """Build a preconditioner if an exact one is affordable, or if passes have cost as much as a new one would."""
        if self.is_exact and self.is_quadratic:
            return
        row_weights = expansion.curvature[:, :1] if self.is_quadratic else expansion.curvature
        hessian = Hessian(self.products, expansion, self.shift, self.is_free, row_weights)
        active = int(self.products.total(row_weights.count_nonzero(0).max()))
        self.budget = max(self.budget, _LEAST_BUDGET, _FIRST_BUDGET_PASSES * full_pass_cost)
        plan = best_plan(hessian, active, self.budget, self.generator)
        if not self.blocks or plan.is_exact or plan.cost <= max(self.spent, _LEAST_BUDGET):
            self.blocks = plan.build()
            self.spent = 0.0
        self.is_exact = plan.is_exact

    def _precondition(self, residual: Tensor, expansion: Expansion) -> Tensor:
        parts = residual.chunk(len(self.blocks))
        step = torch.cat([block.solve(part) for block, part in zip(self.blocks, parts, strict=True)])
        # A softmax ignores what all classes share, and the penalty is least where that is 0.
        return step - step.mean(0) if isinstance(expansion, SoftmaxExpansion) else step

    def _hessian_times(self, direction: Tensor, expansion: Expansion, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the scores of `rows` along `direction`, and its product with the Hessian."""
        if isinstance(expansion, SoftmaxExpansion):
            scores = self.products.scores(direction, rows)
            product = self.products.transposed(expansion.times(scores))
        else:
            scores, product = self.products.both(direction, expansion.curvature, rows)
        return scores, (product + self.shift * direction) * self.is_free
