"""The state of SGD, SAGA and SVRG between passes, and a pass of each: compiled on a CPU, in batches elsewhere.

The layout of the state is described in `_kernels/linear/solvers.py`. The batched form leaves the scales at rest.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._kernels.linear.losses import LOGISTIC
from ._design import Order
from ._methods import SAGA, SGD, SVRG
from ._problem import Problem

_LEAST_SHARED_ROWS = 1000  # Fewer would not repay the start of a thread.


class Solver(ABC):
    """`bias_rate` multiplies the step of the biases."""

    def __init__(self, problem: Problem, lr: float, batch_size: int, bias_rate: float, dtype: torch.dtype) -> None:
        self.lr = float(lr)
        self.batch_size = batch_size
        self.bias_rate = float(bias_rate * problem.bias)
        self.vectors = problem.targets.new_zeros(2 * problem.outputs, problem.design.columns, dtype=dtype)
        self.biases = problem.targets.new_zeros(2 * problem.outputs)
        if problem.bias and problem.classes is None:  # Targets far from 0 would take long to reach.
            self.biases[: problem.outputs] = problem.targets.mean(0)

    @abstractmethod
    def visit(self, problem: Problem, order: Order) -> float:
        """Step through the examples in `order`, and return the sum of the losses that they met."""

    @abstractmethod
    def answer(self) -> tuple[Tensor, Tensor]:
        """The weights and the biases."""

    def begin_epoch(self, problem: Problem) -> None:  # noqa: B027
        pass

    def _arguments(self, problem: Problem, *scalars: NDArray[np.float64]) -> tuple[object, ...]:
        return *problem.arguments, problem.l2, self.bias_rate, self.batch_size, self.vectors.numpy(), *scalars

    def _batches(self, problem: Problem, order: Order) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
        """The rows of each batch, their features, and their loss and its slopes at the weights of that moment."""
        for rows in torch.from_numpy(order).to(problem.design.device, non_blocking=True).split(self.batch_size):
            features = problem.design.take(rows)
            yield rows, features, *problem.slopes(features, rows, self.vectors.chunk(2)[0], self.biases.chunk(2)[0])


class SgdSolver(Solver):
    def __init__(self, problem: Problem, method: SGD, bias_rate: float) -> None:
        assert method.lr is not None
        super().__init__(problem, method.lr, method.batch_size or 1, bias_rate, problem.design.dtype)
        self.method = method
        self.scales = np.array([1.0, 1.0, 0.0, 0.0])
        self.count = 0
        self.mass = 0.0

    def _schedule(self, steps: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The size of each of the next steps, and the share of the average that its iterate takes."""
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
        self.count = self.count + steps
        self.mass = self.mass or float(blends.any())
        return self.lr / (counts + (method.offset or 0)) ** (0.5 if method.power is None else method.power), blends

    def visit(self, problem: Problem, order: Order) -> float:
        if not problem.is_compiled:
            return self._visit_in_batches(problem, order)

        pieces = problem.design.pieces(order, self.batch_size)
        return sum(self._visit_compiled(problem, piece) for piece in pieces)

    def _visit_compiled(self, problem: Problem, piece: tuple[Any, Order, Order]) -> float:
        """Outputs that nothing ties together are shared among threads, which read the same rows at about one time."""
        from .._kernels.linear.solvers import sgd

        outputs = problem.outputs
        rows = len(piece[1])
        project = bool(self.method.project)
        is_shared = not project and problem.loss != LOGISTIC and rows >= _LEAST_SHARED_ROWS
        parts = min(torch.get_num_threads(), outputs) if is_shared else 1
        bounds = [outputs * part // parts for part in range(parts + 1)]
        schedule = self._schedule(-(-rows // self.batch_size))
        before = self.scales

        def move(first: int, last: int) -> float:
            biases, scales = self.biases.numpy().copy(), before.copy()  # Threads would fight over their cache line.
            total = sgd(*piece, *self._arguments(problem, biases, scales), *schedule, project, first, last)
            self.biases.numpy().reshape(2, -1)[:, first:last] = biases.reshape(2, -1)[:, first:last]
            self.scales = scales
            return total

        if parts == 1:
            return move(0, outputs)
        with ThreadPoolExecutor(parts) as pool:
            return sum(pool.map(move, bounds, bounds[1:]))

    def _visit_in_batches(self, problem: Problem, order: Order) -> float:
        (weights, average) = self.vectors.chunk(2)
        (biases, average_biases) = self.biases.chunk(2)
        total = self.biases.new_zeros(())
        steps, blends = (values.tolist() for values in self._schedule(-(-len(order) // self.batch_size)))
        for (rows, features, loss, slopes), step, blend in zip(
            self._batches(problem, order), steps, blends, strict=True
        ):
            weights.addmm_(
                slopes.T.to(weights.dtype),
                features.to(weights.dtype),
                beta=1 - step * problem.l2,
                alpha=-step / len(rows),
            )
            biases.sub_(slopes.mean(0), alpha=step * self.bias_rate)
            if self.method.project:
                weights.mul_((problem.l2 * weights.square().sum()).rsqrt().clamp(max=1))
            average.lerp_(weights, blend)
            average_biases.lerp_(biases, blend)
            total += loss
        return float(total)

    def answer(self) -> tuple[Tensor, Tensor]:
        (own, other) = self.vectors.chunk(2)
        (scale, kept, mixed, _) = self.scales.tolist()
        return kept * other + mixed * own if self.mass else scale * own, self.biases.chunk(2)[bool(self.mass)].clone()


class CorrectedSolver(Solver):
    """SAGA and SVRG. They are for high accuracy, so their state is in float64 whatever the data."""

    def __init__(self, problem: Problem, method: SAGA | SVRG, bias_rate: float) -> None:
        assert method.lr is not None
        super().__init__(problem, method.lr, method.batch_size or 1, bias_rate, torch.float64)
        self.remembers = isinstance(method, SAGA)
        self.scales = np.array([1.0, 0.0])
        self.old_slopes = problem.targets.new_zeros(problem.design.rows, problem.outputs)

    def begin_epoch(self, problem: Problem) -> None:
        weights, biases = self.answer()
        self.vectors[: len(weights)] = weights
        self.scales[:] = (1, 0)
        if not self.remembers:
            mean = problem.sum_losses(weights, biases, True, self.old_slopes)[1] / problem.design.rows
            self.vectors[len(weights) :] = mean[:, :-1]
            self.biases[len(weights) :] = mean[:, -1]

    def visit(self, problem: Problem, order: Order) -> float:
        if not problem.is_compiled:
            return self._visit_in_batches(problem, order)

        from .._kernels.linear.solvers import corrected_sgd

        arguments = (
            *self._arguments(problem, self.biases.numpy(), self.scales),
            self.lr,
            self.old_slopes.numpy(),
            self.remembers,
        )
        return sum(corrected_sgd(*piece, *arguments) for piece in problem.design.pieces(order, self.batch_size))

    def _visit_in_batches(self, problem: Problem, order: Order) -> float:
        (weights, mean) = self.vectors.chunk(2)
        (biases, mean_biases) = self.biases.chunk(2)
        total = self.biases.new_zeros(())
        for rows, features, loss, slopes in self._batches(problem, order):
            surprises = slopes - self.old_slopes[rows]
            change = surprises.T.to(features.dtype) @ features
            weights.sub_(change / len(rows) + mean + problem.l2 * weights, alpha=self.lr)
            biases.sub_(surprises.mean(0) + mean_biases, alpha=self.lr * self.bias_rate)
            if self.remembers:
                mean.add_(change, alpha=1 / len(self.old_slopes))
                mean_biases.add_(surprises.sum(0), alpha=1 / len(self.old_slopes))
                self.old_slopes[rows] = slopes
            total += loss
        return float(total)

    def answer(self) -> tuple[Tensor, Tensor]:
        (own, mean) = self.vectors.chunk(2)
        (scale, drift) = self.scales.tolist()
        return scale * own + drift * mean, self.biases.chunk(2)[0].clone()
