"""What a run warns of, each with its remedy."""

import torch
from torch import Tensor

from ..._warn import warn
from .._core.constraints import is_at_rounded_bound
from .._core.kernel import Info, Kernel, State, statistics_of
from .._core.positions import Position, name_chains, parts, take
from .._core.target import Faults

MOST_RHAT = 1.05
_COARSEST_STEP = 0.1  # Nats between neighbouring values of the log-density.
_MOST_AT_A_BOUND = 0.002  # Of the draws. A Beta(0.3, 0.3) in float32 has about that many, and loses 0.4% of its mass.
_CHECKS = 10  # At the state of a warm-up.
_FIRST_CHECK = 0.3  # The fraction of a warm-up in which trouble is usual.
_LONG_TRAJECTORY = 100  # Gradients. A lower limit is the user's own choice, and reaching it is no surprise.


class WarmupMonitor:
    """Looks at a warm-up ten times, and warns of each kind of trouble once, as soon as it is clear."""

    def __init__(self, state: State) -> None:
        self._period = max(10, state.warmup // _CHECKS)
        self._reported: set[str] = set()
        self._begin_period(state)

    def _begin_period(self, state: State) -> None:
        self._steps = 0
        self._height = state.log_prob.median()
        self._faults = state.target.faults.count
        self._cut_off: Tensor | float = 0.0

    def observe(self, state: State, info: Info) -> None:
        """Take note of the step of warm-up that led to `state`."""
        self._steps += 1
        statistics = statistics_of(info)
        if "reached_max_treedepth" in statistics:
            is_cut_off = statistics["reached_max_treedepth"] & (statistics["n_steps"] >= _LONG_TRAJECTORY)
            self._cut_off = self._cut_off + is_cut_off.float().mean()
        if self._steps < self._period:
            return
        if state.step >= _FIRST_CHECK * state.warmup:
            self._check(state, info)
        self._begin_period(state)

    def _check(self, state: State, info: Info) -> None:
        when = f"at step {state.step} of warm-up, "
        if state.log_prob.median() - self._height < 0.01 * self._height.abs():  # The chains have stopped climbing.
            self.check_resolution(state, when)
        if self._cut_off > self._steps / 2:
            step_size = float(statistics_of(info)["step_size"].median())
            advice = "" if state.log_prob.dtype == torch.float64 else "use float64 for the state and the data, or "
            self._report(
                "cut off",
                f"{when}the step size has fallen to {step_size:.0e}, and most trajectories reach their limit, so the "
                f"run will be slow and may not mix; {advice}rescale the unknowns, or use a non-centered form",
            )
        if state.target.faults.count - self._faults > self._steps * len(state.log_prob) / 2:
            self._report("faults", when + "most moves fail: " + _describe(state.target.faults))

    def check_resolution(self, state: State, when: str = "") -> None:
        """Warn if the log-density is so large that its rounding errors spoil the accept test."""
        size = float(state.log_prob.abs().median())
        dtype = state.target.dtype
        if (step := size * torch.finfo(dtype).eps) > _COARSEST_STEP:
            self._report(
                "resolution",
                f"{when}log_prob is about {size:.0e}, where {dtype} has a resolution of {step:.1f} nats, too coarse "
                "for the accept test; use float64 for the state and the data, or leave out constant terms",
            )

    def _report(self, kind: str, message: str) -> None:
        if kind not in self._reported:
            self._reported.add(kind)
            warn(message)


def _describe(faults: Faults, name: str = "log_prob", points: str = "proposed points") -> str:
    raised = "" if faults.error is None else f" (or it raised {faults.error})"
    return (
        f"{name} or its gradient was NaN or infinite at {int(faults.count)} {points}{raised}, which were "
        f"rejected, such as {take(faults.point, 0)}; fix it there, or declare its bounds in constraints="
    )


def warn_of_faults(faults: Faults, name: str = "log_prob", points: str = "proposed points") -> None:
    if int(faults.count):
        warn(_describe(faults, name, points))


def warn_of_restarts(doubtful: int, chains: int) -> None:
    if doubtful:
        warn(
            f"warm-up restarted {min(doubtful, chains)} of {chains} chains that stayed far below the rest, which "
            "removes any mode that they were in; if it may be wide enough to matter, pass restart=False and use "
            "ParallelTempering or smc, or else start them better"
        )


def bound_problems(state: State, kernel: Kernel, draws: Position | None = None) -> list[str]:
    """A message for each part whose `draws`, of shape (chains, count, *event), or else position, crowd a bound.

    Without `Tails`, free coordinates reach no nearer to a bound than rounding allows, and the mass beyond is left out.
    """
    unfollowed = kernel._free_parts(state) - set(() if state.target.tails is None else state.target.tails.names)
    problems = []
    for name, constraint in state.target.constraints.items():
        values = parts(state.position)[name][None] if draws is None else parts(draws)[name].transpose(0, 1)
        if name not in unfollowed:
            continue
        is_near = is_at_rounded_bound(constraint, values).flatten(0, 1)
        counts = is_near.sum(0)
        if (counts > 2 + _MOST_AT_A_BOUND * len(is_near)).any():
            advice = "" if values.dtype == torch.float64 else "use float64, or "
            problems.append(
                f"{int(counts.max()) / len(is_near):.1%} of the draws of {name} are as near a bound as {values.dtype} "
                f"can hold, so any mass that is nearer still is left out; {advice}sample the log of the distance from "
                "the bound"
            )
    return problems


def mixing_problems(rhat: Tensor, labels: list[str], stuck: Tensor, frozen: Tensor) -> list[str]:
    """The worst sign that the chains have not mixed, if there is one, in a list.

    Args:
        rhat: That of each coordinate.
        labels: The name of each coordinate.
        stuck: Whether each chain never moved.
        frozen: Whether each coordinate never changed, where that is suspect.
    """
    worst = rhat.nan_to_num(1).max(0)
    if stuck.any():
        return [f"{name_chains(stuck)} never moved, so no error can be estimated; use more warmup or smaller steps"]
    if worst.values > MOST_RHAT:
        return [
            f"the chains have not mixed: R-hat is {worst.values:.2f} for {labels[worst.indices]}; use more warmup and "
            "draws, HMC or NUTS if there is a gradient, or ParallelTempering or smc if there are several modes; for "
            "many short chains, see nested_rhat"
        ]
    if frozen.any():
        return [f"{labels[frozen.byte().argmax()]} never changed in any chain; if it is no constant, check its update"]
    return []


def divergence_problems(divergences: int, trajectories: int) -> list[str]:
    """A message, in a list, if more than one trajectory in a thousand diverged."""
    if divergences <= trajectories / 1000:
        return []
    return [
        f"{divergences} of {trajectories} trajectories diverged, so part of the target may be missed; "
        "raise target_acceptance, declare bounds in constraints=, or use a non-centered form"
    ]
