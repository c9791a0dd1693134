"""The losses as Newton's method sees them: functions of all rows' scores, with two derivatives and a dual.

For any slopes a that the loss ℓ can have, whose sum is 0 if there is a bias, the objective at weights w and scores z is
above the optimum by at most

    Σ [ℓ(z) + ℓ*(a) − a z] + ‖Xᵀa + l2 w‖² / (2 l2),

where ℓ* is the convex conjugate. The first sum is called the *mismatch* here.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from .._problems.products import Products

_LEAST_PROBABILITY = 1e-18  # Smaller ones count as 0, so that a fit with no finite optimum comes to an end.
_MOST_FALL = 0.5  # A probability that would fall by all of itself marks an outlier that still hides a better model.

_FIRST_WIDTH = 1.0
_LEAST_WIDTH = 1e-7
_NARROWING = 0.3
_MARGIN_ROUNDING = 1e-14


@dataclass
class Expansion:
    """The derivatives of the weighted loss in the scores, each of shape (rows, outputs).

    Attributes:
        curvature: The diagonal of each row's Hessian.
    """

    slopes: Tensor
    curvature: Tensor

    def times(self, change: Tensor) -> Tensor:
        """Return how the slopes change with a small `change` in the scores."""
        return self.curvature * change

    def bias_hessian(self) -> Tensor:
        """Return the sum of the rows' Hessians, of shape (outputs, outputs)."""
        return self.curvature.sum(0).diag()


@dataclass
class SoftmaxExpansion(Expansion):
    """A row's Hessian is its weight times diag(p) − p pᵀ. `leaders` holds each row's likeliest class, as a column."""

    weights: Tensor
    probabilities: Tensor
    leaders: Tensor

    def log_change(self, change: Tensor) -> Tensor:
        """Return how the log-probabilities change."""
        change = change - change.gather(1, self.leaders)  # A probability near 1 would otherwise cancel to nothing.
        return change - (self.probabilities * change).sum(1, keepdim=True)

    def times(self, change: Tensor) -> Tensor:
        return self.weights * self.probabilities * self.log_change(change)

    def bias_hessian(self) -> Tensor:
        hessian = -(self.weights * self.probabilities).T @ self.probabilities
        return hessian.diagonal_scatter(self.curvature.sum(0))


class Dual(NamedTuple):
    """Slopes that bound the gap, and an upper bound on their mismatch, which is infinite if they are not feasible.

    `is_predicted` says that they are those that Newton's step predicts, which cancel the gradient.
    """

    slopes: Tensor
    mismatch: float
    is_predicted: bool


class NewtonLoss(ABC):
    """`weights`, of shape (rows, 1), add up to 1 over all processes."""

    is_quadratic = False

    def __init__(self, products: Products, targets: Tensor) -> None:
        problem = products.problem
        self.products = products
        self.targets = targets
        self.weights = problem.row_weights[:, None] * (products.processes.weight / problem.design.rows)

    @abstractmethod
    def value(self, scores: Tensor) -> float:
        """Return the mean loss."""

    @abstractmethod
    def expand(self, scores: Tensor) -> Expansion:
        pass

    def smooth_value(self, scores: Tensor) -> float:
        """Return the mean of the loss whose derivatives `expand` gives."""
        return self.value(scores)

    def slack(self, scores: Tensor) -> float:
        """Return the part of the gap that comes of smoothing the loss."""
        return 0.0

    def tighten(self, scores: Tensor) -> None:  # noqa: B027
        """Bring the smoothed loss closer to the true one, now that `scores` nearly minimise it."""

    def best_stretch(self, scores: Tensor) -> float:
        """Return a factor by which the whole model may be better multiplied."""
        return 1.0

    def dual(self, scores: Tensor, expansion: Expansion, change: Tensor) -> Dual:
        """Return the slopes that are predicted after a `change` in the scores."""
        bend = expansion.times(change)
        if self.products.total(self._leaves_domain(scores, expansion, change) & (self.weights > 0)):
            return Dual(expansion.slopes, math.inf, False)
        # For probabilities the mismatch is a Kullback-Leibler divergence, which this χ² bounds.
        return Dual(expansion.slopes + bend, self.products.total(bend * change) / (1 + self.is_quadratic), True)

    def _leaves_domain(self, scores: Tensor, expansion: Expansion, change: Tensor) -> Tensor:
        return torch.zeros_like(scores, dtype=torch.bool)


class Squared(NewtonLoss):
    is_quadratic = True

    def value(self, scores: Tensor) -> float:
        return self.products.total(self.weights * (scores - self.targets).square()) / 2

    def expand(self, scores: Tensor) -> Expansion:
        return Expansion(self.weights * (scores - self.targets), self.weights.expand_as(scores).contiguous())


