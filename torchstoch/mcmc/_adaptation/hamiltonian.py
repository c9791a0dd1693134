"""The warm-up that `HMC` and `NUTS` share: pilot steps, and then windows that each set a new metric."""

import math
from typing import Any, NotRequired, TypedDict, TypeVar

import torch
from torch import Tensor

from .._core.constants import METRICS, PILOT, WINDOWS
from .._core.kernel import State
from .._dynamics.integrator import Point
from .._dynamics.metric import Dense, LowRank
from .metric_fit import fit_metric, from_scale
from .pilot import Pilot, first_pilot
from .windows import is_transient, typical_chains, window_is_full


class Adaptation(TypedDict):
    """The tuning of a Hamiltonian kernel.

    Attributes:
        log_step: The log of the step size: a number, or a tensor of shape (chains,) if each chain has its own.
        factor: The triangular factor of a dense metric, or the scales of a low-rank one.
        axes: Those of a low-rank metric.
        stretches: Those of a low-rank metric.
        center: The mean of the last window's draws, in free coordinates.
        pilot: What each chain has learnt alone, or None once the pilot steps are over.
        opened: The number of steps before the present window.
        draws: Those of the window, in free coordinates, as one tensor for each step.
        gradients: The gradients at them.
    """

    log_step: Any
    factor: Tensor
    axes: NotRequired[Tensor]
    stretches: NotRequired[Tensor]
    center: Tensor
    pilot: Pilot | None
    opened: int
    draws: list[Tensor]
    gradients: list[Tensor]


AnyAdaptation = TypeVar("AnyAdaptation", bound=Adaptation)


def pilot_steps(state: State) -> int:
    """The number of pilot steps with which warm-up begins."""
    return min(PILOT.most_steps, int(PILOT.fraction * state.warmup))


def first_adaptation(state: State, point: Point, log_step: Any) -> Adaptation:
    """The tuning of chains that stand at `point`, before any step."""
    adaptation: Adaptation = {
        "log_step": log_step,
        "factor": point.free[0],
        "center": point.free.mean(0),
        "pilot": first_pilot(point) if pilot_steps(state) else None,
        "opened": pilot_steps(state),
        "draws": [],
        "gradients": [],
    }
    return with_metric(adaptation, from_scale(torch.ones_like(point.free[0])))


def metric_of(adaptation: Adaptation) -> Dense | LowRank:
    if "axes" in adaptation:
        return LowRank(adaptation["factor"], adaptation["axes"], adaptation["stretches"])
    return Dense(adaptation["factor"])


def with_metric(adaptation: AnyAdaptation, metric: Dense | LowRank) -> AnyAdaptation:
    adaptation = adaptation.copy()
    if isinstance(metric, Dense):
        adaptation["factor"] = metric.factor
    else:
        adaptation["factor"] = metric.scale
        adaptation["axes"] = metric.axes
        adaptation["stretches"] = metric.stretches
    return adaptation


def after_pilot(adaptation: AnyAdaptation, state: State, pilot: Pilot) -> AnyAdaptation:
    """Give all chains the median scales that they learnt alone, and half of their median step."""
    chains = typical_chains(state)
    adaptation = with_metric(adaptation, from_scale(pilot["log_scale"][chains].median(0).values.exp()))
    log_step = float(pilot["log_step"][chains].median()) - math.log(2)
    adaptation["log_step"] = 0 * adaptation["log_step"] + log_step  # It stays a number or a tensor.
    adaptation["center"] = state.cache["free"][chains].mean(0)
    adaptation["pilot"] = None
    return adaptation


def adapt_metric(adaptation: AnyAdaptation, state: State) -> AnyAdaptation:
    """Add the draws that `state` has just made to the window, and if that is full, fit the metric to it."""
    adaptation = adaptation.copy()
    if state.step > WINDOWS.last * state.warmup:
        adaptation["draws"] = []
        adaptation["gradients"] = []
        return adaptation
    chains = typical_chains(state)
    size = state.cache["free"].shape[1]
    most_rows = max(METRICS.fewest_rows, METRICS.most_entries // size)
    draws = state.cache["free"][chains][:most_rows]
    most_steps = most_rows // len(draws)
    adaptation["draws"] = [*adaptation["draws"], draws][-most_steps:]
    adaptation["gradients"] = [*adaptation["gradients"], state.cache["gradient"][chains][:most_rows]][-most_steps:]

    wanted_rows = METRICS.rows_per_coordinate * min(size, METRICS.rank) + 20
    if window_is_full(state, adaptation["opened"], math.ceil(wanted_rows / len(draws)), pilot_steps(state)):
        adaptation = refitted(adaptation, torch.cat(adaptation["draws"]), torch.cat(adaptation["gradients"]))
        adaptation["opened"] = state.step
        if state.step < METRICS.pooled_from * state.warmup:
            adaptation["draws"] = []
            adaptation["gradients"] = []
    return adaptation


def refitted(adaptation: AnyAdaptation, draws: Tensor, gradients: Tensor) -> AnyAdaptation:
    """`adaptation` with the metric of `draws` and `gradients`, if they determine one."""
    metric = fit_metric(draws, gradients) if len(draws) > 2 else None
    if metric is None:
        return adaptation
    adaptation = with_metric(adaptation, metric)
    adaptation["center"] = draws.mean(0)
    return adaptation


def acceptance_error(rates: Tensor, target: float, state: State) -> Tensor:
    """The rates less their target. One near 1 says little about how much too small the step is, so it counts more."""
    errors = rates - target
    return errors.masked_fill(rates > 1 - (1 - target) / 20, 0.5) if is_transient(state) else errors
