"""Hamiltonian dynamics in free coordinates, and the leapfrog step that follows them."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.kernel import State
from .._core.positions import Position, apply, choose, parts
from .._core.space import Space
from .._core.target import is_surely_finite
from .metric import Metric


class Point(NamedTuple):
    """Where each chain is, with what is known of the density there.

    A chain is *lost* where the density or its gradient is not finite. Its gradient is then NaN, which keeps it lost for
    the rest of its trajectory, and keeps the density from seeing it again.

    Attributes:
        free: The free coordinates, of shape (chains, coordinates).
        log_prob: The user's log-density, of shape (chains,), with neither temperature nor Jacobian.
        log_jacobian: That of the map from the free coordinates, of shape (chains,).
        gradient: That of the tempered log-density in free coordinates, of shape (chains, coordinates).
    """

    free: Tensor
    log_prob: Tensor
    log_jacobian: Tensor
    gradient: Tensor

    def where(self, mask: Tensor, otherwise: "Point") -> "Point":
        """This point in the chains of `mask`, and `otherwise` in the rest."""
        column = mask[:, None]
        return Point(
            self.free.where(column, otherwise.free),
            self.log_prob.where(mask, otherwise.log_prob),
            self.log_jacobian.where(mask, otherwise.log_jacobian),
            self.gradient.where(column, otherwise.gradient),
        )


class Phase(NamedTuple):
    """A point on a trajectory, with its momentum and the force on it, both in whitened coordinates."""

    point: Point
    momentum: Tensor
    force: Tensor


class Dynamics:
    """The motion of the chains of `state` under its density to the power `beta`, which may differ between chains."""

    def __init__(self, state: State, beta: float | Tensor) -> None:
        self.state = state
        self.beta = beta
        self.space = Space(state)
        self._is_tempered = isinstance(beta, Tensor) or beta != 1

    def start(self) -> Point:
        """The point at which the chains stand."""
        if self.state.cache:
            return Point(log_prob=self.state.log_prob, **self.state.cache)
        point = self.evaluate(self.space.free(self.state.position))
        # A noisy density must keep the value with which its position was accepted.
        return point._replace(log_prob=self.state.log_prob, gradient=point.gradient.nan_to_num(0))

    def moved_to(self, point: Point, moves: Tensor) -> State:
        """The state at `point`. Chains that are not among `moves` keep their position to the bit."""
        position = choose(moves, self.space.constrain(point.free)[0], self.state.position)
        cache = {"free": point.free, "log_jacobian": point.log_jacobian, "gradient": point.gradient}
        return replace(self.state, position=position, log_prob=point.log_prob, cache=cache)

    def evaluate(self, free: Tensor) -> Point:
        """The density and its gradient at `free`, of shape (chains, coordinates)."""
        with torch.enable_grad():
            leaf = free.detach().requires_grad_()
            position, log_jacobian = self.space.constrain(leaf)
            log_prob = self._log_prob(position)
            gradient = None
            if log_prob.requires_grad:
                total = self.beta * log_prob if self._is_tempered else log_prob
                total = total + log_jacobian if log_jacobian.requires_grad else total
                (gradient,) = torch.autograd.grad(total.sum(), leaf, allow_unused=True)
            elif log_jacobian.requires_grad:  # A flat density within bounds.
                (gradient,) = torch.autograd.grad(log_jacobian.sum(), leaf)
        if gradient is None:
            raise ValueError(
                "HMC and NUTS need a log_prob that autograd can differentiate, and this one has no gradient; "
                "use Metropolis"
            )
        return self._checked(Point(free, log_prob.detach(), log_jacobian.detach(), gradient), position)

    def _log_prob(self, position: Position) -> Tensor:
        return self.state.target(position, self.state.position)

    def _checked(self, point: Point, position: Position) -> Point:
        """Mark the chains that are lost, and count those whose gradient alone is at fault."""
        if is_surely_finite(point.log_prob) and is_surely_finite(point.gradient):
            return point
        is_possible = point.log_prob > -math.inf
        is_smooth = point.gradient.isfinite().all(1)
        self.state.target.record_faults(is_possible & ~is_smooth, position)
        return lose(point, ~(is_possible & is_smooth))

    def with_momentum(self, point: Point, metric: Metric) -> Phase:
        """The start of a trajectory from `point`, with a fresh momentum."""
        return Phase(point, torch.randn_like(point.free), metric.force(point.gradient))

    def leapfrog(self, phase: Phase, step_sizes: Tensor, metric: Metric) -> Phase:
        """One step on. `step_sizes` has the shape (chains, 1); a negative one goes back, and one of 0 stays."""
        momentum = phase.momentum.addcmul(phase.force, step_sizes, value=0.5)
        point = self.evaluate(phase.point.free.addcmul(metric.velocity(momentum), step_sizes))
        force = metric.force(point.gradient)
        return Phase(point, momentum.addcmul(force, step_sizes, value=0.5), force)

    def log_density(self, point: Point) -> Tensor:
        """The tempered log-density of the free coordinates, of shape (chains,)."""
        return self.beta * point.log_prob + point.log_jacobian

    def energy(self, phase: Phase) -> Tensor:
        """The Hamiltonian, of shape (chains,)."""
        return phase.momentum.square().sum(1) / 2 - self.log_density(phase.point)

    def log_ratio(self, start: Phase, end: Phase) -> Tensor:
        """The energy that is lost from `start` to `end`, or −∞ for a lost chain. Large terms cancel first."""
        change = end.point.log_prob - start.point.log_prob
        if self._is_tempered:
            change = self.beta * change
        kinetic = torch.linalg.vecdot(start.momentum - end.momentum, start.momentum + end.momentum)
        change = (change + (end.point.log_jacobian - start.point.log_jacobian)).add(kinetic, alpha=0.5)
        return change.nan_to_num_(-math.inf, -math.inf, -math.inf)


def has_gradient(state: State) -> bool:
    """Whether autograd can differentiate the density of `state` where its chains stand."""
    leaves = apply(lambda value: value.detach().requires_grad_(value.is_floating_point()), state.position)
    try:
        with torch.enable_grad():
            slopes = torch.autograd.grad(
                state.target.evaluate(leaves).sum(), list(parts(leaves).values()), allow_unused=True
            )
    except Exception:  # A density that was not written for autograd can fail in any way.
        return False
    return any(slope is not None and bool(slope.any()) for slope in slopes)


def lose(point: Point, is_lost: Tensor) -> Point:
    """`point`, with the chains of `is_lost` marked as lost."""
    log_prob = point.log_prob.masked_fill(is_lost, -math.inf)
    return point._replace(log_prob=log_prob, gradient=point.gradient.masked_fill(is_lost[:, None], math.nan))
