"""Blocks that may run a model, and leave it as they found it."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from .._seeds import private_rng
from ._tensors import forked_random_state


@contextmanager
def restored_buffers(model: nn.Module) -> Iterator[None]:
    saved = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        yield
    finally:
        with torch.no_grad():
            for module, name, buffer, value in saved:
                setattr(module, name, buffer)  # A module may have replaced its buffer.
                if not torch.equal(buffer, value):  # An expanded constant cannot be written to.
                    buffer.copy_(value)


@contextmanager
def restored_random_state(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Restore the global RNGs of PyTorch, and those of Python and NumPy, which data augmentation often uses."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with forked_random_state(parameters):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002


@contextmanager
def fixed_random_state(model: nn.Module) -> Iterator[None]:
    """Within this block the global RNGs always give the same numbers, and afterwards they go on as before."""
    with restored_random_state(model.parameters()), private_rng(0, next(model.parameters()).device):
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        yield


@contextmanager
def restored_modes(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training


@contextmanager
def restored_model(model: nn.Module) -> Iterator[None]:
    """Restore weights, gradients, buffers and modes. Within the block, gradients start as None."""
    saved = [(parameter, parameter.detach().clone(), parameter.grad) for parameter in model.parameters()]
    model.zero_grad()
    try:
        with restored_buffers(model), restored_modes(model):
            yield
    finally:
        with torch.no_grad():
            for parameter, value, gradient in saved:
                parameter.copy_(value).grad = gradient
