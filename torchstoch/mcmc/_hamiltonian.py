"""What `HMC` and `NUTS` have in common: all but the trajectory itself, and how its step and length are tuned."""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from .._checks import check_number
from ._adaptation import Adaptation, after_scouting, first_adaptation, refitted, scouting_steps
from ._compiled import CompiledDynamics
from ._constants import METRICS, SCOUTING, TRAJECTORIES, WINDOWS, named
from ._integrator import Dynamics, Point
from ._kernel import Info, State, TrajectoryInfo, Tuning, refuse_chains
from ._levels import LevelKernel, Levels
from ._positions import concatenate, take
from ._scouting import scout
from ._space import Space

_PER_CHAIN = ("log_step", "credit")  # Where they are vectors.


class Hamiltonian(LevelKernel):
    """A kernel made of the leapfrog integrator, a metric, their adaptation, and a rule for a trajectory's end."""

    _moves_freely = True
    compile = False  # A pickle from an earlier release lacks it.

    def __init__(self, target_acceptance: float, compile: bool) -> None:
        self.target_acceptance = check_number("target_acceptance", target_acceptance, above=0, below=1)
        self.compile = bool(compile)

    def settings(self) -> dict[str, Any]:
        """The arguments and constants that decide the draws. `compile` changes only rounding, and is not among them."""
        arguments = {name: value for name, value in super().settings().items() if name != "compile"}
        return arguments | named(WINDOWS, SCOUTING, METRICS, TRAJECTORIES)

    def _first_adaptation(self, state: State, log_step: float | Tensor) -> Adaptation:
        point = Dynamics(state, state.beta).evaluate(Space.start(state, self))
        refuse_chains(point.gradient.isnan().any(1), "where the gradient is NaN or infinite")
        return first_adaptation(state, point, log_step)

    def _move(self, levels: Levels) -> list[tuple[State, Info]]:
        if levels.joined.tuning["scouts"] is not None:
            return self._scout(levels)
        dynamics = (CompiledDynamics if self.compile else Dynamics)(levels.joined, levels.beta)
        return self._follow(levels, dynamics, dynamics.start())

    @abstractmethod
    def _follow(self, levels: Levels, dynamics: Dynamics, start: Point) -> list[tuple[State, Info]]:
        """Follow one trajectory for each chain from `start`, and during warm-up tune each level."""

    def _scout(self, levels: Levels) -> list[tuple[State, Info]]:
        steps = scouting_steps(levels.joined)
        dynamics = Dynamics(levels.joined, levels.beta)
        scouts = concatenate([state.tuning["scouts"] for state in levels.states])
        sortie = scout(dynamics, dynamics.start(), scouts, min(1.0, levels.joined.step / max(1, steps)))
        statistics = {"n_steps": torch.full_like(sortie.chances, SCOUTING.leapfrogs)}
        info = TrajectoryInfo.of(sortie.chances, torch.zeros_like(sortie.moves), statistics)
        results = []
        for level, (state, own_info) in enumerate(levels.split(dynamics.moved_to(sortie.point, sortie.moves), info)):
            own_scouts = take(sortie.scouts, levels.rows(level))
            adaptation = cast(Adaptation, state.tuning | {"scouts": own_scouts})
            if state.step >= steps:
                adaptation = after_scouting(adaptation, state, own_scouts)
            results.append((replace(state, tuning=dict(adaptation)), own_info))
        return results

    def _take_chains(self, tuning: Tuning, sources: Tensor) -> Tuning:
        # The window's draws from the modes that chains have left would spoil the next metric.
        own = {name: tuning[name][sources] for name in _PER_CHAIN if _is_vector(tuning.get(name))}
        return tuning | own | {"draws": [], "gradients": []}

    def _fit_to_population(self, state: State) -> Tuning:
        point = Dynamics(state, state.beta).start()
        adaptation = cast(
            Adaptation, state.tuning | {"scouts": None, "opened": state.step, "draws": [], "gradients": []}
        )
        return dict(refitted(adaptation, point.free, point.gradient))


def _is_vector(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim == 1


def is_early(state: State) -> bool:
    """Whether warm-up is so young that trajectories are kept short."""
    return state.step < TRAJECTORIES.early * state.warmup
