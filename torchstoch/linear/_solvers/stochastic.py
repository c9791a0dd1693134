"""The state of SGD, SAGA and SVRG between passes, and a pass of each: compiled on a CPU, in batches elsewhere.

The layout of the state is described in `_kernels/linear/solvers.py`. The batched form leaves the scales at rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._kernels.linear.arguments import Indices, LazyWeights, Schedule, StepSettings, Table, Visits
from ..._kernels.linear.losses import LOGISTIC
from ..._transfers import send
from .._problems.problem import Problem
from .methods import SAGA, SGD, SVRG

_LEAST_SHARED_ROWS = 1000  # Fewer would not repay the start of a thread.

Pass = Callable[[int], float]
"""Makes one pass over a table, in an order drawn from a seed, and returns the mean loss that its steps met."""


class Solver(ABC):
    """A stochastic method between its passes. It holds no data."""

    @abstractmethod
    def passes_over(self, problem: Problem) -> Pass:
        """Prepare for the rows of `problem`."""

    @abstractmethod
    def coefficients(self) -> Tensor:
        """Return the model so far, in the user's units."""


class LazySolver(Solver):
    """A method that takes the steps of `optim`. `bias_rate` multiplies the learning rate of the biases."""

    def __init__(
        self, problem: Problem, method: SGD | SAGA | SVRG, bias_rate: float, start: Tensor, dtype: torch.dtype
    ) -> None:
        assert method.lr is not None
        self.lr = float(method.lr)
        self.batch_size = method.batch_size or 1
        self.bias_rate = float(bias_rate * problem.bias)
        stacked = torch.cat([start, torch.zeros_like(start)])
        self.vectors = stacked[:, :-1].to(dtype).contiguous()
        self.biases = stacked[:, -1].contiguous()

    @abstractmethod
    def visit(self, problem: Problem, order: Indices) -> float:
        """Step through the examples in `order`, and return the sum of the losses that they met."""

    def begin_epoch(self, problem: Problem) -> None:
        pass

    def passes_over(self, problem: Problem) -> Pass:
        def make_pass(seed: int) -> float:
            self.begin_epoch(problem)
            return self.visit(problem, problem.design.shuffle(seed)) / problem.design.rows

        return make_pass

    def _settings(self, problem: Problem) -> StepSettings:
        return StepSettings(float(problem.l2), self.bias_rate, self.batch_size)

    def _batches(self, problem: Problem, order: Indices) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """Yield the rows of each batch, their features, and their loss and its slopes at the weights of that moment."""
        for rows in send(torch.from_numpy(order), problem.design.device).split(self.batch_size):
            features = problem.design.take(rows)
            yield rows, features, *problem.slopes(features, rows, self.vectors.chunk(2)[0], self.biases.chunk(2)[0])


