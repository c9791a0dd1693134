"""The hybrid of SGD and L-BFGS, on one process or many."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..._kernels.linear.losses import SQUARED
from ..._processes import ProcessGroup
from ..._seeds import derive_seed
from .._problems.moments import Moments
from .._problems.problem import Problem
from .._problems.scaling import ScaledDesign, Scaling
from .._solutions.files import Origin
from .._solutions.modules import as_module
from .._solutions.solution import Record, Solution
from .epochs import Fit
from .state import identity_of
from .tables import OptimalityCheck

_MEMORY = 30
_ADAGRAD_STEP = 1.0  # Over the length of a typical row.
_GPU_BATCH = 64


def _adagrad_pass(problem: Problem, start: Tensor, lr: float, seed: int) -> tuple[Tensor, Tensor]:
    """Return the coefficients after one pass, and the sums of their squared gradients."""
    coefficients = start.clone()
    squares = torch.zeros_like(start)
    rates = torch.full_like(start[0], lr)
    rates[-1] *= problem.bias
    order = problem.design.shuffle(seed)
    if problem.is_compiled:
        from ..._kernels.linear.solvers import adagrad

        for table, visits in problem.design.pieces(order):
            adagrad(table, visits, problem.kernel_loss, rates.numpy(), coefficients.numpy(), squares.numpy())
        return coefficients, squares
    for rows in torch.from_numpy(order).to(start.device).split(_GPU_BATCH):
        features = problem.design.take(rows)
        slopes = problem.slopes(features, rows, coefficients[:, :-1], coefficients[:, -1])[1]
        gradient = torch.column_stack([slopes.T @ features.double(), slopes.sum(0)])
        squares += gradient.square()
        coefficients -= rates * gradient / (squares + 1e-300).sqrt()
    return coefficients, squares


class AllReduceFit(Fit):
    """L-BFGS on the coefficients of the scaled columns. `processes` are weighted by their parts of the objective."""

    remedy = "raise epochs, tol or l2"

    def __init__(self, problem: Problem, processes: ProcessGroup, warm_start: bool, seed: int) -> None:
        shapes = set(processes.gather(problem.shape))
        if len(shapes) > 1:
            raise ValueError(f"the processes' shards differ in their outputs and columns, {sorted(shapes)}")
        problem.check_memory(3 * _MEMORY)
        self.problem = problem
        self.processes = processes
        self.history = []
        self.origin = Origin(identity_of(problem, None), seed, problem.design.rows)
        self.optimality = OptimalityCheck(problem, processes)
        moments = Moments.of_all(problem, processes)
        self.scaling = Scaling.of(problem, moments)
        self.point = problem.start(processes)
        if warm_start:
            self.point = self._warm_point(moments, seed)
        self.last: tuple[Tensor, float, Tensor] | None = None
        options: dict[str, Any] = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
        parameters = [self.point.requires_grad_()]
        self.optimizer = torch.optim.LBFGS(parameters, max_iter=1, max_eval=25, history_size=_MEMORY, **options)
        # L-BFGS has absolute thresholds, so it is shown an objective that starts at 1.
        self.first_objective = problem.first_objective(processes) or 1.0

    def _warm_point(self, moments: Moments, seed: int) -> Tensor:
        problem = self.problem
        scaled = replace(problem, design=ScaledDesign(problem.design, self.scaling))
        size = (
            math.sqrt(2 * problem.first_objective(self.processes) / problem.outputs) if problem.loss == SQUARED else 1
        )
        lr = _ADAGRAD_STEP * size / math.sqrt(self.scaling.mean_squared_length(moments) + 1)
        coefficients, squares = _adagrad_pass(scaled, self.point, lr, derive_seed(seed, "order", self.processes.rank))
        weighted = coefficients * squares
        self.processes.add(weighted, squares)
        return (weighted / squares).where(squares > 0, self.point)

    def _coefficients(self) -> Tensor:
        return self.scaling.to_user(self.point.detach())

    def _objective(self) -> float:
        """Also set the point's gradient. L-BFGS asks again where its last search ended, which costs nothing here."""
        if self.last is None or not torch.equal(self.point, self.last[0]):
            problem = self.problem
            coefficients = self._coefficients()
            total, sums = problem.sum_losses(coefficients, gradient=True)
            loss = sums.new_tensor(total / problem.design.rows)
            gradient = sums / problem.design.rows
            self.processes.average(loss, gradient)
            gradient[:, :-1] += problem.l2 * coefficients[:, :-1]  # Once, and not on each process.
            gradient[:, -1] *= problem.bias
            objective = float(loss) + problem.penalty(coefficients)
            self.last = (self.point.detach().clone(), objective, self.scaling.scale_gradient(gradient))
        self.point.grad = self.last[2] / self.first_objective
        return self.last[1]

    def epoch(self, number: int) -> Record | None:
        before = self.point.detach().clone()
        self.optimizer.step(lambda: self._objective() / self.first_objective)
        if self.history and torch.equal(self.point, before):
            return None
        return {"loss": self._objective(), "objective": self._objective()}

    def solution(self) -> Solution:
        problem = self.problem
        rounded = self._coefficients().to(problem.design.dtype)
        objective = self.processes.mean(problem.objective(rounded.double()))
        model = as_module(rounded.to(problem.design.home), problem.bias)
        return Solution(model, objective, self.history, problem.classes, self.origin, columns=problem.design.names)

    def has_converged(self, tol: float) -> bool:
        return self.has_settled(tol) and self.optimality.accepts(self._coefficients(), self._objective(), tol)

    def finish(self, solution: Solution, tol: float | None) -> Solution:
        return self.optimality.with_gap(solution, self._coefficients(), tol)
