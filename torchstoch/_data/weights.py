"""Weights of rows, which act as if the rows were repeated."""

from typing import Any

import torch
from torch import Tensor

from .._resampling import effective_sample_size

_MOST_REPEATS = 1_500_000  # What a default run of `fit` visits. More would only lengthen an epoch.


def check_weights(weights: Tensor, rows: int, name: str) -> Tensor:
    """Return `weights` in float64 on the CPU, if there is a sound one for each of so many rows."""
    if weights.shape != (rows,):
        raise ValueError(f"{name} has shape {tuple(weights.shape)}, but there are {rows} rows; give one weight a row")
    weights = weights.detach().to_dense().cpu().double()
    if not (weights.isfinite().all() and weights.min() >= 0 and weights.max() > 0):
        raise ValueError(
            f"{name} must be finite, at least 0 and not all 0, but runs from {weights.min():g} to {weights.max():g}"
        )
    return weights


def counting_scale(weights: Tensor) -> float:
    """Return the factor that turns `weights` into counts of rows. For whole weights of a usual size it is 1.

    Small weights, such as ones that sum to 1, are raised until they sum to their effective sample size.
    """
    total = float(weights.sum())
    effective_size = effective_sample_size(weights.log())
    is_small = effective_size > total * (1 + 1e-9)
    return min(effective_size if is_small else total, max(len(weights), _MOST_REPEATS)) / total


class Repeats:
    """The table in which each row stands as often as its weight says.

    Attributes:
        count: The rows of that table: the sum of the weights, rounded.
    """

    def __init__(self, weights: Tensor) -> None:
        self.weights = weights
        self.cumulative = weights.cumsum(0)
        self.count = max(1, round(float(self.cumulative[-1])))

    def rows_at(self, positions: Tensor, offset: Any = 0.5) -> Tensor:
        """Return the row at each position of the table.

        With an `offset` that is uniform in [0, 1), a row's expected number of places is in proportion to its weight.
        """
        total = self.cumulative[-1]
        places = ((positions.double() + offset) * (total / self.count)).clamp(max=total.nextafter(0 * total))
        return torch.searchsorted(self.cumulative, places, right=True)
