"""The stochastic methods when they choose their own steps, which they then take on centered and scaled columns."""

import math
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ..._kernels.linear.arguments import Indices, Schedule, Shards
from ..._kernels.linear.losses import LOGISTIC
from .._problems.moments import Moments
from .._problems.problem import Problem
from .._problems.scaling import ScaledDesign, Scaling
from .methods import SAGA, SVRG
from .step_sizes import SAMPLE_ROWS, batch_curvature, best_exponent, loss_curvature, sample_of
from .stochastic import CorrectedSolver, Pass, Solver

_SHARDS = 2  # It does not depend on the threads, so neither does the result.
_LEAST_SHARDED_ROWS = 10_000
_RUN_ROWS = 32  # Neighbouring rows are read from memory about twice as fast as scattered ones.
_MOST_RUN_VARIANCE = 1.5  # As a multiple of what it is where the rows are in random order.
_LEAST_BLOCK_ROWS = 8
_BLOCK_ENTRIES_A_COLUMN = 16  # A block has so many entries that touching every weight once costs little beside them.
_LEAST_BLOCKS = 8
_PENALTY_AN_EPOCH = 4.0  # With a constant step, the penalty alone shrinks no weight by more than exp(-this) an epoch.
_PENALTY_A_BLOCK = 0.25


