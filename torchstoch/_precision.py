"""Devices that have no float64, such as Apple's MPS."""

from functools import cache

import torch
from torch import Tensor


@cache
def has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True


def widest_float(device: torch.device) -> torch.dtype:
    """The dtype for sums that must stay on `device`."""
    return torch.float64 if has_float64(device) else torch.float32


def precise_device(device: torch.device) -> torch.device:
    """Where sums in float64 are kept for tensors on `device`: there if it can hold them, and otherwise on the CPU."""
    return device if has_float64(device) else torch.device("cpu")


def precise(values: Tensor) -> Tensor:
    """`values` in float64, on their `precise_device`."""
    return values.to(precise_device(values.device)).double()


def cast_like(values: Tensor, like: Tensor) -> Tensor:
    """`values` in the dtype of `like`, and only then on its device."""
    return values.to(like.dtype).to(like.device)
