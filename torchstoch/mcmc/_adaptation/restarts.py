"""Restarting stragglers. One chain in a thousand that is caught in a negligible mode would spoil every estimate."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._core.constants import RESTARTS
from .._core.kernel import Kernel, State
from .._core.positions import choose, flatten, take
from .._core.space import Space, log_jacobian_at
from .._dynamics.integrator import Dynamics, has_gradient
from .pilot import estimate_masses

# `estimate_masses` misses the volume that correlations add. A mode that is down by this many more nats a coordinate
# would have to be 150 times wider in every direction than it looks.
_CERTAIN_GAP_PER_COORDINATE = 5.0


class Restarted(NamedTuple):
    """The state after restarts, how many chains were moved, and how many of their modes might have mattered."""

    state: State
    moved: int = 0
    doubtful: int = 0


def restart_steps(warmup: int) -> set[int]:
    """The steps after which stragglers are looked for."""
    return {int(time * warmup) for time in RESTARTS.times} if warmup >= RESTARTS.shortest_warmup else set()


def restart_stragglers(state: State, kernel: Kernel) -> Restarted:
    """Move the chains whose modes have next to no mass to where other chains are.

    A low chain may be in a wide mode, so where there is a gradient, modes are compared by height times width. Where
    there is none, heights alone decide, and every restart is doubtful.
    """
    size = flatten(state.position).shape[1]
    if not _lags(state).any():
        return Restarted(state)
    if not (kernel._moves_freely and has_gradient(state)):
        heights = _log_densities(state)
        floor = heights.topk(math.ceil(len(heights) / 4)).values[-1]
        lags = floor - heights > RESTARTS.blind_gap + RESTARTS.blind_gap_per_coordinate * size
        return Restarted(_moved(state, kernel, lags, lags), int(lags.sum()), int(lags.sum()))

    state, replaced, _ = _explored(replace(state, cache={}), kernel)
    lags = _lags(state)
    leaders = _leaders(state)
    state, log_masses = _with_masses(state, lags, leaders)
    mass_gaps = log_masses[leaders].median() - log_masses
    least_gap = RESTARTS.least_gap + RESTARTS.least_mass_gap_in_sds * math.sqrt(size / 2)
    is_negligible = lags & (mass_gaps > least_gap)
    is_doubtful = is_negligible & (mass_gaps < least_gap + _CERTAIN_GAP_PER_COORDINATE * size)
    state = _moved(state, kernel, lags, is_negligible)
    return Restarted(state, replaced + int(is_negligible.sum()), replaced + int(is_doubtful.sum()))


def _with_masses(state: State, lags: Tensor, leaders: Tensor) -> tuple[State, Tensor]:
    """The state after pilot steps, and the log of the mass of the modes of the `leaders` and of each chain that `lags`.

    A chain that was only slow goes on from where those steps have brought it.
    """
    is_measured = lags.index_fill(0, leaders, True) | (not state.target.takes_any_count(state.position))
    chains = is_measured.nonzero()[:, 0]
    dynamics = Dynamics(State(state.target, take(state.position, chains), state.log_prob[chains]), state.beta)
    found = estimate_masses(dynamics, RESTARTS.mass_steps)
    measured = dynamics.moved_to(found.point, found.point.log_prob != dynamics.state.log_prob)
    rows = (is_measured.cumsum(0) - 1).clamp(min=0)
    position = choose(lags, take(measured.position, rows), state.position)
    log_prob = measured.log_prob[rows].where(lags, state.log_prob)
    return replace(state, position=position, log_prob=log_prob), found.log_mass[rows]


def _log_densities(state: State) -> Tensor:
    """The log-density of the free coordinates, in which a spike at a bound is no higher than the rest of its mode."""
    return state.log_prob + log_jacobian_at(state)


def _leaders(state: State) -> Tensor:
    return _log_densities(state).topk(math.ceil(RESTARTS.leading_fraction * len(state.log_prob))).indices


def _least_gap(state: State) -> float:
    return RESTARTS.least_gap + RESTARTS.least_gap_in_sds * math.sqrt(flatten(state.position).shape[1] / 2)


def _lags(state: State) -> Tensor:
    """Whether each chain is further below the leaders than chance could put it."""
    heights = _log_densities(state)
    return heights[_leaders(state)].median() - heights > _least_gap(state)


def _explored(state: State, kernel: Kernel) -> Restarted:
    """Put the lowest of a few chains where one of many explorers has climbed far above them all, if one does.

    Chains that disagree show that there are several modes, and a few chains may all have missed the main one.
    """
    chains = len(state.log_prob)
    if chains >= RESTARTS.explorers / 2 or not state.target.takes_any_count(state.position):
        return Restarted(state)
    space = Space(state)
    free = space.free(state.position)
    origins = torch.arange(RESTARTS.explorers, device=free.device) % chains
    sound = take(state.position, origins)
    position = space.constrain(free.mean(0) + free.std(0) * torch.randn_like(free[origins]))[0]
    position = choose(state.target(position, sound) > -math.inf, position, sound)
    dynamics = Dynamics(State(state.target, position, state.target(position, sound)), state.beta)
    found = estimate_masses(dynamics, RESTARTS.exploring_steps)
    explorers = dynamics.moved_to(found.point, found.point.log_prob != dynamics.state.log_prob)
    best = found.log_mass.argmax(0, keepdim=True)
    heights = _log_densities(state)
    if not _log_densities(explorers)[best] - heights.max() > _least_gap(state):
        return Restarted(state)
    is_lowest = torch.arange(chains, device=free.device) == heights.argmin()
    state = _moved(state, kernel, is_lowest, is_lowest)
    position = choose(is_lowest, take(explorers.position, best), state.position)
    return Restarted(
        replace(state, position=position, log_prob=explorers.log_prob[best].where(is_lowest, state.log_prob)), 1
    )


def _moved(state: State, kernel: Kernel, lags: Tensor, leaves: Tensor) -> State:
    """Each chain that `lags` takes the tuning of a random one that does not, and its position too if it `leaves`."""
    if not lags.any():
        return state
    own = torch.arange(len(lags), device=lags.device)
    hosts = own[~lags]
    sources = hosts[torch.randint_like(own, len(hosts))].where(lags, own)
    tuning = kernel._take_chains(state.tuning, sources)
    sources = sources.where(leaves, own)
    position = take(state.position, sources)
    return replace(state, position=position, log_prob=state.log_prob[sources], tuning=tuning, cache={})
