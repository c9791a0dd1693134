"""Hamiltonian Monte Carlo."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._checks import check_count, check_number
from ._kernel import Info, Kernel, State, Tuning, accept, refuse_chains
from ._metric import fit_metric
from ._positions import Position, apply, choose
from ._space import Space, stretch
from ._tuning import MOST_DENSE, add_rows, is_usable, tune_step, typical_chains, window_is_full

_DIVERGED = 1000.0  # An error in the energy, as in Stan.
_EARLY_STEPS = 8  # Until the metric is known, long trajectories of tiny steps would be wasted.
_CAREFUL_SHARE = 0.1  # Chains that take a smaller step, so that none stays stuck where the usual one fails.
_LENGTH_RATE = 0.05
_GOLDEN = (5**0.5 - 1) / 2

Point = dict[str, Tensor]


class HMC(Kernel):
    """Follows the gradient of `log_prob`. All chains take the same number of steps, so none waits for another.

    Warm-up tunes the step size, the metric, and the length of a trajectory, the last by the ChEES criterion of
    Hoffman, Radul and Sountsov (2021). The metric is dense for up to 256 coordinates, given enough draws.

    Args:
        target_acceptance: Raise it toward 1 if there are divergences.
        max_steps: The most gradients for one draw.
    """

    default_warmup = 300

    def __init__(self, *, target_acceptance: float = 0.9, max_steps: int = 256) -> None:
        self.target_acceptance = check_number("target_acceptance", target_acceptance, above=0, below=1)
        self.max_steps = check_count("max_steps", max_steps)

    def start_tuning(self, state: State) -> Tuning:
        free = Space.start(state, self)
        refuse_chains(_evaluate(state, Space(state), free)[1]["is_lost"], "where the gradient is NaN or infinite")
        metric = {"factor": torch.ones_like(free[0]), "center": free.mean(0)}
        windows = {"opened": 0, "points": {}, "gradients": {}}
        return {"log_step": math.log(0.2), "log_length": math.log(1.2), "length_square": 0.0, **metric, **windows}

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        space = Space(state)
        tuning = state.tuning
        start = state.cache or _evaluate(state, space, space.free(state.position))[1]
        # Lengths are spread evenly up to twice their mean, so that no orbit returns to its start every time.
        step = math.exp(tuning["log_step"])
        length = 2 * math.exp(tuning["log_length"]) * ((state.step + 1) * _GOLDEN % 1)
        most = min(self.max_steps, _EARLY_STEPS) if 4 * state.step < state.warmup else self.max_steps
        count = min(math.ceil(length / step), most)
        sizes = step * (torch.rand_like(start["free"][:, :1]) / _CAREFUL_SHARE).clamp(max=1).square()

        factor = tuning["factor"]
        momentum = torch.randn_like(start["free"])
        energy = momentum.square().sum(1) / 2 - start["log_jacobian"]
        point = start
        is_lost = torch.zeros_like(start["is_lost"])
        for index in range(count):
            momentum = momentum.addcmul(stretch(point["gradient"], factor.t()), sizes, value=1 if index else 0.5)
            position, point = _evaluate(state, space, point["free"].addcmul(stretch(momentum, factor), sizes))
            is_lost |= point["is_lost"]
        momentum = momentum.addcmul(stretch(point["gradient"], factor.t()), sizes, value=0.5)
        gain = energy - (momentum.square().sum(1) / 2 - point["log_jacobian"])
        gain = (gain + state.beta * (point["log_prob"] - state.log_prob)).masked_fill(is_lost, -math.inf)

        moves, chances = accept(gain)
        position = choose(moves, position, state.position)
        log_prob = point["log_prob"].where(moves, state.log_prob)
        state = replace(state, position=position, log_prob=log_prob, cache=choose(moves, point, start))
        if state.step < state.warmup:
            tuning = self._tuned(state, chances)
            if 4 * state.step >= state.warmup:
                slope = _length_slope(state.tuning, start["free"], point["free"], momentum * sizes * count, chances)
                self._tune_length(tuning, slope)
        return replace(state, step=state.step + 1, tuning=tuning), Info(chances, ~(gain > -_DIVERGED))

    def _tuned(self, state: State, chances: Tensor) -> Tuning:
        tuning = dict(state.tuning)
        typical = typical_chains(state)
        rate = float(chances.mean())
        # A rate near 1 says little about how much too small the step is, so it earns a larger rise.
        error = (
            0.5
            if rate > 1 - (1 - self.target_acceptance) / 20 and 2 * state.step < state.warmup
            else rate - self.target_acceptance
        )
        tuning["log_step"] = tune_step(state, tuning["log_step"], error)
        free = state.cache["free"][typical]
        gradient = state.cache["gradient"][typical]
        size = free.shape[1]
        dense = size <= MOST_DENSE
        tuning["points"] = add_rows(tuning["points"], free, dense)
        tuning["gradients"] = add_rows(tuning["gradients"], gradient, dense)
        if window_is_full(state, tuning["opened"], math.ceil((3 * size + 20) / len(free))):
            if is_usable(factor := fit_metric(tuning["points"], tuning["gradients"]).to(free.dtype)):
                tuning.update(factor=factor, center=tuning["points"]["mean"].to(free.dtype))
            tuning.update(opened=state.step + 1, points={}, gradients={})
        return tuning

    def _tune_length(self, tuning: Tuning, slope: float) -> None:
        """RMSProp on the log of the length, which is kept between one step and the most allowed."""
        if math.isfinite(slope) and slope:
            tuning["length_square"] = square = 0.9 * (tuning["length_square"] or slope**2) + 0.1 * slope**2
            log_steps = tuning["log_length"] + _LENGTH_RATE * slope / math.sqrt(square) - tuning["log_step"]
            tuning["log_length"] = tuning["log_step"] + min(max(log_steps, -0.7), math.log(self.max_steps / 2))


def _length_slope(tuning: Tuning, start: Tensor, end: Tensor, travel: Tensor, chances: Tensor) -> float:
    """The slope, in the log of the length, of the mean squared change of ‖x − center‖², measured in the metric."""
    factor = tuning["factor"]
    offsets = torch.stack([start, end]) - tuning["center"]
    if factor.ndim == 1:
        before, after = offsets / factor
    else:
        before, after = torch.linalg.solve_triangular(factor.T, offsets, upper=True, left=False)
    slopes = (after.square().sum(1) - before.square().sum(1)) * (after * travel).sum(1)
    return float((chances * slopes).nan_to_num(0, 0, 0).mean())


def _evaluate(state: State, space: Space, free: Tensor) -> tuple[Position, Point]:
    """A chain is lost where the density or its gradient is not finite. Its gradient is then 0."""
    with torch.enable_grad():
        leaf = free.detach().requires_grad_()
        position, log_jacobian = space.constrain(leaf)
        log_prob = state.target(position, state.position)
        total = (state.beta * log_prob + log_jacobian).sum()
        gradient = torch.autograd.grad(total, leaf, allow_unused=True)[0] if total.requires_grad else None
    if gradient is None:
        raise ValueError(
            "HMC needs a log_prob that autograd can differentiate, and this one has no gradient; use Metropolis"
        )
    position = apply(Tensor.detach, position)
    log_prob = log_prob.detach()
    is_possible = log_prob > -math.inf
    has_gradient = gradient.mul(0).sum(1) == 0
    state.target.record_faults(is_possible & ~has_gradient, position)
    is_lost = ~(is_possible & has_gradient)
    point = {"free": free, "log_prob": log_prob, "log_jacobian": log_jacobian.detach(), "is_lost": is_lost}
    return position, point | {"gradient": gradient.masked_fill(is_lost[:, None], 0)}
