"""Hands large CPU parameters to a compiled kernel, which steps and averages them in one pass."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

Blends = dict[Tensor, tuple[Tensor, float]]
"""For each parameter whose new value has yet to enter its average: that average, and the value's fraction."""

_LEAST_ELEMENTS = 2**16  # Smaller models are spared the loading of Numba.


def should_fuse(parameters: list[Tensor]) -> bool:
    """Return whether the parameters are worth a kernel, and Numba may compile one."""
    is_large = sum(parameter.numel() for parameter in parameters) >= _LEAST_ELEMENTS
    return is_large and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"


def suits_kernel(parameter: Tensor, *others: Any) -> bool:
    """Return whether a kernel can treat the parameter and the other tensors as flat float32 arrays in one order."""
    if type(parameter) not in (nn.Parameter, Tensor) or not _is_plain(parameter):
        return False
    if not (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)):
        return False
    layout = (parameter.shape, parameter.stride())
    return all(type(each) is Tensor and _is_plain(each) and (each.shape, each.stride()) == layout for each in others)


def _is_plain(tensor: Tensor) -> bool:
    return (
        tensor.layout == torch.strided
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and not tensor.is_neg()  # Such a view holds the opposite of its values.
        and tensor.data_ptr() != 0  # Autograd has a tensor of zeros with no memory.
    )


def descend_fused(
    parameters: list[Tensor],
    velocities: dict[Tensor, Tensor],
    blends: Blends,
    step: float,
    momentum: float,
    decay: float,
) -> list[Tensor]:
    """Step the parameters that suit the kernel, remove them from `blends`, and return the rest."""
    if not (parameters[0].is_cpu and should_fuse(parameters)):
        return parameters
    rows = []
    fractions = []
    changed = []
    rest = []
    for parameter in parameters:
        gradient: Any = parameter.grad
        velocity = velocities.get(parameter, gradient)
        if not suits_kernel(parameter, gradient, velocity):
            rest.append(parameter)
            continue
        average, fraction = blends.get(parameter, (parameter, 0.0))
        # The kernel's form of the blend is accurate only for small fractions.
        if 0 < fraction < 0.5 and suits_kernel(parameter, average):
            del blends[parameter]
        else:
            average = parameter
            fraction = 0.0
        rows.append([parameter.numel(), *(tensor.data_ptr() for tensor in (parameter, gradient, velocity, average))])
        fractions.append(fraction)
        changed.append(parameter)
    if rows:
        from .._kernels.optim.descent import descend

        descend(np.array(rows, np.int64), np.array(fractions, np.float32), step, float(momentum), float(decay))
        torch.autograd.graph.increment_version(changed)
    return rest


def blend_fused(blends: list[Blends]) -> None:
    """Update several averages of each parameter that suits the kernel, and remove it from all of `blends`.

    With a single average, PyTorch's own operation already reads everything once.
    """
    pending = [each for each in blends if each]
    if len(pending) < 2 or not should_fuse(list(pending[0])):
        return
    rows = []
    fractions = []
    for parameter in [parameter for parameter in pending[0] if all(parameter in each for each in pending)]:
        averages = [each[parameter][0] for each in pending]
        if suits_kernel(parameter, *averages):
            rows.append([parameter.numel(), *(tensor.data_ptr() for tensor in (parameter, *averages))])
            fractions.append([each.pop(parameter)[1] for each in pending])
    if rows:
        from .._kernels.optim.blend import blend

        blend(np.array(rows, np.int64), np.array(fractions, np.float32))
