"""Cheap measures of progress, for the history and for noticing divergence."""

import math

import torch
from torch import Tensor
from torch.nn.functional import linear, logsigmoid

from .._data.rows import Rows
from .._seeds import derive_generator
from .._units import GaussianUnits, softplus
from ._stages import Stage

_ROWS = 256
_FLIPS = 8
_GRID_SPACING, _GRID_REACH = 0.5, 12.0  # In conditional standard deviations.


def pseudo_likelihood(stage: Stage, rows: Rows, seed: int) -> float:
    """Σ log P(unit | the other units) under the stage's RBM, in nats a row, estimated from a few units of a few rows.

    The same seed picks the same rows, bits and units, so a curve of these values is smooth.
    """
    backend = stage.backend
    averages = stage.averages[0]
    weight, hidden_bias, visible_bias = (averages[name] for name in ("weight", "bias", "input_bias"))
    units = len(visible_bias)
    examples = rows.spread(_ROWS)
    backend.reseed(seed)
    visible = backend.to_tensor(stage.lift(stage.read(rows, examples), *stage.labels(rows, examples)), units)
    if isinstance(stage.units, GaussianUnits):
        statistics = (visible - backend.cast(stage.units.center)) / averages["log_sd"].exp()
        return _by_quadrature(statistics, weight, hidden_bias, visible_bias) - float(averages["log_sd"].sum())

    # In sparse data the few units that are on carry most of the sum, so half the picks go to them.
    on = visible.sum(1, keepdim=True)
    chances = visible / on.clamp(min=1) + (1 - visible) / (units - on).clamp(min=1)
    cumulative = chances.cumsum(1)
    strata = (torch.arange(_FLIPS) + torch.rand(_ROWS, 1, generator=derive_generator(seed))) / _FLIPS
    picks = torch.searchsorted(cumulative, backend.cast(strata) * cumulative[:, -1:]).clamp(max=units - 1)

    with torch.autocast(backend.device.type, enabled=False):
        field = linear(visible, weight, hidden_bias)[:, None]
    sign = 1 - 2 * visible.gather(1, picks)
    flipped = field.addcmul(sign[..., None], weight.T.contiguous()[picks])
    gain = sign * visible_bias[picks] + (softplus(flipped) - softplus(field)).sum(-1)
    return float((logsigmoid(-gain) * cumulative[:, -1:] / chances.gather(1, picks)).mean())


def _by_quadrature(statistics: Tensor, weight: Tensor, hidden_bias: Tensor, visible_bias: Tensor) -> float:
    """For Gaussian units, from one unit a row, whose conditional is summed on a grid around its value."""
    picks = torch.arange(len(statistics), device=weight.device) * (1 + len(visible_bias) // _ROWS) % len(visible_bias)
    moves = torch.arange(-_GRID_REACH, _GRID_REACH + _GRID_SPACING, _GRID_SPACING).to(weight)
    with torch.autocast(weight.device.type, enabled=False):
        field = linear(statistics, weight, hidden_bias)[:, None]
    pull = visible_bias[picks, None] - statistics.gather(1, picks[:, None])
    hidden_gains = (softplus(field + moves[:, None] * weight.T[picks, None]) - softplus(field)).sum(-1)
    gains = hidden_gains + moves * pull - moves.square() / 2
    return -len(visible_bias) * (float(gains.logsumexp(1).mean()) + math.log(_GRID_SPACING))
