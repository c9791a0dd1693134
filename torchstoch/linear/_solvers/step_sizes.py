"""Learning rates that suit the rows as they are, and a warning when no single one can."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from ..._kernels.linear.arguments import Indices
from ..._kernels.linear.losses import LOGISTIC, SQUARED
from ..._warn import warn
from .._problems.moments import Moments
from .._problems.problem import Problem
from .methods import SGD
from .stochastic import SgdSolver

SAMPLE_ROWS = 2000
_BIAS_FRACTION = 0.1  # The bias moves as would a column with this fraction of a row's squared length.
_MOST_IMBALANCE = 30


def sample_of(problem: Problem, seed: int) -> Indices:
    rows = problem.design.rows
    return np.random.default_rng(seed).choice(rows, min(rows, SAMPLE_ROWS), replace=False)


def best_exponent(objective: Callable[[int], float], first: int, lowest: int, highest: int) -> int:
    """Walk downhill from `first` to a whole number between the limits. An objective of NaN counts as the worst."""
    score = cache(lambda exponent: np.nan_to_num(objective(exponent), nan=math.inf))
    best = first
    while (better := min(best, max(best - 1, lowest), min(best + 1, highest), key=score)) != best:
        best = better
    return best


def loss_curvature(problem: Problem) -> float:
    """Return the factor by which a row's squared length limits the constant learning rate of SAGA and SVRG.

    Theory's steps are 1/3 to 1/10 of the inverse curvature, but losses are seldom that steep everywhere.
    """
    if problem.loss == SQUARED:
        return 2.0
    return 0.25 if problem.outputs == 1 else 0.5


def batch_curvature(problem: Problem, sample: Indices, bias_rate: float, batch_size: int) -> float:
    """Return a bound on the curvature of a batch's squared loss.

    For one example it is the largest weighted squared length of a row. For larger batches it falls toward the
    curvature of the mean loss.
    """
    lengths = (problem.squared_lengths + bias_rate * problem.bias) * problem.row_weights
    steepest = float(lengths.max())
    if not math.isfinite(steepest):
        problem.design.check_finite()
    whole = float(lengths.mean())
    if batch_size > 1 and not problem.design.sparse:
        rows = problem.design.take(torch.from_numpy(sample[:512]).to(problem.design.device)).double()
        whole = min(whole, 2 * float(torch.linalg.eigvalsh(rows @ rows.T)[-1]) / len(rows) + bias_rate * problem.bias)
    return steepest / batch_size + whole * (1 - 1 / batch_size) or 1.0


def complete_schedule(problem: Problem, method: SGD, seed: int) -> tuple[SGD, float]:
    """Return `method` with the first step that does best on a sample, among powers of 2, and the rate of the bias."""
    sample = sample_of(problem, seed)
    moments = Moments.of(problem)
    _warn_if_unscaled(problem, moments)
    typical = float(moments.spread(bias=False).sum()) or 1.0
    bias_rate = _BIAS_FRACTION * typical
    batch_size = method.batch_size or 1
    offset = max(len(sample) / batch_size, 10) if method.offset is None else method.offset
    trial_order = np.resize(sample, max(len(sample), 10 * batch_size))

    def starting_at(lr: float, power: float = 0.5, offset: float = offset) -> SGD:
        power = power if method.power is None else method.power
        return replace(method, lr=lr * (offset + 1) ** power, power=power, offset=offset)

    def objective(exponent: int) -> float:
        trial = replace(starting_at(2.0**exponent / typical), eta=4, start=0, decay=None, weight=None)
        solver = SgdSolver(problem, trial, bias_rate, problem.start())
        solver.visit(problem, trial_order)
        return problem.objective(solver.coefficients(), sample)

    # One steep example outside the sample could make least squares diverge. Other losses have bounded slopes.
    steepest = batch_curvature(problem, sample, bias_rate, batch_size) if problem.loss == SQUARED else 0
    highest = math.floor(math.log2(typical / max(steepest + 2 * problem.l2, typical / 2**14)))
    first = min(highest, 1 if problem.loss == LOGISTIC else -1)
    lr = 2.0 ** best_exponent(objective, first, highest - 40, highest) / typical
    # Where the penalty is strong enough to show within an epoch, Pegasos's 1 / (l2 k) is the faster decay.
    is_free = method.power is None and method.offset is None
    if is_free and (problem.l2 * lr) ** 2 * offset * problem.design.rows / batch_size > 1:
        return starting_at(lr, 1, 1 / (problem.l2 * lr) - 1), bias_rate
    return starting_at(lr), bias_rate


def _warn_if_unscaled(problem: Problem, moments: Moments) -> None:
    is_used = moments.density > 0
    sizes = (moments.spread(bias=False) / moments.density)[is_used].sqrt()
    if problem.design.rows < 10 or not len(sizes):
        return
    # A rare column may be small by chance, so those count only if a quarter of all are as small. In text, the
    # commonest words are meant to be small.
    is_common = (moments.density[is_used] >= 0.2) & (not problem.design.sparse)
    smallest = torch.cat([sizes[is_common], sizes.sort().values[len(sizes) // 4 :]]).min()
    is_offset = ((moments.variance > 0) & (moments.mean.square() > 100 * moments.variance)).any()
    if is_offset or _MOST_IMBALANCE * smallest < sizes.max():
        fault = "a column whose mean dwarfs its spread" if is_offset else "columns of very different sizes"
        warn(
            f"X has {fault}, so no one learning rate suits it and the model may be far from the best; an SGD with "
            "settings steps in the units of X, so scale the columns, or use method='auto' or 'sgd', which do"
        )
