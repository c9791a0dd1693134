"""Hamiltonian Monte Carlo, with one length of trajectory for all chains."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple, NotRequired, cast

import torch
from torch import Tensor

from ..._checks import check_count
from .._adaptation.hamiltonian import Adaptation, acceptance_error, adapt_metric, metric_of
from .._adaptation.windows import tune_step
from .._core.constants import LENGTHS, TRAJECTORIES
from .._core.kernel import Info, State, TrajectoryInfo, Tuning, accept
from .._core.levels import Levels
from .._dynamics.integrator import Dynamics, Point
from .._dynamics.metric import stack
from .hamiltonian import Hamiltonian, is_early

_GOLDEN_RATIO = (5**0.5 - 1) / 2


class LengthAdaptation(Adaptation):
    """Adds the log of the mean length of a trajectory, and the running mean square of its slope, for RMSProp.

    `credit`, of shape (chains,), falls as a chain is rejected. During warm-up, one that is below 0 is added to the log
    of that chain's step size, so that a chain which starts where the common step always fails can leave.
    """

    log_length: float
    length_square: float
    credit: NotRequired[Tensor]


class _Trajectory(NamedTuple):
    """Where each chain's trajectory began and ended, and its last momentum times its duration."""

    start: Tensor
    end: Tensor
    travel: Tensor


class HMC(Hamiltonian):
    """Follows the gradient of `log_prob`. All chains take the same number of steps, so none waits for another.

    It is the kernel for 16 chains or more; with fewer, use `NUTS`. Warm-up tunes the step size, the metric, and the
    length of a trajectory, the last by the ChEES criterion of Hoffman, Radul and Sountsov (2021). The metric is dense
    for up to 256 coordinates, and beyond that is diagonal with up to 32 further directions.

    Args:
        target_acceptance: The mean probability of acceptance to tune for. Raise it toward 1 if there are divergences.
        max_steps: The most gradients for one draw.
        compile: Whether to compile the leapfrog step with the density, once, by PyTorch's Inductor. That takes many
            seconds, and pays on long runs. If it cannot be done, a warning says why and the run goes on without.
    """

    default_warmup = 300

    def __init__(self, *, target_acceptance: float = 0.9, max_steps: int = 256, compile: bool = False) -> None:
        super().__init__(target_acceptance, compile)
        self.max_steps = check_count("max_steps", max_steps)

    def start_tuning(self, state: State) -> Tuning:
        """Return the first `tuning` of `state`, which is refused if its gradient is not finite."""
        adaptation = self._first_adaptation(state, math.log(TRAJECTORIES.first_step_size))
        credit = torch.full_like(state.log_prob, LENGTHS.most_credit)
        return {**adaptation, "log_length": math.log(LENGTHS.first), "length_square": 0.0, "credit": credit}

    def _fit_to_population(self, state: State) -> Tuning:
        # A step size that depended on where its particle had been would bias the particles.
        return {name: value for name, value in super()._fit_to_population(state).items() if name != "credit"}

    def _integrate(self, levels: Levels, dynamics: Dynamics, start: Point) -> list[tuple[State, Info]]:
        adaptations = [cast(LengthAdaptation, state.tuning) for state in levels.states]
        metric = stack([metric_of(adaptation) for adaptation in adaptations])
        counts = [self._leapfrogs(adaptation, levels.joined) for adaptation in adaptations]
        own_counts = levels.for_each_chain(counts, start.free)
        step_sizes = levels.for_each_chain([math.exp(each["log_step"]) for each in adaptations], start.free)
        step_sizes = step_sizes * (torch.rand_like(step_sizes) / LENGTHS.careful_fraction).clamp(max=1).square()
        if levels.joined.step < levels.joined.warmup and "credit" in adaptations[0]:
            credit = torch.cat([adaptation["credit"] for adaptation in adaptations])
            step_sizes = step_sizes * credit.clamp(max=0).exp().to(step_sizes.dtype)

        first = dynamics.with_momentum(start, metric)
        last = first
        column = step_sizes[:, None]
        for index in range(max(counts)):
            if index in counts:  # A level with a shorter trajectory waits.
                column = column * (own_counts > index)[:, None]
            last = dynamics.leapfrog(last, column, metric)

        log_ratio = dynamics.log_ratio(first, last)
        moves, acceptance = accept(log_ratio)
        statistics = {
            "n_steps": own_counts,
            "step_size": step_sizes,
            "energy": dynamics.energy(first) - log_ratio.where(moves, 0),
            "reached_max_treedepth": own_counts >= self.max_steps,
        }
        info = TrajectoryInfo.of(acceptance, log_ratio < -TRAJECTORIES.divergence, statistics)
        results = levels.split(dynamics.moved_to(last.point.where(moves, start), moves), info)
        if levels.joined.step < levels.joined.warmup:
            trajectory = _Trajectory(start.free, last.point.free, last.momentum * (step_sizes * own_counts)[:, None])
            for level, (state, own_info) in enumerate(results):
                own_trajectory = _Trajectory(*(value[levels.rows(level)] for value in trajectory))
                tuning = self._adapted(adaptations[level], state, own_info.acceptance, own_trajectory)
                results[level] = replace(state, tuning=dict(tuning)), own_info
        return results

    def _launches(self, state: State) -> Hashable:
        return self._leapfrogs(cast(LengthAdaptation, state.tuning), state)

    def _leapfrogs(self, adaptation: LengthAdaptation, state: State) -> int:
        """Lengths are spread evenly around their mean, so that no orbit returns to its start every time."""
        jitter = LENGTHS.jitter * (2 * ((state.step + 1) * _GOLDEN_RATIO % 1) - 1)
        length = math.exp(adaptation["log_length"]) * (1 + jitter)
        most = min(self.max_steps, TRAJECTORIES.early_leapfrogs) if is_early(state) else self.max_steps
        return min(math.ceil(length / math.exp(adaptation["log_step"])), most)

    def _adapted(
        self, old: LengthAdaptation, state: State, acceptance: Tensor, trajectory: _Trajectory
    ) -> LengthAdaptation:
        new = adapt_metric(old, state)
        error = float(acceptance_error(acceptance.mean(), self.target_acceptance, state))
        new["log_step"] = tune_step(state, old["log_step"], error)
        if "credit" in old:
            new["credit"] = (old["credit"] + acceptance - 0.5).clamp(LENGTHS.least_credit, LENGTHS.most_credit)
        slope = 0.0 if is_early(state) else _length_slope(old, trajectory, acceptance)
        if math.isfinite(slope) and slope:
            square = old["length_square"] or slope**2
            new["length_square"] = LENGTHS.square_decay * square + (1 - LENGTHS.square_decay) * slope**2
            log_length = old["log_length"] + LENGTHS.learning_rate * slope / math.sqrt(new["length_square"])
            # The longest trajectory has between one step and the most allowed.
            shortest = new["log_step"] - math.log1p(LENGTHS.jitter)
            new["log_length"] = min(max(log_length, shortest), shortest + math.log(self.max_steps))
        return new


def _length_slope(adaptation: Adaptation, trajectory: _Trajectory, acceptance: Tensor) -> float:
    """The slope, in the log of the length, of the mean squared change of ‖x − center‖², measured in the metric."""
    offsets = torch.cat([trajectory.start, trajectory.end]) - adaptation["center"]
    before, after = metric_of(adaptation).whiten(offsets).chunk(2)
    slopes = (after.square().sum(1) - before.square().sum(1)) * (after * trajectory.travel).sum(1)
    return float((acceptance * slopes).nan_to_num(0, 0, 0).mean())
