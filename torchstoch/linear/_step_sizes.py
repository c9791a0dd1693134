"""Step sizes that suit the data, and a warning when no single one can."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from .._kernels.linear.losses import LOGISTIC, SQUARED
from .._warn import warn
from ._design import Order
from ._methods import SAGA, SGD, SVRG
from ._problem import Problem
from ._solvers import CorrectedSolver, SgdSolver, Solver

_SAMPLE = 2000
_GPU_BATCH = 256
_BIAS_SHARE = 0.1  # The bias moves as would a feature with this share of a row's squared length, whatever its units.
_MOST_IMBALANCE = 30


def sample_of(problem: Problem, seed: int) -> Order:
    return np.random.default_rng(seed).choice(problem.design.rows, min(problem.design.rows, _SAMPLE), replace=False)


def typical_squared_length(problem: Problem, sample: Order) -> float:
    if not math.isfinite(length := float(problem.squared_lengths(sample).mean())):
        problem.design.check_finite()
    return length or 1.0


def bias_rate_for(squared_length: float) -> float:
    return _BIAS_SHARE * squared_length


def make_solver(problem: Problem, method: SGD | SAGA | SVRG, seed: int) -> Solver:
    batch_size = method.batch_size or (1 if problem.is_compiled else min(_GPU_BATCH, problem.design.rows // 100 + 1))
    method = replace(method, batch_size=batch_size)
    sample = sample_of(problem, seed)
    bias_rate = 1.0
    if method.lr is None:
        bias_rate = bias_rate_for(typical := typical_squared_length(problem, sample))
        if isinstance(method, SGD):
            method = _with_schedule(problem, method, sample, typical)
        else:
            method = replace(method, lr=_constant_step(problem, sample, bias_rate, batch_size))
    return (
        SgdSolver(problem, method, bias_rate)
        if isinstance(method, SGD)
        else CorrectedSolver(problem, method, bias_rate)
    )


def _curvature(problem: Problem, sample: Order, bias_rate: float, batch_size: int) -> float:
    """Of the steepest example; a batch's tends to that of the mean loss, which the mean example's bounds."""
    lengths = problem.all_squared_lengths + bias_rate * problem.bias
    lengths = lengths * problem.shares if len(problem.shares) else lengths
    if not math.isfinite(steepest := float(lengths.max())):
        problem.design.check_finite()
    whole = float(lengths.mean())
    if batch_size > 1 and not problem.design.sparse:
        rows = problem.design.take(torch.from_numpy(sample[:512]).to(problem.design.device)).double()
        whole = min(whole, 2 * float(torch.linalg.eigvalsh(rows @ rows.T)[-1]) / len(rows) + bias_rate * problem.bias)
    return steepest / batch_size + whole * (1 - 1 / batch_size) or 1.0


def _constant_step(problem: Problem, sample: Order, bias_rate: float, batch_size: int) -> float:
    """Theory's steps are 1/3 to 1/10 of the inverse curvature. Losses are seldom that steep everywhere."""
    bend = 2 if problem.loss == SQUARED else 0.25 if problem.outputs == 1 else 0.5
    steps = problem.design.rows / batch_size
    return 1 / (bend * _curvature(problem, sample, bias_rate, batch_size) + problem.l2 * max(steps / 2, 2))


def _with_schedule(problem: Problem, method: SGD, sample: Order, typical: float) -> SGD:
    """Search by factors of 2 for the first step that does best on the sample, and let it decay from there."""
    batch_size = method.batch_size or 1
    bias_rate = bias_rate_for(typical)
    horizon = max(len(sample) / batch_size, 10)
    offset = horizon if method.offset is None else method.offset
    trial_order = np.resize(sample, max(len(sample), 10 * batch_size))

    def starting_at(step: float, power: float = 0.5, offset: float = offset) -> SGD:
        power = power if method.power is None else method.power
        return replace(method, lr=step * (offset + 1) ** power, power=power, offset=offset)

    @cache
    def score(doublings: int) -> float:
        trial = replace(starting_at(2.0**doublings / typical), eta=4, start=0, decay=None, weight=None)
        solver = SgdSolver(problem, trial, bias_rate)
        solver.visit(problem, trial_order)
        return np.nan_to_num(problem.objective(*solver.answer(), sample), nan=math.inf)

    # One steep example outside the sample could make least squares diverge. Other losses have bounded slopes.
    steepest = _curvature(problem, sample, bias_rate, batch_size) if problem.loss == SQUARED else 0
    highest = math.floor(math.log2(typical / max(steepest + 2 * problem.l2, typical / 2**14)))
    best = min(highest, 1 if problem.loss == LOGISTIC else -1)
    while best > highest - 40 and (better := min(best, best - 1, min(best + 1, highest), key=score)) != best:
        best = better
    step = 2.0**best / typical
    # Where the penalty is strong enough to show within an epoch, Pegasos's 1 / (l2 k) is the faster decay.
    if (
        method.power is None
        and method.offset is None
        and (problem.l2 * step) ** 2 * offset * problem.design.rows / batch_size > 1
    ):
        return starting_at(step, 1, 1 / (problem.l2 * step) - 1)
    return starting_at(step)


def warn_if_unscaled(problem: Problem, sample: Order) -> None:
    design = problem.design
    if design.sparse:
        count = min(len(design.table.values()), 10**5)
        columns = design.table.col_indices()[:count].long()
        values = design.table.values()[:count].double()
        squares = columns.bincount(values.square(), design.columns)
        counts = columns.bincount(minlength=design.columns)
        sizes = (squares / counts)[squares > 0].sqrt()
        is_offset = False
        common = sizes[:0]  # In text, the commonest words are meant to be small.
    else:
        rows = design.take(torch.from_numpy(sample[: max(10, 2**18 // design.columns)]).to(design.device)).double()
        squares = rows.square().mean(0)
        means = rows.mean(0)
        variances = squares - means**2
        sizes = (squares / (rows != 0).double().mean(0))[squares > 0].sqrt()
        common = sizes[(rows != 0).double().mean(0)[squares > 0] >= 0.2] if len(rows) >= 10 else sizes[:0]
        is_offset = len(rows) >= 10 and bool(((variances > 1e-12 * squares) & (means**2 > 100 * variances)).any())
    # A rare column may be small by chance, so those count only if a quarter of all are as small.
    small = torch.cat([common, sizes.sort().values[len(sizes) // 4 :]])
    if is_offset or (len(sizes) and _MOST_IMBALANCE * small.min() < sizes.max() < math.inf):
        problem_found = (
            "has a column whose mean dwarfs its spread" if is_offset else "has columns of very different sizes"
        )
        warn(
            f"X {problem_found}, so no one step size suits it and the model may be far from the best; scale the "
            "columns, for example with scikit-learn's StandardScaler, or MaxAbsScaler if X is sparse"
        )
