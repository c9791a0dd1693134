"""Pilot steps: short trajectories in which each chain learns its own step and scales from the curvature on its way.

Chains that start at random differ in curvature by many powers of ten, so no step suits them all. An optimizer would
bring them in as fast, but would run on into the neck of a hierarchical model; these moves stop where the mass is.
They are not exact, and serve only before the draws: to start a warm-up, and to find and measure modes.
"""

import math
from typing import NamedTuple, TypedDict

import torch
from torch import Tensor

from .._core.constants import PILOT
from .._core.kernel import accept
from .._dynamics.integrator import Dynamics, Point
from .._dynamics.metric import Diagonal

_ROUNDING_ERRORS = 4


class Pilot(TypedDict):
    """The logs of each chain's scales, of shape (chains, coordinates), and of its step size, of shape (chains, 1)."""

    log_scale: Tensor
    log_step: Tensor


class PilotStep(NamedTuple):
    """One pilot step: where the chains end, what they have learnt, which moved, and with what probability."""

    point: Point
    pilot: Pilot
    moves: Tensor
    acceptance: Tensor


class ModeMasses(NamedTuple):
    """Where the chains end, and the log of the mass of the mode that each is in, up to a constant that all share."""

    point: Point
    log_mass: Tensor


def first_pilot(point: Point) -> Pilot:
    """Scales at which the first trajectory moves no coordinate by more than about 1."""
    log_scale = point.gradient.abs().clamp(min=1).log() / -2
    return {"log_scale": log_scale, "log_step": torch.full_like(log_scale[:, :1], math.log(PILOT.first_step_size))}


def pilot_step(dynamics: Dynamics, point: Point, pilot: Pilot, progress: float) -> PilotStep:
    """Make one move from `point`. `progress` runs from 0 to 1 over the moves, and learning slows as it does."""
    metric = Diagonal(pilot["log_scale"].exp())
    step_sizes = pilot["log_step"].exp() * (1 - torch.rand_like(pilot["log_step"]) / 2)
    start = dynamics.with_momentum(point, metric)
    end = start
    travelled = torch.zeros_like(point.free)
    bent = torch.zeros_like(point.free)
    for _ in range(PILOT.leapfrogs):
        before = end
        end = dynamics.leapfrog(before, step_sizes, metric)
        bend = (end.force - before.force).square()
        travelled += metric.whiten(end.point.free - before.point.free).square().where(bend >= 0, 0)
        bent += bend.nan_to_num(0)

    log_ratio = dynamics.log_ratio(start, end)
    moves, acceptance = accept(log_ratio + _forgiven_error(dynamics, point, end.point))

    # At the right scale, the force changes by as much as the position does.
    change = ((travelled / bent).log() / 4).nan_to_num(PILOT.largest_change)
    change = change.clamp(-PILOT.largest_change, PILOT.largest_change)
    change = change.where(change < 0, change * acceptance[:, None])
    change = change - (log_ratio == -math.inf)[:, None] * (PILOT.largest_change / 2)
    rate = PILOT.first_rate + (PILOT.last_rate - PILOT.first_rate) * progress
    log_step = pilot["log_step"] + rate * (acceptance[:, None] - PILOT.target_acceptance)
    learnt: Pilot = {
        "log_scale": pilot["log_scale"] + rate * change,
        "log_step": log_step.clamp(math.log(PILOT.smallest_step_size), 0),
    }
    return PilotStep(end.point.where(moves, point), learnt, moves, acceptance)


def _forgiven_error(dynamics: Dynamics, start: Point, end: Point) -> Tensor:
    """Far from the mass, errors in the energy are huge in nats though small in proportion, and so is rounding."""
    height = dynamics.log_density(start)
    steepest_in_equilibrium = 10 + start.free.shape[1]
    climb = (dynamics.log_density(end) - height - steepest_in_equilibrium).clamp(min=0)
    return PILOT.forgiven_fraction * climb + _ROUNDING_ERRORS * torch.finfo(height.dtype).eps * height.abs()


def estimate_masses(dynamics: Dynamics, steps: int) -> ModeMasses:
    """Let each chain settle in its mode, and estimate that mode's mass as its mean height times its widths.

    The widths are those along the axes, with the other coordinates held, so a strongly correlated mode has more.
    """
    point = dynamics.start()
    pilot = first_pilot(point)
    log_masses = []
    for step in range(steps):
        point, pilot, _, _ = pilot_step(dynamics, point, pilot, step / steps)
        log_masses.append(dynamics.log_density(point) + pilot["log_scale"].sum(1))
    return ModeMasses(point, torch.stack(log_masses[-(steps // 4) :]).mean(0))
