"""Parallel tempering."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any, TypedDict, cast

import numpy as np
import torch
from torch import Tensor

from ..._checks import check_count, check_number
from .._core.constants import LADDERS
from .._core.kernel import Info, Kernel, State, TrajectoryInfo, Tuning, accept, check_kernel, statistics_of
from .._core.positions import concatenate, take

_UNTRIED, _RISING, _FALLING = 0, 1, 2  # A replica has yet to be coldest; was last coldest; has since been hottest.
_FEWEST_ROUND_TRIPS = 2  # For each chain.
_LOWEST_SWAP_RATE = 0.15


class Ladder(TypedDict):
    """The tuning of `ParallelTempering`.

    Attributes:
        levels: The `position`, `log_prob` and `tuning` of each level, from the coldest.
        temperatures: That of each level, or None for those that the kernel was given.
        swap_rates: The running mean probability of a swap between each pair of neighbours.
        spaced: The number of steps before the temperatures were last set.
        headings: Where the replica at each level of each chain is bound, of shape (levels, chains).
        round_trips: How often a replica has gone from the coldest level to the hottest and back, for each chain.
    """

    levels: list[dict[str, Any]]
    temperatures: list[float] | None
    swap_rates: Tensor
    spaced: int
    headings: Tensor
    round_trips: Tensor


def first_ladder(levels: list[dict[str, Any]], temperatures: list[float] | None) -> Ladder:
    log_prob = levels[0]["log_prob"]
    return {
        "levels": levels,
        "temperatures": temperatures,
        "swap_rates": log_prob.new_zeros(len(levels) - 1),
        "spaced": 0,
        "headings": log_prob.new_full((len(levels), len(log_prob)), _UNTRIED, dtype=torch.int8),
        "round_trips": torch.zeros_like(log_prob, dtype=torch.long),
    }


class ParallelTempering(Kernel):
    """Gives each chain hotter copies, which cross between modes and hand their positions down.

    Each step moves every level with `kernel`, which is tuned for each apart, and offers swaps between the even or
    the odd neighbours in turn (Syed et al. 2022). `Metropolis`, `HMC` and `NUTS` move all levels in one batch. Only
    the coldest level is kept, and the acceptance rate is its own. The density must have a finite integral at the
    highest temperature too, which heavy tails may not.

    `trace.tuning` has the `temperatures`, the `swap_rates` of their pairs, and each chain's `round_trips` from the
    coldest level to the hottest and back. A run with too few of either warns.

    Args:
        kernel: Any kernel.
        temperatures: By default warm-up chooses from 8 to 48 levels, and spaces them so that every pair swaps about
            half of the time. A number fixes how many there are, and a rising list that starts at 1 fixes them all.
        hottest: The highest temperature, which should be about the depth in nats of the valleys to be crossed.
    """

    restarts_stragglers = False  # Its hot levels free them.

    def __init__(
        self, kernel: Kernel, temperatures: int | Sequence[float] | None = None, *, hottest: float = 100.0
    ) -> None:
        if isinstance(kernel, ParallelTempering):
            raise ValueError("kernel is tempered already; give one ParallelTempering all the temperatures")
        self.kernel = check_kernel(kernel)
        self.default_warmup = kernel.default_warmup
        self._tunes_count = temperatures is None
        self._tunes_spacing = temperatures is None or isinstance(temperatures, int)
        if temperatures is None or isinstance(temperatures, int):
            count = LADDERS.fewest_levels if temperatures is None else check_count("temperatures", temperatures, 2)
            top = check_number("hottest", hottest, above=1)
            temperatures = [top ** (level / (count - 1)) for level in range(count)]
        self.temperatures = [check_number("temperatures", float(each), at_least=1) for each in temperatures]
        if self.temperatures[:1] != [1] or self.temperatures != sorted(set(self.temperatures)):
            raise ValueError(f"temperatures must start at 1 and rise, got {self.temperatures}")

    def __repr__(self) -> str:
        return f"ParallelTempering({self.kernel!r}, {self.temperatures})"

    def settings(self) -> dict[str, Any]:
        """The arguments that decide the draws."""
        return super().settings() | {"temperatures": self.temperatures}

    def start_tuning(self, state: State) -> Tuning:
        """Return the first `tuning` of `state`, in which every level stands where the chains do."""
        level = {"position": state.position, "log_prob": state.log_prob, "tuning": self.kernel.start_tuning(state)}
        return dict(first_ladder([level] * len(self.temperatures), self.temperatures))

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        """Move every level of `state` once and offer swaps, and return the new state with the coldest one's report."""
        ladder = cast(Ladder, state.tuning)
        temperatures = ladder["temperatures"] or self.temperatures
        levels = self._levels(state)
        if state.target.takes_any_count(state.position):
            moved = self.kernel._step_levels(levels)
        else:
            moved = [self.kernel.step(level) for level in levels]
        ladder = _swapped(ladder | {"temperatures": temperatures}, [level for level, _ in moved], state.step)
        step = state.step + 1
        if self._tunes_spacing and step in {int(time * state.warmup) for time in LADDERS.times}:
            ladder = _respaced(ladder, temperatures, step, self._tunes_count)
        coldest = ladder["levels"][0]
        state = replace(state, position=coldest["position"], log_prob=coldest["log_prob"], cache={})
        return replace(state, step=step, tuning=dict(ladder)), _report([info for _, info in moved])

    def _free_parts(self, state: State) -> set[str]:
        return self.kernel._free_parts(state)

    def _levels(self, state: State) -> list[State]:
        temperatures = state.tuning["temperatures"] or self.temperatures
        return [
            replace(state, beta=state.beta / temperature, cache={}, **saved)
            for temperature, saved in zip(temperatures, state.tuning["levels"], strict=True)
        ]

    def _launches(self, state: State) -> Hashable:
        keys = [self.kernel._launch_key(level) for level in self._levels(state)]
        return None if None in keys else (state.step % 2, _rate_gain(cast(Ladder, state.tuning), state.step), *keys)

    def _for_likelihood_power(self, beta: float) -> Kernel:
        raise ValueError(f"smc tempers the density itself; pass kernel={self.kernel!r} without ParallelTempering")

    def _problems(self, state: State) -> list[str]:
        rates = state.tuning["swap_rates"]
        if not len(rates):
            return []
        trips = float(state.tuning["round_trips"].float().mean())
        if trips >= _FEWEST_ROUND_TRIPS and rates.min() >= _LOWEST_SWAP_RATE:
            return []
        advice = "run longer" if rates.min() >= _LOWEST_SWAP_RATE or self._tunes_count else "leave out temperatures="
        return [
            f"the ladder made {trips:.1f} round trips a chain, and its lowest swap rate is {float(rates.min()):.2f}, "
            f"so the weights of modes may still be those of the start, whatever R-hat says; {advice}, or use smc"
        ]