def _neighbours_differ(targets: Tensor) -> bool:
    """Say whether the means of runs of rows vary as little as those of random batches, unlike in a sorted table."""
    runs = targets[: len(targets) // _RUN_ROWS * _RUN_ROWS].unflatten(0, (-1, _RUN_ROWS))
    return bool((_RUN_ROWS * runs.mean(1).var(0) <= _MOST_RUN_VARIANCE * targets.var(0)).all())


class ScaledSgd(Solver):
    """Averaged SGD with proximal steps, which no row can make overshoot.

    A long pass is cut into shards that run side by side and are then averaged. It shuffles runs of neighbouring rows,
    unless their targets are alike. Rows with large weights are visited several times. The scaling follows the moments
    of all the rows so far.

    Args:
        eta: As in `PolyakAveraging`. None keeps the last iterate.
        start: Coefficients to start from.
        count: The examples that `start` counts for.
        seed: For the samples on which the first learning rate is chosen.
    """

    def __init__(self, problem: Problem, eta: float | None, start: Tensor, count: int, seed: int) -> None:
        self.eta = eta
        self.count = count
        self.seed = seed
        self.latest: Moments | None = None
        self.moments = Moments.empty(start[0, :-1])
        self.scaling = Scaling(torch.zeros_like(start[0, :-1]), torch.ones_like(start[0, :-1]))
        self.iterate = start
        self.average = start
        self.dormant = torch.zeros_like(start[:, :-1])  # The weights in `start` of columns that have not varied since.
        self.gain = 1.0  # The first learning rate, times the mean squared length of a row.
        self.next_search = 0

    def coefficients(self) -> Tensor:
        return self._to_user(self.iterate if self.eta is None else self.average)

    def _to_user(self, scaled: Tensor) -> Tensor:
        return self.scaling.to_user(scaled) + torch.column_stack([self.dormant, -self.dormant @ self.moments.mean])

    def passes_over(self, problem: Problem) -> Pass:
        self._rescale(problem)
        picks = None
        if len(problem.sample_weight):
            repeated, weights = problem.repeats(problem.sample_weight)
            picks = repeated.numpy()
            problem = replace(problem, sample_weight=weights)

        design = problem.design
        run = _RUN_ROWS if design.rows >= _LEAST_SHARDED_ROWS and _neighbours_differ(problem.targets) else 1

        def order(seed: int) -> Indices:
            return design.shuffle(seed, run=run) if picks is None else picks[design.shuffle(seed, len(picks))]

        if self.next_search <= self.moments.mass:
            self.next_search = math.ceil(4 * self.moments.mass)
            rows = np.arange(problem.design.rows) if picks is None else picks
            sample = np.random.default_rng(self.seed).choice(rows, SAMPLE_ROWS, replace=len(rows) < SAMPLE_ROWS)
            self._choose_gain(problem, sample)
        return lambda seed: self._visit(problem, order(seed))

    def _rescale(self, problem: Problem) -> None:
        moments = Moments.of(problem)
        if self.latest is not None and moments.equals(self.latest):  # A resumed fit has met these rows.
            return
        iterate = self._to_user(self.iterate)
        average = self._to_user(self.average)
        self.latest = moments
        self.moments = self.moments.merged(moments)
        self.scaling = Scaling.of(problem, self.moments)
        self.iterate = self.scaling.from_user(iterate, self.moments)
        self.average = self.scaling.from_user(average, self.moments)
        self.dormant = average[:, :-1] * (self.scaling.scale == 0)

    def _choose_gain(self, problem: Problem, sample: Indices) -> None:
        start = self.scaling.from_user(problem.start(), self.moments)

        def objective(exponent: int) -> float:
            trial = ScaledSgd(problem, 4, start, 0, 0)
            trial.moments = self.moments
            trial.scaling = self.scaling
            trial.gain = 2.0**exponent
            trial._visit(problem, sample)
            return problem.objective(trial.coefficients(), sample)

        self.gain = 2.0 ** best_exponent(objective, 1 if problem.loss == LOGISTIC else -1, -20, 8)

    def _schedule(self, problem: Problem, rows: int, shards: int) -> Schedule:
        """Return that of each shard for the next `rows` visits of all of them."""
        design = problem.design
        entries_a_row = max(1.0, design.stored / design.rows)
        block_rows = max(_LEAST_BLOCK_ROWS, _BLOCK_ENTRIES_A_COLUMN * design.columns / entries_a_row)
        blocks = max(math.ceil(rows / shards / block_rows), min(_LEAST_BLOCKS, rows))
        counts = np.linspace(self.count, self.count + rows, blocks + 1)
        self.count += rows
        first_lr = self.gain / (self.scaling.mean_squared_length(self.moments) + problem.bias or 1.0)
        scales = self.scaling.scale[self.scaling.scale > 0]
        convexity = problem.l2 * float(scales.min()) ** 2 if len(scales) else 0.0
        steps = counts[:-1] / shards
        rates = 1 / np.maximum(np.sqrt(1 + steps / SAMPLE_ROWS) / first_lr, 1 / first_lr + convexity * steps)
        return Schedule(rates, 1 - (counts[:-1] / counts[1:]) ** (self.eta or 1))

    def _visit(self, problem: Problem, order: Indices) -> float:
        from ..._kernels.linear.standardised import descend

        dtype = problem.design.dtype
        count = _SHARDS if len(order) >= _LEAST_SHARDED_ROWS else 1
        shards = Shards(*(each.to(dtype).repeat(count, 1, 1).numpy() for each in (self.iterate, self.average)))
        columns = self.scaling.column_map(dtype)
        penalties = self.scaling.penalties(problem.l2).to(dtype).numpy()
        losses = np.zeros(count)
        for table, visits in problem.design.pieces(order):
            schedule = self._schedule(problem, len(visits.rows), count)
            descend(
                table, visits, problem.kernel_loss, columns, penalties, float(problem.bias), schedule, shards, losses
            )
        self.iterate = torch.from_numpy(shards.iterates).double().mean(0)
        self.average = torch.from_numpy(shards.averages).double().mean(0)
        return float(losses.sum()) / len(order)


class ScaledCorrection(Solver):
    """SAGA or SVRG. A row that is steep, by its length or its weight, is split into several that are not.

    Each scaled column has a penalty of its own, which the lazy steps cannot apply. Its gradient is held fixed for a
    block of steps, whose sum is then shortened as an implicit step would be. That leaves the optimum where it is.
    """

    def __init__(self, problem: Problem, method: SAGA | SVRG, start: Tensor, seed: int) -> None:
        moments = Moments.of(problem)
        self.seed = seed
        batch_size = method.batch_size or 1
        length = Scaling.of(problem, moments).mean_squared_length(moments) + problem.bias
        self.most_lr = batch_size / (loss_curvature(problem) * (length or 1.0))
        ridge = problem.l2 * self.most_lr * max(problem.design.rows / batch_size, 16) / _PENALTY_AN_EPOCH
        self.scaling = Scaling.of(problem, moments, ridge)
        start = self.scaling.from_user(start, moments)
        self.inner = CorrectedSolver(problem, replace(method, lr=self.most_lr), 1.0, start)

    def coefficients(self) -> Tensor:
        return self.scaling.to_user(self.inner.coefficients())

    def _evened(self, problem: Problem) -> Problem:
        """Return the problem in scaled units, without its penalty, and with its steep rows repeated."""
        lengths = replace(problem, design=ScaledDesign(problem.design, self.scaling)).squared_lengths
        picks, weights = problem.repeats((lengths + problem.bias) * problem.row_weights)
        design = ScaledDesign(problem.design, self.scaling, picks)
        evened = replace(problem, design=design, targets=problem.targets[picks], sample_weight=weights[picks], l2=0.0)
        evened.squared_lengths = lengths[picks]
        return evened

    def passes_over(self, problem: Problem) -> Pass:
        inner = self.inner
        evened = self._evened(problem)
        rows = evened.design.rows
        if len(inner.old_slopes) != rows:
            inner.old_slopes = inner.old_slopes.new_zeros(rows, problem.outputs)
        curvature = batch_curvature(evened, sample_of(evened, self.seed), 1.0, inner.batch_size)
        inner.lr = min(self.most_lr, 1 / (loss_curvature(problem) * curvature))
        penalties = self.scaling.penalties(problem.l2)[:-1]
        strongest = inner.lr * float(penalties.max())
        steps = math.ceil(rows / inner.batch_size)
        block_rows = inner.batch_size * math.ceil(steps / max(1, strongest * steps / _PENALTY_A_BLOCK))

        def make_pass(seed: int) -> float:
            inner.begin_epoch(evened)
            order = evened.design.shuffle(seed)
            blocks = (order[start : start + block_rows] for start in range(0, rows, block_rows))
            return sum(self._visit_block(evened, block, penalties) for block in blocks) / rows

        return make_pass

    def _visit_block(self, problem: Problem, order: Indices, penalties: Tensor) -> float:
        weights, mean = self.inner.unscaled_vectors()
        before = weights.clone()
        mean += penalties * before
        total = self.inner.visit(problem, order)
        self.inner.unscaled_vectors()
        mean -= penalties * before
        elapsed = self.inner.lr * math.ceil(len(order) / self.inner.batch_size)
        weights.copy_(before.lerp(weights, 1 / (1 + elapsed * penalties)))
        return total
