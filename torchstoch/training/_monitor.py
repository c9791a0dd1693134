"""Cheap measures of progress, for the history and for noticing divergence."""

import torch
from torch.nn.functional import linear, logsigmoid

from .._backends.plain import softplus
from .._rows import Rows
from .._seeds import derive_generator
from ._stages import Stage

_ROWS = 256
_FLIPS = 8


def pseudo_likelihood(stage: Stage, rows: Rows, seed: int) -> float:
    """Σ log P(unit | the other units) under the stage's RBM, in nats a row, estimated from a few units of a few rows.

    The same seed picks the same rows, bits and units, so a curve of these values is smooth.
    """
    backend = stage.backend
    weight, hidden_bias, visible_bias = (stage.averages[0][name] for name in ("weight", "bias", "input_bias"))
    units = len(visible_bias)
    backend.reseed(seed)
    visible = backend.to_tensor(stage.lift(rows.draw(backend, rows.spread(_ROWS))), units)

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
