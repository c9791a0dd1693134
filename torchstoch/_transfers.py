"""Copies between the host and a device."""

import torch
from torch import Tensor


def send(values: Tensor, device: torch.device) -> Tensor:
    """Return `values` on `device`, without waiting for it where that is safe.

    It is safe only toward CUDA. The host would read a copy before it had arrived, and MPS may read the source after it
    has been freed.
    """
    return values.to(device, non_blocking=device.type == "cuda")
