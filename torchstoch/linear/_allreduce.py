"""The hybrid of SGD and L-BFGS, on one process or many."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._kernels.linear.losses import SQUARED
from .._processes import ProcessGroup
from .._seeds import derive_seed
from ._epochs import Epochs
from ._problem import Problem
from ._solution import Record, Solution, as_module
from ._step_sizes import bias_rate_for, sample_of, typical_squared_length, warn_if_unscaled

_MEMORY = 30
_ADAGRAD_STEP = 1.0  # Over the length of a typical row.
_GPU_BATCH = 64


@dataclass
class _Objective:
    """The objective over all processes, of weights whose last column is the bias over `bias_unit`."""

    problem: Problem
    processes: ProcessGroup
    bias_unit: float
    last: tuple[Tensor, float, Tensor] | None = None

    def split(self, point: Tensor) -> tuple[Tensor, Tensor]:
        return point.detach()[:, :-1], point.detach()[:, -1] * self.bias_unit

    def __call__(self, point: Tensor) -> float:
        """Sets `point.grad`. L-BFGS asks again for the point where its last search ended, which costs nothing here."""
        if self.last is None or not torch.equal(point, self.last[0]):
            problem = self.problem
            (weights, biases) = self.split(point)
            total, gradient = problem.sum_losses(weights, biases, gradient=True)
            if not math.isfinite(total):
                problem.design.check_finite()
            loss = gradient.new_tensor(total / problem.design.rows)
            gradient = gradient / problem.design.rows
            self.processes.average(loss, gradient)
            gradient[:, :-1] += problem.l2 * weights  # Once, and not on each process.
            gradient[:, -1] *= self.bias_unit
            self.last = point.detach().clone(), float(loss) + problem.penalty(weights), gradient
        point.grad = self.last[2].clone()
        return self.last[1]


def _adagrad_pass(problem: Problem, squared_length: float, seed: int) -> tuple[Tensor, Tensor]:
    """The weights, with the bias last, and the sums of their squared gradients."""
    weights, squares = problem.targets.new_zeros(2, problem.outputs, problem.design.columns + 1)
    size = float(problem.targets.std(correction=0)) if problem.loss == SQUARED else 1
    step = _ADAGRAD_STEP * size / math.sqrt(squared_length)
    bias_rate = bias_rate_for(squared_length) * problem.bias
    if problem.loss == SQUARED and problem.bias:
        weights[:, -1] = problem.targets.mean(0)
    order = problem.design.shuffle(seed)
    if problem.is_compiled:
        from .._kernels.linear.solvers import adagrad

        for piece in problem.design.pieces(order):
            adagrad(*piece, *problem.arguments, bias_rate, step, weights.numpy(), squares.numpy())
        return weights, squares
    for rows in torch.from_numpy(order).to(weights.device).split(_GPU_BATCH):
        slopes = problem.slopes(features := problem.design.take(rows), rows, weights[:, :-1], weights[:, -1])[1]
        gradient = torch.cat([slopes.T @ features.double(), slopes.sum(0)[:, None]], 1)
        change = step * gradient / (squares.add_(gradient.square()) + 1e-300).sqrt()
        change[:, -1] *= math.sqrt(bias_rate)
        weights -= change
    return weights, squares


def fit_together(problem: Problem, processes: ProcessGroup, warm_start: bool, epochs: Epochs, seed: int) -> Solution:
    """`processes` are weighted by each shard's part of the objective."""
    shapes = set(processes.gather((problem.outputs, problem.design.columns)))
    if len(shapes) > 1:
        raise ValueError(f"the processes' shards differ in their outputs and columns, {sorted(shapes)}")
    sample = sample_of(problem, derive_seed(seed, "sample"))
    squared_length = processes.mean(typical_squared_length(problem, sample))
    warn_if_unscaled(problem, sample)
    objective = _Objective(problem, processes, math.sqrt(bias_rate_for(squared_length)) * problem.bias)
    point = problem.targets.new_zeros(problem.outputs, problem.design.columns + 1)
    if warm_start:
        weights, squares = _adagrad_pass(problem, squared_length, derive_seed(seed, "order", processes.rank))
        processes.add(weighted := weights * squares, squares)
        point = (weighted / squares).nan_to_num(0)
        point[:, -1] /= objective.bias_unit or 1

    options: dict[str, Any] = {"tolerance_grad": 0, "tolerance_change": 0, "line_search_fn": "strong_wolfe"}
    optimizer = torch.optim.LBFGS([point.requires_grad_()], max_iter=1, max_eval=25, history_size=_MEMORY, **options)
    history: list[Record] = []

    def iteration(_: int) -> float | None:
        before = point.detach().clone()
        optimizer.step(lambda: objective(point))
        return None if history and torch.equal(point, before) else objective(point)

    def solution() -> Solution:
        weights, biases = objective.split(point)
        return Solution(
            as_module(weights, biases if problem.bias else None, problem.design.dtype),
            objective(point),
            history,
            problem.classes,
        )

    epochs.progress = epochs.progress and processes.is_leader
    epochs.processes = processes
    return epochs.run(history, iteration, solution)
