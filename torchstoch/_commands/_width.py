"""Choosing the number of hidden units on rows that are held out from the training rows."""

import math
from typing import Any

import numpy as np
import torch

from .. import tables
from .._progress import Bar
from ..likelihood import log_likelihood
from ..training import fit
from ._training_data import Data, held_out_rows

WIDTHS = (32, 64, 128, 256, 512)
_MOST_ROWS = 20_000
_HELD_OUT = 0.15
_MOST_SCORED = 500
_STEPS = 1000
_BATCH_SIZE = 250
_SCORING: dict[str, Any] = {"chains": 128, "steps": 300, "progress": False}


def choose_width(schema: tables.Schema, data: Data, device: torch.device, lr: float | None, seed: int) -> int:
    """Double the width for as long as that raises the held-out likelihood of a short run by a standard error."""
    data = data.take(torch.arange(0, len(data.values), math.ceil(len(data.values) / _MOST_ROWS)))
    is_held_out = held_out_rows(data.groups.numpy(), min(_HELD_OUT, _MOST_SCORED / len(data.values)))
    if is_held_out is None:
        return WIDTHS[0]
    train, test = data.take(np.flatnonzero(~is_held_out)), data.take(np.flatnonzero(is_held_out))
    rows = len(train.values) if train.weights is None else float(train.weights.sum())
    options: dict[str, Any] = {
        "epochs": math.ceil(_STEPS * min(1, _BATCH_SIZE / rows)),
        "weight_decay": 2 / rows,
        "lr": lr,
    }
    best: Any = None
    for width in Bar(WIDTHS, "choosing the width", leave=False):
        torch.manual_seed(seed)
        model = tables.build_model(schema, width).to(device)
        fit(model, train.values, mask=train.known, sample_weight=train.weights, seed=seed, progress=False, **options)
        estimate: Any = log_likelihood(model, test.values, mask=test.known, seed=seed, **_SCORING)
        if best is not None:
            gains = estimate.per_example - best.per_example
            noise = math.hypot(float(gains.std()) / math.sqrt(len(gains)), estimate.stderr, best.stderr)
            if test.mean(gains) < noise:
                return width // 2
        best = estimate
    return WIDTHS[-1]
