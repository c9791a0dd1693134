"""Operations that must hold for parameters of every kind: half-precision, complex, sparse or sharded."""

from collections.abc import Iterable
from contextlib import AbstractContextManager

import torch
from torch import Tensor


def wide_dtype(tensor: Tensor) -> torch.dtype:
    """At least single precision. In bfloat16, a sum stops growing at 256 times its terms."""
    return torch.promote_types(tensor.dtype, torch.float32)


def wide_zeros(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor, dtype=wide_dtype(tensor))


def dense_gradient(parameter: Tensor) -> Tensor:
    """The gradient, with zeros for one that the loss did not reach."""
    gradient = parameter.grad
    if gradient is None:
        return torch.zeros_like(parameter)
    return gradient.to_dense() if gradient.is_sparse else gradient


def as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def total(scalars: Iterable[Tensor]) -> Tensor:
    """The sum of one number for each parameter, over all shards, on the device of the first."""
    whole = [value.full_tensor() if hasattr(value, "full_tensor") else value for value in scalars]
    return torch.stack([value.to(whole[0].device) for value in whole]).sum()


def squared_norm(tensors: Iterable[Tensor]) -> Tensor:
    return total(as_real(tensor.to(wide_dtype(tensor))).square().sum() for tensor in tensors)


def forked_random_state(parameters: Iterable[Tensor]) -> AbstractContextManager[None]:
    """Restores PyTorch's global generators, for the CPU and for the devices that these parameters are on."""
    devices = list({parameter.device for parameter in parameters if not parameter.is_cpu})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cuda")
