"""Parallel tempering."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._checks import check_count, check_number
from ._kernel import Info, Kernel, State, Tuning, accept, check_kernel
from ._positions import choose


class ParallelTempering(Kernel):
    """Gives each chain hotter copies, which cross between modes and hand their positions down.

    Each step moves every level with `kernel`, which is tuned for each apart, and offers swaps between the even or
    the odd neighbours in turn (Syed et al. 2022). Only the coldest level is kept. The density must have a finite
    integral at the highest temperature too, which heavy tails may not.

    Args:
        kernel: Any kernel.
        temperatures: A rising list that starts at 1; or a number of levels, spaced geometrically up to `hottest`.
        hottest: About the depth in nats of the valleys to be crossed.

    The acceptance rate is that of the coldest level. `trace.tuning["swap_rates"]` has that of each pair; where one
    is below 0.2, add levels.
    """

    restarts_stragglers = False  # Its hot levels free them.

    def __init__(self, kernel: Kernel, temperatures: int | Sequence[float] = 8, *, hottest: float = 100.0) -> None:
        if isinstance(kernel, ParallelTempering):
            raise ValueError("kernel is tempered already; give one ParallelTempering all the temperatures")
        self.kernel = check_kernel(kernel)
        self.default_warmup = kernel.default_warmup
        if isinstance(temperatures, int):
            last = check_count("temperatures", temperatures, 2) - 1
            top = check_number("hottest", hottest, above=1)
            temperatures = [top ** (level / last) for level in range(last + 1)]
        self.temperatures = [check_number("temperatures", float(each), at_least=1) for each in temperatures]
        if self.temperatures[:1] != [1] or self.temperatures != sorted(set(self.temperatures)):
            raise ValueError(f"temperatures must start at 1 and rise, got {self.temperatures}")

    def __repr__(self) -> str:
        return f"ParallelTempering({self.kernel!r}, {self.temperatures})"

    def start_tuning(self, state: State) -> Tuning:
        level = _packed(replace(state, tuning=self.kernel.start_tuning(state)))
        return {
            "levels": [level] * len(self.temperatures),
            "swap_rates": state.log_prob.new_zeros(len(self.temperatures) - 1),
        }

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        levels = []
        infos = []
        for temperature, saved in zip(self.temperatures, state.tuning["levels"], strict=True):
            level = replace(state, beta=state.beta / temperature, cache={}, **saved)
            level, info = self.kernel.step(level)
            levels.append(level)
            infos.append(info)
        rates = state.tuning["swap_rates"].clone()
        for index in range(state.step % 2, len(levels) - 1, 2):
            cold, hot = levels[index : index + 2]
            swaps, chances = accept((cold.beta - hot.beta) * (hot.log_prob - cold.log_prob))
            levels[index : index + 2] = _taken(cold, hot, swaps), _taken(hot, cold, swaps)
            rates[index].lerp_(chances.mean(), max(0.02, 1 / math.ceil((state.step + 1) / 2)))
        tuning = {"levels": [_packed(level) for level in levels], "swap_rates": rates}
        return replace(levels[0], beta=state.beta, tuning=tuning, cache={}), infos[0]


def _packed(state: State) -> dict[str, Any]:
    return {"position": state.position, "log_prob": state.log_prob, "tuning": state.tuning}


def _taken(own: State, other: State, swaps: Tensor) -> State:
    position = choose(swaps, other.position, own.position)
    return replace(own, position=position, log_prob=other.log_prob.where(swaps, own.log_prob))
