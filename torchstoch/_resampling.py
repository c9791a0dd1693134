"""Systematic resampling, and the effective sample size of importance weights."""

import torch
from torch import Tensor


def systematic(weights: Tensor, count: int, offset: Tensor | float) -> Tensor:
    """Return `count` indices into the last dimension of `weights`, in rising order (Kitagawa 1996).

    The kth is where the cumulative sum of the weights passes (k + `offset`) / `count` of their total. So each index
    comes as often as its weight asks, on average and to within 1, and one of no weight never comes.

    Args:
        weights: Of shape (..., choices). They need not sum to 1.
        count: The number of indices for each row of weights.
        offset: A uniform draw from [0, 1), or one for each row, of shape (..., 1).
    """
    cumulative = weights.cumsum(-1)
    total = cumulative[..., -1:]
    points = (torch.arange(count, dtype=weights.dtype, device=weights.device) + offset) / count * total
    below_total = total * (1 - torch.finfo(weights.dtype).eps)  # Rounding can lift the last point to the total.
    return torch.searchsorted(cumulative, points.minimum(below_total), right=True)


def effective_sample_size(log_weights: Tensor) -> float:
    """Return (Σ w)² / Σ w², the number of independent draws that weighted ones are worth (Kong 1992)."""
    return float(1 / log_weights.softmax(0).square().sum())