def _report(infos: list[Info]) -> Info:
    """The coldest level's report, with the gradients of all. Its energy is left out, as a swap may have changed it."""
    statistics = {name: value for name, value in statistics_of(infos[0]).items() if name in ("step_size",)}
    if "n_steps" in statistics_of(infos[0]):
        statistics["n_steps"] = torch.stack([statistics_of(info)["n_steps"] for info in infos]).sum(0)
    return TrajectoryInfo.of(infos[0].acceptance, infos[0].diverged, statistics)


def _swapped(ladder: Ladder, levels: list[State], step: int) -> Ladder:
    """The ladder of `levels` after each even or each odd pair of neighbours has been offered a swap."""
    log_prob = torch.stack([level.log_prob for level in levels])
    count, chains = log_prob.shape
    cold = slice(step % 2, count - 1, 2)
    hot = slice(step % 2 + 1, count, 2)
    betas = torch.stack([log_prob.new_full((1,), level.beta) for level in levels])
    swaps, acceptance = accept((betas[cold] - betas[hot]) * (log_prob[hot] - log_prob[cold]))
    sources = torch.arange(count * chains, device=log_prob.device).view(count, chains)
    sources[cold] += chains * swaps
    sources[hot] -= chains * swaps

    position = concatenate([level.position for level in levels])
    log_prob = log_prob.take(sources)
    saved = [
        {"position": take(position, sources[index]), "log_prob": log_prob[index], "tuning": level.tuning}
        for index, level in enumerate(levels)
    ]
    rates = ladder["swap_rates"].clone()
    rates[cold] = rates[cold].lerp(acceptance.mean(1).to(rates.dtype), _rate_gain(ladder, step))

    headings = ladder["headings"].take(sources)
    round_trips = ladder["round_trips"] + (headings[0] == _FALLING)
    headings[0].fill_(_RISING)
    headings[-1].masked_fill_(headings[-1] == _RISING, _FALLING)
    return ladder | {"levels": saved, "swap_rates": rates, "headings": headings, "round_trips": round_trips}


def _rate_gain(ladder: Ladder, step: int) -> float:
    """The weight of this step's offers in the running mean of the swap rates."""
    offers = (step - ladder["spaced"]) // 2 + 1
    return max(LADDERS.slowest_rate, 1 / offers)


def _respaced(ladder: Ladder, temperatures: list[float], step: int, tunes_count: bool) -> Ladder:
    """Space the levels so that all pairs swap equally often. Each new level starts as the nearest old one."""
    if step - ladder["spaced"] < LADDERS.fewest_steps:
        return ladder
    # If log-densities are normal, and their means lie d sds apart, a swap has the probability 2 Φ(−d / √2).
    rates = ladder["swap_rates"].cpu().double().clamp(LADDERS.least_rate, 1 - LADDERS.least_rate)
    distances = -torch.special.ndtri(rates / 2).numpy()
    count = len(temperatures)
    if tunes_count:
        wanted = -float(torch.special.ndtri(torch.tensor(LADDERS.target_rate / 2, device="cpu")))
        count = min(max(math.ceil(distances.sum() / wanted) + 1, LADDERS.fewest_levels), LADDERS.most_levels)
    marks = np.concatenate([[0], distances.cumsum()])
    logs = np.interp(np.linspace(0, marks[-1], count), marks, np.log(temperatures))
    nearest = np.abs(logs[:, None] - np.log(temperatures)).argmin(1).tolist()
    return {
        "levels": [ladder["levels"][index] for index in nearest],
        "temperatures": [1.0, *np.exp(logs[1:-1]).tolist(), temperatures[-1]],
        "swap_rates": ladder["swap_rates"].new_zeros(count - 1),
        "spaced": step,
        "headings": torch.stack([ladder["headings"][index] for index in nearest]),
        "round_trips": ladder["round_trips"],
    }
