"""Numbers that are plain floats on the host, or tensors where a step must not read from the device.

A formula that is written with these functions serves both. With tensors, both branches of `where` are computed.
"""

from typing import Any

import torch
from torch import Tensor

Scalar = Any  # A float, or a tensor of no dimensions, or a vector with one entry for each parameter.


def on_device(value: Scalar, device: torch.device) -> Tensor:
    """Return a copy of a number as a tensor that is wide enough to count steps."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    if isinstance(value, Tensor):
        return value.detach().reshape(()).to(device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=device)


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    """If `condition` is a tensor, one of the branches should be too, or the result has only single precision."""
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    return if_true if condition else if_false


def maximum(left: Scalar, right: Scalar) -> Scalar:
    return where(left < right, right, left)


def minimum(left: Scalar, right: Scalar) -> Scalar:
    return where(right < left, right, left)


def ratio(numerator: Scalar, denominator: Scalar) -> Scalar:
    """Return the quotient, or 0 where the denominator is 0."""
    return numerator / (denominator + (denominator == 0)) * (denominator != 0)


def next_count(count: Scalar, lr: Scalar) -> Scalar:
    """Return the number of steps after one more.

    A first step with `lr=0` does not count: distributed checkpointing makes one, to see the shape of the state.
    """
    return count + ((count > 0) | (lr != 0))
