"""What `Metropolis`, `HMC` and `NUTS` share of their warm-up.

Draws of all chains are gathered in windows that lengthen as it goes, and each full window sets a new shape for the
moves. The shape is fixed for the last fifth, where the step size settles.
"""

from typing import Any

import torch
from torch import Tensor

from ..._precision import precise
from .._core.constants import WINDOWS
from .._core.kernel import State

Moments = dict[str, Any]
"""`count`, `mean`, and `spread`: the sum of centered squares, as a matrix or as its diagonal. It is empty at first."""

LOG_STEP_RANGE = (-80.0, 30.0)  # Within reach of float32.


def add_rows(moments: Moments, rows: Tensor, dense: bool) -> Moments:
    """Return `moments` with `rows` added, of shape (count, coordinates).

    Sums are centered and in float64, because E[xxᵀ] − μμᵀ cancels (Chan, Golub and LeVeque 1979).
    """
    rows = precise(rows)
    count = moments.get("count", 0) + len(rows)
    old_fraction = 1 - len(rows) / count
    mean = rows.mean(0)
    centered = rows - mean
    shift = mean - moments.get("mean", mean)
    if dense:
        added = (centered.T @ centered).addr(shift, shift, alpha=len(rows) * old_fraction)
    else:
        added = centered.square().sum(0) + len(rows) * old_fraction * shift**2
    return {"count": count, "mean": mean - shift * old_fraction, "spread": moments.get("spread", 0) + added}


def is_transient(state: State) -> bool:
    """Whether warm-up is still so young that chains may be far from equilibrium."""
    return state.step < WINDOWS.transient * state.warmup


def typical_chains(state: State) -> Tensor | slice:
    """The chains to learn a shape from. Early on, those still far out would swamp it, so the denser ones are taken."""
    chains = len(state.log_prob)
    if not is_transient(state):
        return slice(None)
    if chains >= WINDOWS.fewest_to_rank:
        return state.log_prob.topk(chains // 2).indices
    gaps = state.beta * (state.log_prob.max() - state.log_prob)
    return (gaps <= WINDOWS.widest_gap + state.cache["free"].shape[1]).nonzero()[:, 0]


def window_is_full(state: State, opened: int, fewest_steps: int, first_opened: int = 0) -> bool:
    """Whether the window that began after `opened` steps ends with the step that `state` has just made."""
    last = int(WINDOWS.last * state.warmup)
    length = max(min(fewest_steps, state.warmup // WINDOWS.growth), (opened - first_opened) // WINDOWS.growth, 1)
    return state.step == last or (state.step - opened >= length and state.step + length <= last)


def step_gain(state: State, steady_gain: float | None = None) -> float:
    """The factor from an error in the acceptance rate to a change in the log of the step size.

    It is 1 during the transient, then `steady_gain`, which by default rises with the number of chains whose rates are
    pooled, and it falls away after the last window.
    """
    if is_transient(state):
        return 1.0
    if steady_gain is None:
        steady_gain = min(1.0, len(state.log_prob) ** 0.5 / 6)
    return steady_gain / max(1.0, (state.step - WINDOWS.last * state.warmup) / WINDOWS.settling_steps)


def tune_step(state: State, log_step: float, error: float) -> float:
    """The next log of a step size that all chains share, given their acceptance rate less its target."""
    return min(max(log_step + error * step_gain(state), LOG_STEP_RANGE[0]), LOG_STEP_RANGE[1])


def is_usable(factor: Tensor) -> bool:
    """Whether a triangular factor, or a diagonal one that is given as a vector, is finite and can be inverted."""
    diagonal = factor if factor.ndim == 1 else factor.diagonal()
    return bool(torch.isfinite(factor).all() and (diagonal > 0).all())