class Logistic(NewtonLoss):
    """`targets` are 1 or −1."""

    def value(self, scores: Tensor) -> float:
        return -self.products.total(self.weights * logsigmoid(self.targets * scores))

    def expand(self, scores: Tensor) -> Expansion:
        wrong = torch.threshold_((-self.targets * scores).sigmoid_(), _LEAST_PROBABILITY, 0)
        weighted = self.weights * wrong
        return Expansion(-self.targets * weighted, weighted * (1 - wrong))

    def _leaves_domain(self, scores: Tensor, expansion: Expansion, change: Tensor) -> Tensor:
        second = scores.sigmoid()
        return (expansion.curvature > 0) & ((second * change).maximum((second - 1) * change) > _MOST_FALL)


class Softmax(NewtonLoss):
    """`targets` are the numbers of the classes."""

    def value(self, scores: Tensor) -> float:
        return -self.products.total(self.weights * scores.log_softmax(1).gather(1, self.targets))

    def expand(self, scores: Tensor) -> Expansion:
        probabilities = torch.threshold_(scores.softmax(1), _LEAST_PROBABILITY, 0)
        leaders = scores.argmax(1, keepdim=True)
        others = probabilities.scatter(1, leaders, 0).sum(1, keepdim=True)
        complements = (1 - probabilities).scatter_(1, leaders, others)
        slopes = self.weights * probabilities.scatter(1, self.targets, -complements.gather(1, self.targets))
        curvature = self.weights * probabilities * complements
        return SoftmaxExpansion(slopes, curvature, self.weights, probabilities, leaders)

    def _leaves_domain(self, scores: Tensor, expansion: Expansion, change: Tensor) -> Tensor:
        assert isinstance(expansion, SoftmaxExpansion)
        return (expansion.probabilities > 0) & (expansion.log_change(change) < -_MOST_FALL)


class Hinge(NewtonLoss):
    """The hinge by the method of multipliers, with `targets` of 1 or −1.

    It is smoothed to the maximum over a in [0, 1] of a (1 − y z) − (width / 2) (a − multiplier)². Only the rows whose
    best a lies inside (0, 1) have any curvature. Moving the multipliers to the best a, again and again, leads to the
    optimum of the hinge itself, and narrowing the width speeds that up.
    """

    def __init__(self, products: Products, targets: Tensor) -> None:
        super().__init__(products, targets)
        self.multipliers = torch.zeros_like(targets)
        self.width = _FIRST_WIDTH

    def _shortfalls(self, scores: Tensor) -> Tensor:
        return 1 - self.targets * scores

    def _unclipped(self, scores: Tensor) -> Tensor:
        return torch.add(self.multipliers, self._shortfalls(scores), alpha=1 / self.width)

    def _mismatch(self, scores: Tensor, multipliers: Tensor) -> float:
        shortfalls = self._shortfalls(scores)
        return self.products.total(self.weights * (shortfalls.relu() - multipliers * shortfalls))

    def value(self, scores: Tensor) -> float:
        return self.products.total(self.weights * self._shortfalls(scores).relu_())

    def smooth_value(self, scores: Tensor) -> float:
        unclipped = self._unclipped(scores)
        best = unclipped.clamp(0, 1)
        return self.width * self.products.total(self.weights * best * (unclipped - best / 2))

    def expand(self, scores: Tensor) -> Expansion:
        unclipped = self._unclipped(scores)
        best = unclipped.clamp(0, 1)
        return Expansion(-self.targets * self.weights * best, self.weights * (best == unclipped) / self.width)

    def slack(self, scores: Tensor) -> float:
        return self._mismatch(scores, self._unclipped(scores).clamp_(0, 1))

    def tighten(self, scores: Tensor) -> None:
        self.multipliers = self._unclipped(scores).clamp_(0, 1)
        self.width = max(_NARROWING * self.width, _LEAST_WIDTH)

    def best_stretch(self, scores: Tensor) -> float:
        """Where the classes are apart, the loss that rounding leaves can outweigh the penalty. This clears it."""
        least_margin = float((self.targets * scores).where(self.weights > 0, math.inf).min())
        return (1 + 1e-9) / least_margin if 0.5 < least_margin < 1 + 1e-9 else 1.0

    def dual(self, scores: Tensor, expansion: Expansion, change: Tensor) -> Dual:
        moves = self.targets * change * (expansion.curvature > 0) / self.width
        predicted = self._unclipped(scores).clamp_(0, 1) - moves
        multipliers = predicted.clamp(0, 1)
        is_predicted = float((predicted - multipliers).abs().max()) * self.width <= _MARGIN_ROUNDING
        if self.products.problem.bias:  # The heavier side is scaled down, so that the slopes add up to 0.
            is_positive = self.targets > 0
            positive = self.products.total(self.weights * multipliers * is_positive)
            negative = self.products.total(self.weights * multipliers * ~is_positive)
            if positive != negative:
                is_heavier = is_positive == (positive > negative)
                multipliers[is_heavier] *= min(positive, negative) / max(positive, negative)
        return Dual(-self.targets * self.weights * multipliers, self._mismatch(scores, multipliers), is_predicted)
