"""Kernels that move the levels of a temperature ladder in one batch."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .kernel import Info, Kernel, State, TrajectoryInfo, statistics_of
from .positions import concatenate, take


class Levels:
    """States of one density, with equally many chains each, that differ in their temperature and tuning.

    Attributes:
        states: The state of each level.
        joined: One state with the chains of all levels in order, and the first one's other fields.
        beta: The power of the density: a number for one level, or else a tensor of shape (all chains,).
    """

    def __init__(self, states: Sequence[State]) -> None:
        self.states = states
        self.chains = states[0].log_prob.shape[0]
        self.joined = states[0]
        self.beta: float | Tensor = states[0].beta
        if len(states) > 1:
            position = concatenate([state.position for state in states])
            log_prob = torch.cat([state.log_prob for state in states])
            self.joined = replace(states[0], position=position, log_prob=log_prob, cache={})
            self.beta = self.for_each_chain([state.beta for state in states], log_prob)

    def for_each_chain(self, values: Sequence[float], like: Tensor) -> Tensor:
        """One number for each level as one for each chain, in the dtype and on the device of `like`."""
        columns = [like.new_full((self.chains,), value) for value in values]
        return columns[0] if len(columns) == 1 else torch.cat(columns)

    def rows(self, level: int) -> slice:
        """The chains of `level` among all."""
        return slice(level * self.chains, (level + 1) * self.chains)

    def split(self, moved: State, info: Info) -> list[tuple[State, Info]]:
        """Each level one step on, given the joined state after its move. Tunings are as they were."""
        if len(self.states) == 1:
            return [(replace(moved, step=moved.step + 1), info)]
        results: list[tuple[State, Info]] = []
        for level, state in enumerate(self.states):
            rows = self.rows(level)
            position = take(moved.position, rows)
            cache = take(moved.cache, rows)
            state = replace(state, position=position, log_prob=moved.log_prob[rows], cache=cache, step=state.step + 1)
            diverged = None if info.diverged is None else info.diverged[rows]
            results.append((state, TrajectoryInfo.of(info.acceptance[rows], diverged, take(statistics_of(info), rows))))
        return results


class LevelKernel(Kernel):
    """A kernel whose one move serves a lone state and a whole ladder alike."""

    @torch.no_grad()
    def step(self, state: State) -> tuple[State, Info]:
        """Move every chain of `state` once, and return the new state with a report."""
        return self._move(Levels([state]))[0]

    def _step_levels(self, levels: Sequence[State]) -> list[tuple[State, Info]]:
        if type(self).step is not LevelKernel.step:  # A subclass's own step must not be bypassed.
            return super()._step_levels(levels)
        return self._move(Levels(levels))

    @abstractmethod
    def _move(self, levels: Levels) -> list[tuple[State, Info]]:
        """Move the chains of all `levels` once, and tune each level."""
