"""The moves with which `anneal` searches a continuous function, unless it is given a kernel.

A joint step must land in a better basin of every coordinate at once, which on a rugged function it never does. So most
steps move one coordinate, by a length from a range of many powers of ten. Chains that fall behind are replaced by
copies of those ahead, as in population annealing (Hukushima and Iba 2003), so that all build on what one has found.
"""

import math
from dataclasses import replace

import torch

from ..._resampling import systematic
from .._core.kernel import Info, Kernel, State, Tuning, accept
from .._core.positions import choose, take
from .._core.space import Space
from .._kernels.metropolis import Metropolis

_JOINT_PERIOD = 3  # One step in so many moves all coordinates, which is what follows a narrow valley.
_RESAMPLING_PERIOD = 10
_FAR_FRACTION = 0.6  # Of the moves of one coordinate are on the scale of the search, and the rest on that of a basin.
_FAR_RANGE = (-1.0, 1.0)  # Decades around that scale.
_TARGET_ACCEPTANCE = 0.35


class PopulationAnnealing(Kernel):
    """Its `tuning` has that of the joint steps, the lengths of near and far moves, and the last resampling's `beta`."""

    def __init__(self) -> None:
        self._joint = Metropolis()

    def start_tuning(self, state: State) -> Tuning:
        free = Space.start(state, self._joint)
        spread = free.std(0, correction=0)
        reach = spread.maximum(free.abs().mean(0) / 2).where(spread > 0, free[0].abs().clamp(min=1))
        return {"joint": self._joint.start_tuning(state), "far": reach, "near": reach / 10, "beta": 0.0}

    def step(self, state: State) -> tuple[State, Info]:
        step = state.step + 1
        if step % _JOINT_PERIOD == 1:
            joint = replace(state, tuning=state.tuning["joint"], step=state.step // _JOINT_PERIOD)
            joint, info = self._joint.step(replace(joint, warmup=state.warmup // _JOINT_PERIOD))
            state = replace(joint, tuning=state.tuning | {"joint": joint.tuning}, warmup=state.warmup)
        else:
            state, info = _move_one_coordinate(state)
        if step % _RESAMPLING_PERIOD == 0:
            state = _resampled(state)
        return replace(state, step=step), info


def _move_one_coordinate(state: State) -> tuple[State, Info]:
    """Move one coordinate of each chain. The cache is that of `Metropolis`, which has always stepped before."""
    here = state.cache
    tuning = state.tuning
    chains, size = here["free"].shape
    picks = torch.randint(size, (chains,), device=here["free"].device)
    kinds, decades = torch.rand_like(here["free"][:, :1].expand(-1, 2)).unbind(1)
    is_near = kinds > _FAR_FRACTION
    far = tuning["far"][picks] * 10 ** (_FAR_RANGE[0] + (_FAR_RANGE[1] - _FAR_RANGE[0]) * decades)
    shifts = tuning["near"][picks].where(is_near, far) * torch.randn_like(far)
    free = here["free"].scatter_add(1, picks[:, None], shifts[:, None])
    position, log_jacobian = Space(state).constrain(free)
    log_prob = state.target(position, state.position)
    moves, acceptance = accept(state.beta * (log_prob - state.log_prob) + (log_jacobian - here["log_jacobian"]))
    errors = ((acceptance - _TARGET_ACCEPTANCE) * is_near).to(free.dtype) * min(1.0, 2 * size / chains)
    near = tuning["near"] * torch.zeros_like(tuning["near"]).index_add_(0, picks, errors).exp_()
    moved = replace(
        state,
        position=choose(moves, position, state.position),
        log_prob=log_prob.where(moves, state.log_prob),
        cache=choose(moves, {"free": free, "log_jacobian": log_jacobian}, here),
        tuning=tuning | {"near": near.minimum(1e6 * tuning["far"])},
    )
    return moved, Info(acceptance)


def _resampled(state: State) -> State:
    """Copy each chain as often as the cooling since the last time has raised its weight."""
    weights = ((state.beta - state.tuning["beta"]) * (state.log_prob - state.log_prob.max())).nan_to_num(0).softmax(0)
    sources = systematic(weights, len(weights), torch.rand_like(weights[0]))
    return replace(
        state,
        position=take(state.position, sources),
        log_prob=state.log_prob[sources],
        cache=take(state.cache, sources),
        tuning=state.tuning | {"beta": state.beta},
    )


def default_steps(state: State) -> int:
    """Enough for each coordinate of each chain to be tried some 50 times, and for a few chains more often."""
    size = Space(state).free(state.position).shape[1]
    return min(20_000, math.ceil(max(750, 75 * size) * max(1.0, 32 / len(state.log_prob)) ** 0.5))
