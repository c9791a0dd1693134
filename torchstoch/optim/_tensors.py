"""Operations that must hold for parameters of every kind: half-precision, complex, sparse or sharded."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from ._scalars import Scalar
from ._shards import whole


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """Return a dtype of at least single precision. In bfloat16, a sum stops growing at 256 times its terms."""
    return torch.promote_types(tensor.dtype, torch.float32)


def wide_zeros(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, dtype=wide_dtype(tensor))


def dense_gradient(parameter: Tensor) -> Tensor:
    """Return the gradient, with zeros for one that the loss did not reach."""
    gradient = parameter.grad
    if gradient is None:
        return torch.zeros_like(parameter)
    return gradient if gradient.layout == torch.strided else gradient.to_dense()


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def without_infinities(tensor: Tensor) -> Tensor:
    """Return a copy with 0 for each infinity. A parameter may hold those as a mask, and no sum should count them."""
    return tensor.nan_to_num(torch.nan, 0, 0)


def add_scaled_(tensor: Tensor, other: Tensor, scale: Scalar) -> Tensor:
    """Add `scale` times `other` in place, without reading `scale` if it is a tensor."""
    return tensor.add_(other * scale) if isinstance(scale, Tensor) else tensor.add_(other, alpha=scale)


def total(scalars: Iterable[Tensor]) -> Tensor:
    """Return the sum of one number for each parameter, over all shards, on the device of the first."""
    values = [whole(value) for value in scalars]
    return torch.stack([value.to(values[0].device) for value in values]).sum()


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    return total(as_real(tensor.to(wide_dtype(tensor))).square().sum() for tensor in tensors)


def forked_random_state(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Restore PyTorch's global generators, for the CPU and for the devices that these parameters are on."""
    devices = list({parameter.device for parameter in parameters if not parameter.is_cpu})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda")
