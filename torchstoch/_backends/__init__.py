"""The hot loops of belief nets, once for each kind of hardware."""

import torch
from torch import Tensor

from .._checks import check_choice
from .interface import Backend
from .plain import PlainBackend


def select_backend(name: str, like: Tensor, generator: torch.Generator | None = None) -> Backend:
    """The back end called `name` for a model with the parameter `like`; "auto" is the fastest that applies."""
    check_choice("backend", name, ("auto", "numba", "torch"))
    if generator is not None and not isinstance(generator, torch.Generator):
        raise ValueError(f"generator must be a torch.Generator, got {generator!r}; seed one and pass it")
    if generator is not None and generator.device.type != like.device.type:
        raise ValueError(
            f"generator is on {generator.device} but the model is on {like.device}; "
            f"use torch.Generator('{like.device}')"
        )
    dtype = torch.promote_types(like.dtype, torch.float32)
    compiled = like.device.type == "cpu" and dtype == torch.float32
    if name == "numba" and not compiled:
        raise ValueError(
            f"backend='numba' needs a float32 model on the CPU, got {like.dtype} on {like.device}; use backend='auto'"
        )
    if name == "torch" or not compiled:
        return PlainBackend(like.device, dtype, generator)

    from .cpu.backend import NumbaBackend  # Importing Numba takes a third of a second.

    return NumbaBackend(generator)
