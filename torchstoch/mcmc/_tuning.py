"""What `Metropolis` and `HMC` share of their warm-up.

Moments of all chains are gathered in windows that lengthen as it goes, and each full window sets a new shape for
the moves. The shape is fixed for the last fifth, where the step size settles.
"""

from typing import Any

import torch
from torch import Tensor

from ._kernel import State

Moments = dict[str, Any]
"""`count`, `mean`, and `spread`: the sum of centered squares, as a matrix or as its diagonal. Empty at first."""

MOST_DENSE = 256  # Beyond this many coordinates, only the diagonal is tuned.
_LAST_WINDOW = 0.8


def add_rows(moments: Moments, rows: Tensor, dense: bool) -> Moments:
    """Sums are centered and in float64, because E[xxᵀ] − μμᵀ cancels (Chan, Golub and LeVeque 1979)."""
    rows = rows.double()
    count = moments.get("count", 0) + len(rows)
    mean = rows.mean(0)
    centered = rows - mean
    shift = mean - moments.get("mean", mean)
    weight = len(rows) * (1 - len(rows) / count)
    new = (
        (centered.T @ centered).addr(shift, shift, alpha=weight)
        if dense
        else centered.square().sum(0) + weight * shift**2
    )
    return {"count": count, "mean": mean - shift * (1 - len(rows) / count), "spread": moments.get("spread", 0) + new}


def typical_chains(state: State) -> Tensor | slice:
    """Early on, the chains that are still far out would swamp the moments, so the denser half stands for all."""
    chains = len(state.log_prob)
    return state.log_prob.topk(chains // 2).indices if chains >= 16 and 2 * state.step < state.warmup else slice(None)


def window_is_full(state: State, opened: int, fewest_steps: int) -> bool:
    """Whether the window that began at step `opened` ends with this step."""
    last = int(_LAST_WINDOW * state.warmup)
    length = max(min(fewest_steps, state.warmup // 5), opened // 5, 1)
    done = state.step + 1
    return done == last or (done - opened >= length and done + length <= last)


def tune_step(state: State, log_step: float, error: float) -> float:
    """The next log step size, given the acceptance rate less its target. The gain falls away at the end."""
    settling = state.step - _LAST_WINDOW * state.warmup
    gain = 1.0 if 2 * state.step < state.warmup else min(1.0, len(state.log_prob) ** 0.5 / 8)
    return min(max(log_step + error * gain / max(1.0, settling / 5), -80.0), 30.0)


def is_usable(factor: Tensor) -> bool:
    diagonal = factor if factor.ndim == 1 else factor.diagonal()
    return bool(torch.isfinite(factor).all() and (diagonal > 0).all())
