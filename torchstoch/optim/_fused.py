"""Hands large CPU parameters to a compiled kernel, which steps and averages them in one pass."""

import numpy as np
import torch
from torch import Tensor, nn

Blends = dict[Tensor, tuple[Tensor, float]]
"""For each parameter whose new value has yet to enter its average: that average, and the value's share."""

_LEAST_ELEMENTS = 2**16  # Smaller models are spared the loading of Numba.


def _suits_kernel(parameter: Tensor) -> bool:
    return (
        type(parameter) in (nn.Parameter, Tensor)
        and parameter.is_cpu
        and parameter.dtype == torch.float32
        and (parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last))
    )


def _is_laid_out_like(tensor: Tensor, parameter: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.layout == torch.strided
        and tensor.is_cpu
        and tensor.dtype == torch.float32
        and tensor.shape == parameter.shape
        and tensor.stride() == parameter.stride()
        and tensor.data_ptr() != 0  # Autograd has a tensor of zeros with no memory.
    )


def descend_fused(
    parameters: list[Tensor], velocities: list[Tensor], blends: Blends, step: float, momentum: float, decay: float
) -> list[int]:
    """Step the parameters that suit the kernel, remove them from `blends`, and return the positions of the rest."""
    if not parameters[0].is_cpu or sum(parameter.numel() for parameter in parameters) < _LEAST_ELEMENTS:
        return list(range(len(parameters)))
    rows = []
    shares = []
    changed = []
    rest = []
    for position, parameter in enumerate(parameters):
        inputs: list[Tensor] = [parameter.grad, *velocities[position : position + 1]]  # type: ignore[list-item]
        if not (_suits_kernel(parameter) and all(_is_laid_out_like(tensor, parameter) for tensor in inputs)):
            rest.append(position)
            continue
        average, share = blends.get(parameter, (parameter, 0.0))
        # The kernel's form of the blend is accurate only for small shares.
        if 0 < share < 0.5 and _is_laid_out_like(average, parameter):
            del blends[parameter]
        else:
            average = parameter
            share = 0.0
        rows.append(
            (parameter.numel(), parameter.data_ptr(), inputs[0].data_ptr(), inputs[-1].data_ptr(), average.data_ptr())
        )
        shares.append(share)
        changed.append(parameter)
    if rows:
        from .._kernels.optim.descent import descend

        descend(np.array(rows, np.int64), np.array(shares, np.float32), step, float(momentum), float(decay))
        torch.autograd.graph.increment_version(changed)
    return rest
