"""Random-walk Metropolis."""

import math
from collections.abc import Hashable
from dataclasses import replace
from typing import NotRequired, TypedDict, cast

import torch
from torch import Tensor

from ..._checks import check_number
from ..._precision import cast_like, precise
from .._adaptation.windows import Moments, add_rows, is_usable, tune_step, typical_chains, window_is_full
from .._core.constants import WALKS, WINDOWS
from .._core.kernel import Info, State, Tuning, accept
from .._core.levels import LevelKernel, Levels
from .._core.positions import choose
from .._core.space import Space
from .._dynamics.metric import from_factor, stack


class WalkTuning(TypedDict):
    """The tuning of `Metropolis`.

    Attributes:
        log_step: The log of the size of a step.
        factor: The triangular factor of a step's covariance, or its diagonal.
        opened: The number of steps before the present window.
        window: The moments of its draws.
    """

    log_step: float
    factor: Tensor
    opened: NotRequired[int]
    window: NotRequired[Moments]


class Metropolis(LevelKernel):
    """Proposes a Gaussian step, and needs no gradient. Past a few dozen dimensions `HMC` is far faster.

    During warm-up the step takes the covariance of all chains, and a size at which 23% of moves are accepted, or
    44% in one dimension (Gelman, Roberts and Gilks 1996).

    Args:
        scale: A fixed standard deviation for each free coordinate, in place of all tuning.
    """

    _moves_freely = True

    def __init__(self, scale: float | None = None) -> None:
        self.scale = None if scale is None else check_number("scale", scale, above=0)

    def start_tuning(self, state: State) -> Tuning:
        """Return the first `tuning` of `state`, in which steps have the spread of the chains."""
        free = Space.start(state, self)
        ones = torch.ones_like(free[0])
        if self.scale is not None:
            return {"log_step": math.log(self.scale), "factor": ones}
        spread = free.std(0, correction=0)
        factor = spread.where(spread > 0, ones)
        factor = factor.diag() if len(factor) <= WINDOWS.most_dense else factor
        return {"log_step": -math.log(len(factor)) / 2, "factor": factor, "opened": 0, "window": {}}

    def _move(self, levels: Levels) -> list[tuple[State, Info]]:
        state = levels.joined
        walks = [cast(WalkTuning, level.tuning) for level in levels.states]
        space = Space(state)
        here = state.cache
        if not here:
            free = space.free(state.position)
            here = {"free": free, "log_jacobian": space.constrain(free)[1]}
        noise = stack([from_factor(walk["factor"]) for walk in walks]).velocity(torch.randn_like(here["free"]))
        step_sizes = levels.for_each_chain([math.exp(walk["log_step"]) for walk in walks], noise)
        free = here["free"].addcmul(noise, step_sizes[:, None])
        position, log_jacobian = space.constrain(free)
        log_prob = state.target(position, state.position)
        moves, acceptance = accept(levels.beta * (log_prob - state.log_prob) + (log_jacobian - here["log_jacobian"]))
        moved = replace(
            state,
            position=choose(moves, position, state.position),
            log_prob=log_prob.where(moves, state.log_prob),
            cache=choose(moves, {"free": free, "log_jacobian": log_jacobian}, here),
        )
        results = levels.split(moved, Info(acceptance))
        if self.scale is None and state.step < state.warmup:
            return [(replace(level, tuning=dict(_tuned(level, info.acceptance))), info) for level, info in results]
        return results

    def _launches(self, state: State) -> Hashable:
        return ()

    def _fit_to_population(self, state: State) -> Tuning:
        if self.scale is not None:
            return state.tuning
        old = state.tuning["factor"]
        free = Space(state).free(state.position)
        moments = add_rows({}, free, dense=old.ndim == 2)
        covariance = moments["spread"] / moments["count"]
        if old.ndim == 1:
            factor = cast_like(covariance.sqrt(), old)
        else:
            trust = len(free) / (len(free) + 2 * len(old))
            factor, failure = torch.linalg.cholesky_ex(covariance.diagonal().diag().lerp(covariance, trust))
            factor = old if failure else cast_like(factor, old)
        return state.tuning | {"factor": factor if is_usable(factor) else old, "opened": state.step, "window": {}}


def _tuned(state: State, acceptance: Tensor) -> WalkTuning:
    walk = cast(WalkTuning, state.tuning).copy()
    free = state.cache["free"][typical_chains(state)]
    size = free.shape[1]
    error = float(acceptance.mean()) - WALKS.target_acceptance - WALKS.one_dimensional_excess / size
    walk["log_step"] = tune_step(state, walk["log_step"], 2 * error)
    walk["window"] = add_rows(walk["window"], free, dense=walk["factor"].ndim == 2)
    if window_is_full(state, walk["opened"], WALKS.fewest_window_steps):
        # A tuned walk needs about three steps a dimension to forget where it was.
        independent = len(free) - 1 + walk["window"]["count"] / (3 * size)
        factor = cast_like(_reshaped(precise(walk["factor"]), walk["window"], independent), free)
        if is_usable(factor):
            walk["factor"] = factor
        walk["opened"] = state.step
        walk["window"] = {}
    return walk


def _reshaped(factor: Tensor, window: Moments, independent: float) -> Tensor:
    """Move the shape of the steps toward the window's, as far as its independent draws warrant, at the same volume."""
    if factor.ndim == 1:
        ratios = window["spread"] / factor**2
        trust = independent / (independent + 10)
        change = (trust * ratios / ratios.mean() + (1 - trust)).sqrt()
        return factor * change / change.log().mean().exp()
    trust = independent / (independent + 2 * len(factor))
    half = torch.linalg.solve_triangular(factor, window["spread"], upper=False)
    ratios = torch.linalg.solve_triangular(factor, half.T, upper=False)
    ratios *= trust / ratios.diagonal().mean()
    ratios.diagonal().add_(1 - trust)
    change = torch.linalg.cholesky_ex(ratios).L
    return factor @ change / change.diagonal().log().mean().exp()
