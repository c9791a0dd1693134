"""Numbers that are plain floats on the host, or tensors where a step must not read from the device.

A formula that is written with these functions serves both. With tensors, both branches of `where` are computed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._transfers import send
from ._pytorch import is_capturing

Scalar = Any  # A float, or a tensor of no dimensions, or a vector with one entry for each parameter.


def count_dtype(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def on_device(value: Scalar, device: torch.device) -> Tensor:
    """Return a copy of a number as a tensor that is wide enough to count steps."""
    dtype = count_dtype(device)
    if isinstance(value, Tensor):
        return value.detach().reshape(()).to(device, dtype, copy=True)
    return torch.full((), value, dtype=dtype, device=device)


def vector(numbers: Sequence[Scalar], device: torch.device) -> Tensor:
    """Return numbers that are all of one form as a vector on `device`, without waiting for it."""
    if isinstance(numbers[0], Tensor):
        return torch.stack(list(numbers))
    if device.type == "cpu" or (device.type == "cuda" and not is_capturing()):
        return send(torch.tensor(numbers, dtype=torch.float64, device="cpu"), device)
    return torch.stack([on_device(each, device) for each in numbers])


def where(condition: Scalar, if_true: Scalar, if_false: Scalar) -> Scalar:
    """If `condition` is a tensor, one of the branches should be too, or the result has only single precision."""
    if isinstance(condition, Tensor):
        return torch.where(condition, if_true, if_false)
    if isinstance(condition, np.ndarray):
        return np.where(condition, if_true, if_false)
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
