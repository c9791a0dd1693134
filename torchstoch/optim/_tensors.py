"""Operations that must hold for parameters of every kind: half-precision, complex, sparse or sharded."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from .._checks import has_values
from ._scalars import Scalar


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


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor. Every process must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def sharded_like(tensor: Tensor, like: Tensor) -> Tensor:
    """Return a tensor that every process holds whole, cut into shards if `like` is."""
    if not hasattr(like, "device_mesh"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)  # type: ignore[attr-defined]


def checksum(tensor: Tensor) -> int:
    """Return the sum of the tensor's bit patterns, which is the same on every device and is not upset by NaN."""
    real = as_real(whole(tensor.detach()))
    real = real if real.layout == torch.strided else real.to_dense()
    if not has_values(real):
        return 0
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[real.element_size()]
    return int(real.view(integers).sum(dtype=integers if real.element_size() > 2 else torch.int32))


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