class SgdSolver(LazySolver):
    """SGD under one of the averages.

    Attributes:
        count: The steps so far.
        mass: The total weight in the average, which is 0 until it has begun.
    """

    def __init__(self, problem: Problem, method: SGD, bias_rate: float, start: Tensor) -> None:
        super().__init__(problem, method, bias_rate, start, problem.design.dtype)
        self.method = method
        self.scales = np.array([1.0, 1.0, 0.0, 0.0])
        if method.project:
            self.scales[3] = float(start[:, :-1].square().sum())
        self.count = 0
        self.mass = 0.0

    def _schedule(self, steps: int) -> Schedule:
        method = self.method
        counts = np.arange(self.count + 1.0, self.count + steps + 1)
        if method.weight is not None:
            weights = np.broadcast_to(np.asarray(method.weight(counts), np.float64), counts.shape)
            if not (np.isfinite(weights).all() and weights.min() >= 0):
                raise ValueError(
                    f"weight must be finite and at least 0, but runs from {weights.min()} to {weights.max()}"
                )
            masses = self.mass + weights.cumsum()
            blends = weights / np.where(masses > 0, masses, 1)
            self.mass = masses[-1]
        elif method.decay is not None:
            blends = np.where(counts > 1, (1 - method.decay) / (1 - method.decay**counts), 1)
        elif method.eta is not None:
            blends = (counts > method.start) * method.eta / (np.maximum(counts - method.start, 1) - 1 + method.eta)
        else:
            blends = np.zeros(steps)
        self.count += steps
        self.mass = self.mass or float(blends.any())
        return Schedule(self.lr_at(counts), blends)

    def lr_at(self, step: Any) -> Any:
        """Return the learning rate of a step, or of an array of them, counted from 1."""
        power = 0.5 if self.method.power is None else self.method.power
        return self.lr / (step + (self.method.offset or 0)) ** power

    def visit(self, problem: Problem, order: Indices) -> float:
        if not problem.is_compiled:
            return self._visit_in_batches(problem, order)
        return sum(self._visit_compiled(problem, *piece) for piece in problem.design.pieces(order, self.batch_size))

    def _visit_compiled(self, problem: Problem, table: Table, visits: Visits) -> float:
        """Outputs that nothing ties together are shared among threads, which read the same rows at about one time."""
        from ..._kernels.linear.solvers import sgd

        outputs = problem.outputs
        rows = len(visits.rows)
        project = bool(self.method.project)
        is_shared = not project and problem.loss != LOGISTIC and rows >= _LEAST_SHARED_ROWS
        parts = min(torch.get_num_threads(), outputs) if is_shared else 1
        bounds = [outputs * part // parts for part in range(parts + 1)]
        schedule = self._schedule(-(-rows // self.batch_size))
        settings = self._settings(problem)
        scales = self.scales

        def move(first: int, last: int) -> float:
            # Threads would fight over the cache line of the biases and scales.
            state = LazyWeights(self.vectors.numpy(), self.biases.numpy().copy(), scales.copy())
            total = sgd(table, visits, problem.kernel_loss, settings, state, schedule, project, (first, last))
            self.biases.numpy().reshape(2, -1)[:, first:last] = state.biases.reshape(2, -1)[:, first:last]
            self.scales = state.scales
            return total

        if parts == 1:
            return move(0, outputs)
        with ThreadPoolExecutor(parts) as pool:
            return sum(pool.map(move, bounds, bounds[1:]))

    def _visit_in_batches(self, problem: Problem, order: Indices) -> float:
        weights, average = self.vectors.chunk(2)
        biases, average_biases = self.biases.chunk(2)
        total = self.biases.new_zeros(())
        schedule = self._schedule(-(-len(order) // self.batch_size))
        steps = zip(self._batches(problem, order), schedule.rates.tolist(), schedule.blends.tolist(), strict=True)
        for (rows, features, loss, slopes), lr, blend in steps:
            features = features.to(weights.dtype)
            weights.addmm_(slopes.T.to(weights.dtype), features, beta=1 - lr * problem.l2, alpha=-lr / len(rows))
            biases.sub_(slopes.mean(0), alpha=lr * self.bias_rate)
            if self.method.project:
                weights.mul_((problem.l2 * weights.square().sum()).rsqrt().clamp(max=1))
            average.lerp_(weights, blend)
            average_biases.lerp_(biases, blend)
            total += loss
        return float(total)

    def coefficients(self) -> Tensor:
        own, other = self.vectors.chunk(2)
        scale, kept, mixed, _ = self.scales.tolist()
        weights = kept * other + mixed * own if self.mass else scale * own
        return torch.column_stack([weights.double(), self.biases.chunk(2)[bool(self.mass)]])


class CorrectedSolver(LazySolver):
    """SAGA and SVRG. They are for high accuracy, so their state is in float64 whatever the data."""

    def __init__(self, problem: Problem, method: SAGA | SVRG, bias_rate: float, start: Tensor) -> None:
        super().__init__(problem, method, bias_rate, start, torch.float64)
        self.remembers = isinstance(method, SAGA)
        self.scales = np.array([1.0, 0.0])
        self.old_slopes = problem.targets.new_zeros(problem.design.rows, problem.outputs)

    def unscaled_vectors(self) -> tuple[Tensor, Tensor]:
        """Put the scales at rest, and return the weights and the mean gradient, which may then be changed in place."""
        weights, mean = self.vectors.chunk(2)
        weights.copy_(self.coefficients()[:, :-1])
        self.scales[:] = (1, 0)
        return weights, mean

    def begin_epoch(self, problem: Problem) -> None:
        mean = self.unscaled_vectors()[1]
        if not self.remembers:
            self.old_slopes = self.old_slopes.new_empty(problem.design.rows, problem.outputs)
            sums = problem.sum_losses(self.coefficients(), gradient=True, slopes=self.old_slopes)[1]
            mean.copy_(sums[:, :-1] / problem.design.rows)
            self.biases[problem.outputs :] = sums[:, -1] / problem.design.rows

    def visit(self, problem: Problem, order: Indices) -> float:
        if not problem.is_compiled:
            return self._visit_in_batches(problem, order)

        from ..._kernels.linear.solvers import corrected_sgd

        loss = problem.kernel_loss
        settings = self._settings(problem)
        state = LazyWeights(self.vectors.numpy(), self.biases.numpy(), self.scales)
        return sum(
            corrected_sgd(table, visits, loss, settings, state, self.lr, self.old_slopes.numpy(), self.remembers)
            for table, visits in problem.design.pieces(order, self.batch_size)
        )

    def _visit_in_batches(self, problem: Problem, order: Indices) -> float:
        weights, mean = self.vectors.chunk(2)
        biases, mean_biases = self.biases.chunk(2)
        total = self.biases.new_zeros(())
        for rows, features, loss, slopes in self._batches(problem, order):
            corrections = slopes - self.old_slopes[rows]
            change = corrections.T.to(features.dtype) @ features
            weights.sub_(change / len(rows) + mean + problem.l2 * weights, alpha=self.lr)
            biases.sub_(corrections.mean(0) + mean_biases, alpha=self.lr * self.bias_rate)
            if self.remembers:
                mean.add_(change, alpha=1 / len(self.old_slopes))
                mean_biases.add_(corrections.sum(0), alpha=1 / len(self.old_slopes))
                self.old_slopes[rows] = slopes
            total += loss
        return float(total)

    def coefficients(self) -> Tensor:
        own, mean = self.vectors.chunk(2)
        scale, drift = self.scales.tolist()
        return torch.column_stack([scale * own + drift * mean, self.biases.chunk(2)[0]])
