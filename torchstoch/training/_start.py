"""Where a new RBM starts: as independent units that fit the data."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._data.rows import Rows
from .._kernels.belief_nets.interface import Backend, States
from .._units import GaussianUnits, Units

_ROWS = 20_000  # Enough to place a bias within a few steps of its best value.
_HIDDEN_BIAS = -2.0  # Sparse hidden units learn better features, and make sweeps cheaper.
_LEAST_SD_SHARE = 0.05  # Of the data's. A column with few distinct values would drive its own to 0.
_CONSTANT_SD_SHARE = 0.01  # Of the other columns'.


@torch.no_grad()
def set_biases(
    machine: dict[str, Tensor], units: Units, rows: Rows, lifted: Callable[[Tensor], States], backend: Backend
) -> None:
    """`lifted` gives the RBM's visible units for some rows. Rates are smoothed, so a constant column stays finite."""
    machine["bias"].fill_(_HIDDEN_BIAS)
    if isinstance(units, GaussianUnits):
        mean, sd = _mean_and_sd(rows, backend)
        units.center.copy_(mean)
        units.log_sd.copy_(sd.log())
        return
    on = backend.cast(torch.zeros_like(machine["input_bias"]))
    for picks in rows.chunks(_ROWS):
        on += backend.to_tensor(lifted(picks), len(on)).sum(0)
    backend.processes.average(rates := (on + 0.5) / (min(len(rows), _ROWS) + 1))
    machine["input_bias"].copy_(rates.logit())


def least_log_sd(rows: Rows, backend: Backend) -> Tensor:
    return _mean_and_sd(rows, backend)[1].log() + math.log(_LEAST_SD_SHARE)


def _mean_and_sd(rows: Rows, backend: Backend) -> tuple[Tensor, Tensor]:
    """Over all rows, for a rare outlier that the scale had missed would be thousands of sd out."""

    def mean_of(function: Callable[[Tensor], Tensor]) -> Tensor:
        sums = [function(rows.take(picks).to(backend.device, torch.float64)).sum(0) for picks in rows.chunks(len(rows))]
        backend.processes.average(mean := torch.stack(sums).sum(0) / len(rows))
        return mean

    mean = mean_of(lambda values: values)
    sd = mean_of(lambda values: (values - mean).square()).sqrt()
    varies = sd > 1e-6 * mean.abs()
    others = (sd * varies).sum() / varies.sum().clamp(min=1)
    return mean, sd.where(varies, sd.maximum(_CONSTANT_SD_SHARE * others.where(others > 0, 1)))
