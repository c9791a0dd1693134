"""The No-U-Turn sampler, with the trees of all chains grown side by side."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ..._checks import check_count
from .._adaptation.hamiltonian import Adaptation, acceptance_error, adapt_metric, metric_of
from .._adaptation.windows import LOG_STEP_RANGE, step_gain
from .._core.constants import TRAJECTORIES, TURNS
from .._core.kernel import Info, State, TrajectoryInfo, Tuning
from .._core.levels import Levels
from .._dynamics.integrator import Dynamics, Phase, Point
from .._dynamics.metric import Metric, stack
from .hamiltonian import Hamiltonian, is_early


class NUTS(Hamiltonian):
    """Follows the gradient of `log_prob`, each chain until its own trajectory turns back, with its own step size.

    It is the kernel for a few chains, and for densities whose curvature varies from place to place. Every chain waits
    for the longest trajectory, so with many chains `HMC` is faster. This is the multinomial form that Stan uses
    (Hoffman and Gelman 2014; Betancourt 2017), except that past 16 coordinates a trajectory also ends once the momenta
    at its ends are opposed. The chains share one metric, which is tuned as for `HMC`.

    Args:
        target_acceptance: The mean probability of acceptance to tune for. Raise it toward 1 if there are divergences.
        max_depth: The most doublings of a trajectory, so that one draw takes fewer than 2 ** max_depth gradients.
        compile: Whether to compile the leapfrog step with the density, as for `HMC`.
    """

    default_warmup = 500

    def __init__(self, *, target_acceptance: float = 0.8, max_depth: int = 10, compile: bool = False) -> None:
        super().__init__(target_acceptance, compile)
        self.max_depth = check_count("max_depth", max_depth)

    def start_tuning(self, state: State) -> Tuning:
        """Return the first `tuning` of `state`, which is refused if its gradient is not finite."""
        log_step = torch.full_like(state.log_prob, math.log(TRAJECTORIES.first_step_size))
        return dict(self._first_adaptation(state, log_step))

    def _fit_to_population(self, state: State) -> Tuning:
        # A step size that depended on where its particle had been would bias the particles, so all share one.
        return super()._fit_to_population(state) | {"log_step": state.tuning["log_step"].mean()}

    def _integrate(self, levels: Levels, dynamics: Dynamics, start: Point) -> list[tuple[State, Info]]:
        adaptations = [cast(Adaptation, state.tuning) for state in levels.states]
        metric = stack([metric_of(adaptation) for adaptation in adaptations])
        log_steps = torch.cat([adaptation["log_step"].expand(levels.chains) for adaptation in adaptations])
        step_sizes = log_steps.exp().to(start.free.dtype)
        early_depth = min(self.max_depth, TRAJECTORIES.early_leapfrogs.bit_length())
        trajectory = _Trajectory(dynamics, metric, dynamics.with_momentum(start, metric), step_sizes)
        for depth in range(early_depth if is_early(levels.joined) else self.max_depth):
            trajectory.double(depth)
            if not trajectory.is_growing.any():
                break

        drawn = trajectory.drawn
        statistics = {
            "n_steps": trajectory.leapfrogs,
            "step_size": step_sizes,
            "energy": dynamics.energy(trajectory.start) - drawn.log_ratio,
            "tree_depth": trajectory.leapfrogs.log2().floor() + 1,
            "reached_max_treedepth": trajectory.is_growing,
        }
        info = TrajectoryInfo.of(trajectory.acceptance / trajectory.leapfrogs, trajectory.diverged, statistics)
        results = levels.split(dynamics.moved_to(drawn.point, trajectory.moved), info)
        if levels.joined.step < levels.joined.warmup:
            for level, (state, own_info) in enumerate(results):
                tuning = self._adapted(adaptations[level], state, own_info.acceptance)
                results[level] = replace(state, tuning=dict(tuning)), own_info
        return results

    def _adapted(self, old: Adaptation, state: State, acceptance: Tensor) -> Adaptation:
        new = adapt_metric(old, state)
        errors = acceptance_error(
            acceptance if old["log_step"].ndim else acceptance.mean(), self.target_acceptance, state
        )
        new["log_step"] = (old["log_step"] + step_gain(state, TRAJECTORIES.chain_gain) * errors).clamp(*LOG_STEP_RANGE)
        return new


class _Draw(NamedTuple):
    """One point of a trajectory, with the log of its weight over that of the start."""

    point: Point
    log_ratio: Tensor

    def where(self, mask: Tensor, otherwise: "_Draw") -> "_Draw":
        return _Draw(self.point.where(mask, otherwise.point), self.log_ratio.where(mask, otherwise.log_ratio))


class _Span(NamedTuple):
    """The momenta at the first and last of a run of points, in the order in which they were made, and their sum."""

    first: Tensor
    last: Tensor
    total: Tensor


class _Tree(NamedTuple):
    """A run of points, with the last of them, one drawn by weight, and the log of all their weight."""

    span: _Span
    edge: Phase
    drawn: _Draw
    log_weight: Tensor


class _Trajectory:
    """The growing trajectories of all chains. Those that have ended take steps of size 0 until all have.

    Attributes:
        drawn: The point that each chain will move to.
        moved: Whether that is another point than its start.
        is_growing: Whether its trajectory has neither turned nor diverged.
        diverged: Whether it has diverged.
        leapfrogs: The steps that it took while it was growing.
        acceptance: The sum over those steps of the probability of accepting a move to each.
    """

    def __init__(self, dynamics: Dynamics, metric: Metric, start: Phase, step_sizes: Tensor) -> None:
        self.dynamics = dynamics
        self.metric = metric
        self.start = start
        zeros = torch.zeros_like(start.point.log_prob)
        self.drawn = _Draw(start.point, zeros)
        self.moved = torch.zeros_like(zeros, dtype=torch.bool)
        self.diverged = self.moved
        self.is_growing = ~self.moved
        self.leapfrogs = zeros
        self.acceptance = zeros
        self._log_weight = zeros
        self._total_momentum = start.momentum
        self._step_sizes = step_sizes  # Their signs say which way in time the front lies.
        self._front = start
        self._back = start

    def double(self, depth: int) -> None:
        """Add 2 ** depth points at one end of each trajectory, which is chosen at random."""
        turns_round = torch.rand_like(self._step_sizes) < 0.5
        self._step_sizes = self._step_sizes.where(~turns_round, -self._step_sizes)
        front = _phase_where(turns_round, self._back, self._front)
        self._back = _phase_where(turns_round, self._front, self._back)
        tree = self._grow(front, depth)
        if tree is None:
            return
        # Favouring the new half moves further, and is still exact.
        takes_new = self.is_growing & _happens(tree.log_weight - self._log_weight)
        self.drawn = tree.drawn.where(takes_new, self.drawn)
        self.moved = self.moved | takes_new
        self._log_weight = torch.logaddexp(self._log_weight, tree.log_weight)
        old = _Span(self._back.momentum, front.momentum, self._total_momentum)
        self._total_momentum = self._join(old, tree.span, depth).total
        self._front = tree.edge

    def _grow(self, edge: Phase, depth: int) -> _Tree | None:
        """The next 2 ** depth points beyond `edge`, or None if every chain stopped on the way."""
        if depth == 0:
            return self._leaf(edge)
        inner = self._grow(edge, depth - 1)
        if inner is None or not self.is_growing.any():
            return None
        outer = self._grow(inner.edge, depth - 1)
        if outer is None:
            return None
        log_weight = torch.logaddexp(inner.log_weight, outer.log_weight)
        drawn = outer.drawn.where(_happens(outer.log_weight - log_weight), inner.drawn)
        return _Tree(self._join(inner.span, outer.span, depth - 1), outer.edge, drawn, log_weight)

    def _leaf(self, edge: Phase) -> _Tree:
        phase = self.dynamics.leapfrog(edge, (self._step_sizes * self.is_growing)[:, None], self.metric)
        log_ratio = self.dynamics.log_ratio(self.start, phase)
        self.leapfrogs = self.leapfrogs + self.is_growing
        self.acceptance = self.acceptance.addcmul(log_ratio.clamp(max=0).exp_(), self.is_growing)
        diverges = self.is_growing & (log_ratio < -TRAJECTORIES.divergence)
        self.diverged = self.diverged | diverges
        self.is_growing = self.is_growing ^ diverges
        span = _Span(phase.momentum, phase.momentum, phase.momentum)
        return _Tree(span, phase, _Draw(phase.point, log_ratio), log_ratio)

    def _join(self, inner: _Span, outer: _Span, depth: int) -> _Span:
        """Join two spans of 2 ** depth points each, and stop the chains in which the whole turns back."""
        whole = _Span(inner.first, outer.last, inner.total + outer.total)
        ends = [whole.first, whole.last]
        totals = [whole.total, whole.total]
        if depth:  # A turn can hide across the seam, so each half is also tested with the nearest point of the other.
            ends += [inner.first, outer.first, inner.last, outer.last]
            totals += 2 * [inner.total + outer.first] + 2 * [outer.total + inner.last]
        self.is_growing = self.is_growing & (torch.linalg.vecdot(torch.stack(ends), torch.stack(totals)).amin(0) > 0)
        # With many coordinates and a good metric, all trajectories turn at one time. If a doubling ends just short of
        # that, the next would nearly close the orbit, at twice the cost. Like the U-turn, this test reads the same in
        # both directions, so the draws stay exact.
        size = whole.first.shape[1]
        opposed = TURNS.opposed_cosine * size + TURNS.standard_errors * math.sqrt(size)
        if depth and opposed < size:
            self.is_growing = self.is_growing & (torch.linalg.vecdot(whole.first, whole.last) > -opposed)
        return whole


def _happens(log_chance: Tensor) -> Tensor:
    return torch.rand_like(log_chance) < log_chance.exp()


def _phase_where(mask: Tensor, chosen: Phase, otherwise: Phase) -> Phase:
    """An end of a trajectory, of whose point only the free coordinates are read again."""
    column = mask[:, None]
    point = chosen.point._replace(free=chosen.point.free.where(column, otherwise.point.free))
    return Phase(point, chosen.momentum.where(column, otherwise.momentum), chosen.force.where(column, otherwise.force))
