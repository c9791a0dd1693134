"""What the models' methods do with a batch before they use it."""

import math
from typing import Any

import torch
from torch import Tensor

from .._checks import has_values
from .._data.rows import as_tensor
from .._units import Units

_SLACK = 1e-3  # For rounding in an earlier layer, and for finite differences.


def as_units(values: Any, units: int, like: Tensor, name: str) -> Tensor:
    """Return `values` with shape (..., units), on the device and in the dtype of `like`. Images are flattened."""
    values = as_tensor(values, name)
    if values.layout != torch.strided:
        values = values.to_dense()
    if values.ndim == 0 or values.shape[-1] != units:
        # An oblong matrix is far likelier a batch of the wrong width than one image.
        first = int(values.ndim == 2 and values.shape[0] != values.shape[1])
        starts = [axis for axis in range(first, values.ndim) if math.prod(values.shape[axis:]) == units]
        if not starts:
            raise ValueError(
                f"{name} has shape {tuple(values.shape)} but the layer has {units} units; "
                f"its last dimensions must hold {units} values"
            )
        # A leading dimension is the batch, even when it has size 1; a channel of size 1 is not.
        values = values.flatten(next((axis for axis in starts if axis > 0), 0))
    return values.to(like.device, like.dtype)


def as_values(values: Any, units: Units, columns: int, like: Tensor, name: str, may_stall: bool = False) -> Tensor:
    """Do as `as_units` does, and check discrete values wherever that neither stalls a device nor breaks a trace."""
    values = as_units(values, columns, like, name)
    is_traced = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    if units.is_bounded and not is_traced and (values.is_cpu or (may_stall and has_values(values))):
        units.check(values, name, _SLACK)
    return values
