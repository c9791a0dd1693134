"""Finding a posterior's modes, and jumping between them.

Tempering alone loses a narrow mode: in d dimensions, one that is r times narrower has about r^(-d(1 - β)) of its final
weight at the power β, so no particle stays in it. A jump maps one mode onto another and brings them back in time. It
is a Metropolis-Hastings move, so modes that are measured badly cost speed and never exactness.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._adaptation.hamiltonian import Adaptation, metric_of
from .._adaptation.pilot import estimate_masses
from .._core.kernel import State, accept
from .._core.positions import choose, concatenate, take
from .._core.space import Space
from .._dynamics.integrator import Dynamics, has_gradient
from .._dynamics.metric import Dense, LowRank
from .._kernels.hmc import HMC
from .modes import label_modes

_SEARCH_STEPS = 40
_MIRRORED_CHAINS = 256
_MEASURING_CHAINS = 64  # For each mode.
_MEASURING_STEPS = 60
_NEGLIGIBLE_GAP = 50.0  # Nats of estimated mass, plus the next for each coordinate.
_NEGLIGIBLE_GAP_PER_COORDINATE = 5.0


class Mode(NamedTuple):
    """The mean of a mode in free coordinates, and the map from a standard normal to its shape."""

    center: Tensor
    metric: Dense | LowRank


def find_modes(state: State) -> list[Mode]:
    """Let every chain of `state` climb its density, and measure the modes that they reach, if there are several."""
    if not has_gradient(state):
        return []
    arrived, log_masses = _climb(state)
    mirrored, more_log_masses = _climb(_opposite(arrived, Space(state).free(state.position).median(0).values))
    position = concatenate([arrived.position, mirrored.position])
    arrived = State(state.target, position, torch.cat([arrived.log_prob, mirrored.log_prob]))
    log_masses = torch.cat([log_masses, more_log_masses])

    free = Space(state).free(position)
    least_log_mass = log_masses.max() - _NEGLIGIBLE_GAP - _NEGLIGIBLE_GAP_PER_COORDINATE * free.shape[1]
    chains = ((log_masses > least_log_mass) & free.isfinite().all(1)).nonzero()[:, 0]
    labels = label_modes(state, free[chains], log_masses[chains])
    groups = [chains[labels == label] for label in range(int(labels.max()) + 1)]
    if len(groups) < 2:
        return []
    modes, heights = _measured(arrived, groups)
    # Chains that were still on their way to a mode may have seemed to be in another.
    kinds = label_modes(state, torch.stack([mode.center for mode in modes]), heights).tolist()
    modes = [mode for index, mode in enumerate(modes) if kinds.index(kinds[index]) == index]
    return modes if len(modes) > 1 else []


def _climb(state: State) -> tuple[State, Tensor]:
    """The chains where their climbs end, and the estimated log of the mass of each one's mode."""
    dynamics = Dynamics(state, 1.0)
    found = estimate_masses(dynamics, _SEARCH_STEPS)
    return dynamics.moved_to(found.point, found.point.log_prob != state.log_prob), found.log_mass


def _opposite(state: State, middle: Tensor) -> State:
    """Some of the chains, mirrored in `middle`. A change of sign often gives a mode whose basin no start is in."""
    space = Space(state)
    here = take(state.position, slice(_MIRRORED_CHAINS))
    there = space.constrain(2 * middle - space.free(here))[0]
    there = choose(state.target(there, here) > -torch.inf, there, here)
    return State(state.target, there, state.target(there, here))


def _measured(state: State, groups: list[Tensor]) -> tuple[list[Mode], Tensor]:
    """Warm up `HMC` on each group of chains apart, and read its mode and mean height from where that ends."""
    kernel = HMC(target_acceptance=0.8, max_steps=16)
    levels = []
    for group in groups:
        chains = group[torch.arange(_MEASURING_CHAINS, device=group.device) % len(group)]
        level = State(state.target, take(state.position, chains), state.log_prob[chains], _MEASURING_STEPS)
        levels.append(replace(level, tuning=kernel.start_tuning(level)))
    for _ in range(_MEASURING_STEPS):
        levels = [level for level, _ in kernel._step_levels(levels)]
    adaptations = [cast(Adaptation, level.tuning) for level in levels]
    modes = [Mode(adaptation["center"], metric_of(adaptation)) for adaptation in adaptations]
    return modes, torch.stack([level.log_prob.mean() for level in levels])


def jump(state: State, modes: list[Mode]) -> State:
    """Offer each chain the point of another mode that corresponds to where it stands in its own."""
    space = Space(state)
    here = space.free(state.position)
    homes, offsets = _locate(space, here, modes)
    goals = (homes + torch.randint_like(homes, 1, len(modes))) % len(modes)
    there = here
    for index, mode in enumerate(modes):
        there = (mode.center + mode.metric.velocity(offsets)).where((goals == index)[:, None], there)
    position, log_jacobian = space.constrain(there)
    log_prob = state.target(position, state.position)
    log_volumes = torch.stack([mode.metric.log_volume() for mode in modes])
    log_ratio = log_prob - state.log_prob + (log_jacobian - space.constrain(here)[1])
    log_ratio = log_ratio + (log_volumes[goals] - log_volumes[homes])
    ways = there - torch.stack([mode.center for mode in modes])[goals]
    is_within_a_turn = (space.difference(ways, torch.zeros_like(ways)) == ways).all(1)
    can_return = (_locate(space, there, modes)[0] == goals) & is_within_a_turn
    moves, _ = accept(log_ratio.where(can_return, -torch.inf))
    position = choose(moves, position, state.position)
    return replace(state, position=position, log_prob=log_prob.where(moves, state.log_prob), cache={})


def _locate(space: Space, free: Tensor, modes: list[Mode]) -> tuple[Tensor, Tensor]:
    """The mode to which each point is nearest, by that mode's own metric, and the point's whitened offset from it."""
    offsets = torch.stack([mode.metric.whiten(space.difference(free, mode.center)) for mode in modes])
    homes = offsets.square().sum(2).argmin(0)
    return homes, offsets[homes, torch.arange(len(free), device=free.device)]
