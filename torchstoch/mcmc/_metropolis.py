"""Random-walk Metropolis."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._checks import check_number
from ._kernel import Info, Kernel, State, Tuning, accept
from ._positions import choose
from ._space import Space, stretch
from ._tuning import MOST_DENSE, Moments, add_rows, is_usable, tune_step, typical_chains, window_is_full


class Metropolis(Kernel):
    """Proposes a Gaussian step, and needs no gradient. Past a few dozen dimensions `HMC` is far faster.

    During warm-up the step takes the covariance of all chains, and a size at which 23% of moves are accepted, or
    44% in one dimension (Gelman, Roberts and Gilks 1996).

    Args:
        scale: A fixed standard deviation for each free coordinate, in place of all tuning.
    """

    def __init__(self, scale: float | None = None) -> None:
        self.scale = None if scale is None else check_number("scale", scale, above=0)

    def start_tuning(self, state: State) -> Tuning:
        free = Space.start(state, self)
        factor = torch.ones_like(free[0])
        size = free.shape[1]
        if self.scale is not None:
            return {"log_step": math.log(self.scale), "factor": factor}
        spread = free.std(0, correction=0)
        factor = spread.where(spread > 0, factor)
        factor = factor.diag() if size <= MOST_DENSE else factor
        return {"log_step": -math.log(size) / 2, "factor": factor, "opened": 0, "window": {}}

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        space = Space(state)
        cache = state.cache
        tuning = state.tuning
        if not cache:
            free = space.free(state.position)
            cache = {"free": free, "log_jacobian": space.constrain(free)[1]}
        noise = stretch(torch.randn_like(cache["free"]), tuning["factor"])
        free = cache["free"].add(noise, alpha=math.exp(tuning["log_step"]))
        position, log_jacobian = space.constrain(free)
        log_prob = state.target(position, state.position)
        moves, chances = accept(state.beta * (log_prob - state.log_prob) + (log_jacobian - cache["log_jacobian"]))
        cache = choose(moves, {"free": free, "log_jacobian": log_jacobian}, cache)
        position = choose(moves, position, state.position)
        log_prob = log_prob.where(moves, state.log_prob)
        state = replace(state, position=position, log_prob=log_prob, cache=cache)
        if self.scale is None and state.step < state.warmup:
            tuning = _tuned(state, chances)
        return replace(state, step=state.step + 1, tuning=tuning), Info(chances)


def _tuned(state: State, chances: Tensor) -> Tuning:
    tuning = dict(state.tuning)
    free = state.cache["free"][typical_chains(state)]
    size = free.shape[1]
    tuning["log_step"] = tune_step(state, tuning["log_step"], 2 * (float(chances.mean()) - 0.234 - 0.206 / size))
    tuning["window"] = window = add_rows(tuning["window"], free, tuning["factor"].ndim == 2)
    if window_is_full(state, tuning["opened"], 10):
        # A tuned walk needs about three steps a dimension to forget where it was.
        independent = len(free) - 1 + window["count"] / (3 * size)
        factor = _reshaped(tuning["factor"].double(), window, independent).to(free.dtype)
        tuning.update(factor=factor if is_usable(factor) else tuning["factor"], opened=state.step + 1, window={})
    return tuning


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
