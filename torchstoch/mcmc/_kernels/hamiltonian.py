"""What `HMC` and `NUTS` have in common: all but the trajectory itself, and how its step and length are tuned."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from ..._checks import check_number
from .._adaptation.hamiltonian import Adaptation, after_pilot, first_adaptation, pilot_steps, refitted
from .._adaptation.pilot import pilot_step
from .._core.constants import PILOT, TRAJECTORIES
from .._core.kernel import Info, State, TrajectoryInfo, Tuning, refuse_chains
from .._core.levels import LevelKernel, Levels
from .._core.positions import concatenate, take
from .._core.space import Space
from .._dynamics.compiled import CompiledDynamics
from .._dynamics.integrator import Dynamics, Point

_PER_CHAIN = ("log_step", "credit")  # Where they are vectors.


class Hamiltonian(LevelKernel):
    """A kernel made of the leapfrog integrator, a metric, their adaptation, and a rule for a trajectory's end."""

    _moves_freely = True

    def __init__(self, target_acceptance: float, compile: bool) -> None:
        self.target_acceptance = check_number("target_acceptance", target_acceptance, above=0, below=1)
        self.compile = bool(compile)

    def settings(self) -> dict[str, Any]:
        """The arguments that decide the draws. `compile` changes only rounding, and is not among them."""
        return {name: value for name, value in super().settings().items() if name != "compile"}

    def _first_adaptation(self, state: State, log_step: float | Tensor) -> Adaptation:
        point = Dynamics(state, state.beta).evaluate(Space.start(state, self))
        refuse_chains(point.gradient.isnan().any(1), "where the gradient is NaN or infinite")
        return first_adaptation(state, point, log_step)

    def _move(self, levels: Levels) -> list[tuple[State, Info]]:
        if levels.joined.tuning["pilot"] is not None:
            return self._pilot_step(levels)
        dynamics = (CompiledDynamics if self.compile else Dynamics)(levels.joined, levels.beta)
        return self._integrate(levels, dynamics, dynamics.start())

    @abstractmethod
    def _integrate(self, levels: Levels, dynamics: Dynamics, start: Point) -> list[tuple[State, Info]]:
        """Follow one trajectory for each chain from `start`, and during warm-up tune each level."""

    def _pilot_step(self, levels: Levels) -> list[tuple[State, Info]]:
        steps = pilot_steps(levels.joined)
        dynamics = Dynamics(levels.joined, levels.beta)
        pilot = concatenate([state.tuning["pilot"] for state in levels.states])
        moved = pilot_step(dynamics, dynamics.start(), pilot, min(1.0, levels.joined.step / max(1, steps)))
        statistics = {"n_steps": torch.full_like(moved.acceptance, PILOT.leapfrogs)}
        info = TrajectoryInfo.of(moved.acceptance, torch.zeros_like(moved.moves), statistics)
        results = []
        for level, (state, own_info) in enumerate(levels.split(dynamics.moved_to(moved.point, moved.moves), info)):
            own_pilot = take(moved.pilot, levels.rows(level))
            adaptation = cast(Adaptation, state.tuning | {"pilot": own_pilot})
            if state.step >= steps:
                adaptation = after_pilot(adaptation, state, own_pilot)
            results.append((replace(state, tuning=dict(adaptation)), own_info))
        return results

    def _take_chains(self, tuning: Tuning, sources: Tensor) -> Tuning:
        # The window's draws from the modes that chains have left would spoil the next metric.
        own = {name: tuning[name][sources] for name in _PER_CHAIN if _is_vector(tuning.get(name))}
        return tuning | own | {"draws": [], "gradients": []}

    def _fit_to_population(self, state: State) -> Tuning:
        point = Dynamics(state, state.beta).start()
        adaptation = cast(
            Adaptation, state.tuning | {"pilot": None, "opened": state.step, "draws": [], "gradients": []}
        )
        return dict(refitted(adaptation, point.free, point.gradient))


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1


def is_early(state: State) -> bool:
    """Whether warm-up is so young that trajectories are kept short."""
    return state.step < TRAJECTORIES.early * state.warmup
