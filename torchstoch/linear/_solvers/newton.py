"""Newton's method, which the defaults use to reach the optimum, and which bounds the distance that is left."""

import math

import torch
from torch import Tensor

from ..._kernels.linear.losses import HINGE, SQUARED
from ..._processes import ProcessGroup
from .._problems.moments import Moments
from .._problems.problem import Problem
from .._problems.products import Products
from .expansions import Expansion, Hinge, Logistic, NewtonLoss, Softmax, Squared
from .newton_system import Direction, NewtonSystem

_SLACK_FRACTION = 0.3  # A smoothed loss is tightened once the decrement is this fraction of what smoothing costs.
_FLAT_SLOPE = 0.05  # A line search ends once the slope has fallen to this fraction.
_MOST_TRIALS = 60
_PATIENCE = 100  # Iterations in a row that may bring neither a better model nor a better bound.
_NEGLIGIBLE = 1e-7  # Below this fraction of its first objective a fit counts as perfect, and tolerances stop shrinking.
_MOST_RATIO = 100  # Between the first losses of outputs that share a run.
_MODEL_COPIES = 48  # About as many sets of coefficients are held at once,
_SCORE_COPIES = 16  # and of the scores.


class Newton:
    """Minimises a problem's objective to within a fraction `tol`. Each class of an SVM is a problem of its own.

    So is each group of a regression's outputs that are of like size, for a tolerance on the sum of all would say
    nothing of the small ones.

    Args:
        problem: This process's rows.
        moments: Those of the columns, over all processes.
        start: Coefficients to start from.
        processes: They are weighted by their rows' parts of the objective.
    """

    def __init__(
        self, problem: Problem, moments: Moments, start: Tensor, tol: float, processes: ProcessGroup | None = None
    ) -> None:
        self.check_memory(problem)
        products = Products(problem, processes or ProcessGroup())
        losses: list[NewtonLoss]
        if problem.loss == SQUARED:
            first_losses = problem.first_losses(processes)
            self.groups = _groups_of_like_size(first_losses.tolist())
            losses = [Squared(products, problem.targets[:, group]) for group in self.groups]
            firsts = [float(first_losses[group].sum()) for group in self.groups]
        else:
            losses = _classifier_losses(products)
            outputs = list(range(problem.outputs))
            self.groups = [outputs] if len(losses) == 1 else [[each] for each in outputs]
            firsts = [problem.first_objective() / len(losses)] * len(losses)
        self.negligible = _NEGLIGIBLE * sum(firsts)
        self.runs = [
            _Run(loss, moments, start[group], tol, _NEGLIGIBLE * first)
            for loss, group, first in zip(losses, self.groups, firsts, strict=True)
        ]

    @staticmethod
    def check_memory(problem: Problem) -> None:
        problem.check_memory(_MODEL_COPIES, _SCORE_COPIES // 4 if problem.loss == HINGE else _SCORE_COPIES)

    def iterate(self) -> None:
        """Take a step in each run that is not over."""
        for run in self.runs:
            if not run.is_over:
                run.iterate()

    def finish(self) -> None:
        while not self.is_over:
            self.iterate()

    def accepts(self, objective: float, tol: float) -> bool:
        """Say whether `objective` is known to be within a fraction `tol` of the optimum."""
        return objective - sum(run.estimate for run in self.runs) <= tol * max(objective, self.negligible)

    def accepts_each_output(self, coefficients: Tensor, tol: float) -> bool:
        """Say whether each group of a regression's outputs is within `tol` of its own optimum."""
        if len(self.runs) == 1 or not isinstance(self.runs[0].loss, Squared):
            return True
        return all(run.accepts(coefficients[group], tol) for run, group in zip(self.runs, self.groups, strict=True))

    def gap(self, objective: float) -> float | None:
        """Return a proven bound on how far `objective` is above the optimum, or None if nothing is known."""
        bound = sum(run.bound for run in self.runs)
        return max(objective - bound, 0.0) if bound > 0 or objective <= self.negligible else None

    @property
    def is_over(self) -> bool:
        return all(run.is_over for run in self.runs)

    @property
    def coefficients(self) -> Tensor:
        """The best so far."""
        grouped = torch.cat([run.best for run in self.runs])
        outputs = torch.tensor([output for group in self.groups for output in group], device=grouped.device)
        return grouped[outputs.argsort()]

    @property
    def objective(self) -> float:
        return sum(run.objective for run in self.runs)

    @property
    def converged(self) -> bool:
        return all(run.converged for run in self.runs)


def _groups_of_like_size(sizes: list[float]) -> list[list[int]]:
    groups: list[list[int]] = []
    for output in sorted(range(len(sizes)), key=sizes.__getitem__):
        if not groups or sizes[output] > _MOST_RATIO * sizes[groups[-1][0]]:
            groups.append([])
        groups[-1].append(output)
    return groups


def _classifier_losses(products: Products) -> list[NewtonLoss]:
    problem = products.problem
    labels = problem.targets
    if problem.loss == HINGE:
        classes = range(problem.outputs) if problem.outputs > 1 else [1]
        return [Hinge(products, 2 * (labels == each).double() - 1) for each in classes]
    return [Logistic(products, 2 * labels - 1) if problem.outputs == 1 else Softmax(products, labels.long())]


class _Run:
    """Newton's method on one loss.

    Attributes:
        best: The coefficients with the least `objective` so far.
        bound: A proven lower bound on the optimum.
        estimate: A lower bound that also trusts the remainder of conjugate gradients. It serves where the penalty is
            too weak for the gradient to prove anything, and there are too many columns to factor the Hessian.
    """

    def __init__(self, loss: NewtonLoss, moments: Moments, start: Tensor, tol: float, negligible: float) -> None:
        self.loss = loss
        self.products = loss.products
        self.problem = loss.products.problem
        self.system = NewtonSystem(self.products, moments, loss.is_quadratic)
        self.tol = tol
        self.negligible = negligible
        self.coefficients = start * self.system.is_free
        if self.problem.bias:  # It takes over from the constant columns.
            self.coefficients[:, -1] += (start - self.coefficients)[:, :-1] @ moments.mean
        if isinstance(loss, Softmax):
            self.coefficients -= self.coefficients.mean(0)
        if self.coefficients[:, :-1].any():
            self.scores = self.products.scores(self.coefficients)
        else:
            self.scores = self.coefficients[:, -1].repeat(self.problem.design.rows, 1)
        self.best = self.coefficients
        self.objective = self._objective(self.coefficients, self.scores)
        self.bound = 0.0
        self.estimate = 0.0
        self.idle_iterations = 0

    def _objective(self, coefficients: Tensor, scores: Tensor) -> float:
        return self.loss.value(scores) + self.problem.penalty(coefficients)

    def accepts(self, coefficients: Tensor, tol: float) -> bool:
        objective = self._objective(coefficients, self.products.scores(coefficients))
        return objective - self.estimate <= tol * max(objective, self.negligible)

    @property
    def allowed_gap(self) -> float:
        return self.tol * max(self.objective, self.negligible)

    @property
    def converged(self) -> bool:
        return self.objective - self.estimate <= self.allowed_gap

    @property
    def is_over(self) -> bool:
        return self.converged or self.idle_iterations >= _PATIENCE

    def iterate(self) -> None:
        gap_before = self.objective - self.estimate
        expansion = self.loss.expand(self.scores)
        gradient = self._gradient(expansion.slopes)
        slack = self.loss.slack(self.scores)
        accuracy = max(self.allowed_gap / 2, _SLACK_FRACTION * slack)
        direction = self.system.solve(gradient, expansion, accuracy)
        is_near = direction.decrement <= accuracy
        if is_near:
            self._raise_bounds(expansion, direction)
        length = 1.0 if direction.decrement <= self.allowed_gap / 1e4 else self._search_line(direction)
        self.coefficients = self.coefficients + length * direction.step
        self.scores = self.scores + length * direction.change
        if is_near and slack > self.allowed_gap / 4:
            self.loss.tighten(self.scores)
        for stretch in {1.0, self.loss.best_stretch(self.scores)}:
            objective = self._objective(stretch * self.coefficients, stretch * self.scores)
            if objective <= self.objective * (1 + 1e-14):
                self.best = stretch * self.coefficients
                self.objective = objective
        if self.converged and self.objective - self.bound > self.allowed_gap and not self.system.is_strict:
            # Nothing is proven, and conjugate gradients can pause before a flat direction, so they go much further.
            self.system.is_strict = True
            self.estimate = self.bound
        has_gained = self.objective - self.estimate < gap_before - self.allowed_gap / 1e3
        self.idle_iterations = 0 if has_gained else self.idle_iterations + 1

    def _gradient(self, slopes: Tensor) -> Tensor:
        return (self.products.transposed(slopes) + self.system.penalties * self.coefficients) * self.system.is_free

    def _raise_bounds(self, expansion: Expansion, direction: Direction) -> None:
        """Use the slopes that the step predicts as a dual point. They cancel the gradient, if it was solved for."""
        change = direction.change
        if self.problem.bias and not direction.is_exact:
            hessian = expansion.bias_hessian()
            imbalance = (expansion.slopes + expansion.times(change)).sum(0)
            self.products.processes.add(hessian, imbalance)
            change = change - torch.linalg.pinv(hessian, hermitian=True) @ imbalance
        dual = self.loss.dual(self.scores, expansion, change)
        if not math.isfinite(dual.mismatch):
            return
        level = self._objective(self.coefficients, self.scores) - dual.mismatch
        if dual.is_predicted:
            estimate = level - self.problem.penalty(direction.step) - direction.remainder
            self.estimate = max(self.estimate, estimate)
            self.bound = max(self.bound, estimate if direction.is_exact else 0.0)
        if self.problem.l2 > 0 and not (direction.is_exact and dual.is_predicted):
            residual = self._gradient(dual.slopes)[:, :-1]
            self.bound = max(self.bound, level - float(residual.square().sum()) / (2 * self.problem.l2))
        self.estimate = max(self.estimate, self.bound)

    def _search_line(self, direction: Direction) -> float:
        """Return a length near the best, by Newton's method within a bracket. It takes no pass over the table."""
        penalised = self.system.penalties * direction.step
        penalty_slope = float((penalised * self.coefficients).sum())
        penalty_curvature = float((penalised * direction.step).sum())

        def value(length: float) -> float:
            coefficients = self.coefficients + length * direction.step
            return self.loss.smooth_value(self.scores + length * direction.change) + self.problem.penalty(coefficients)

        start = value(0.0)
        length = min(1.0, 4 * start / direction.decrement)  # The value cannot fall below 0.
        low = 0.0
        high = math.inf
        for trial in range(_MOST_TRIALS):
            expansion = self.loss.expand(torch.add(self.scores, direction.change, alpha=length))
            slope = self.products.total(expansion.slopes * direction.change)
            slope += penalty_slope + length * penalty_curvature
            if abs(slope) <= _FLAT_SLOPE * direction.decrement and (slope <= 0 or value(length) <= start):
                return length
            low, high = (length, high) if slope < 0 else (low, length)
            curvature = self.products.total(expansion.times(direction.change) * direction.change) + penalty_curvature
            length = length - slope / curvature if curvature > 0 else math.inf
            if not low < length < high:
                length = 4 * low if high == math.inf else math.sqrt(low * high) if low else high / 2 ** (trial + 1)
        return low
