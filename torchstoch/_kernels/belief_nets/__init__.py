"""The hot loops of belief nets, once for each kind of hardware."""

from importlib.util import find_spec

import torch
from torch import Tensor

from ..._checks import check_choice
from ..._units import BINARY, Units
from . import cpu, cuda
from .interface import Backend
from .plain.backend import PlainBackend

_KINDS = {"numba": cpu.KINDS, "triton": cuda.KINDS}  # The plain back end takes every kind.


def select_backend(
    name: str, like: Tensor, generator: torch.Generator | None = None, visible: Units = BINARY
) -> Backend:
    """Return the back end called `name` for a model with the parameter `like`. "auto" is the fastest proven one."""
    check_choice("backend", name, ("auto", "numba", "torch", "triton"))
    _check_generator(generator, like)
    dtype = torch.promote_types(like.dtype, torch.float32)
    suits_numba = like.device.type == "cpu" and dtype == torch.float32
    if name == "auto":
        name = "numba" if suits_numba and _supports("numba", visible) else "torch"
    if name == "torch":
        return PlainBackend(like.device, dtype, generator)
    if not _supports(name, visible):
        kinds = " or ".join(each.kind for each in _KINDS[name] if each.kind != "mixed")
        raise ValueError(
            f"backend={name!r} needs {kinds} units, and the model's are {visible.kind}; use backend='auto'"
        )
    if name == "triton":
        return _triton_backend(like, dtype, generator)
    if not suits_numba:
        raise ValueError(
            f"backend='numba' needs a float32 model on the CPU, got {like.dtype} on {like.device}; use backend='auto'"
        )

    from .cpu.backend import NumbaBackend  # Importing Numba takes a third of a second.

    return NumbaBackend(generator)


def _supports(name: str, visible: Units) -> bool:
    return type(visible) in _KINDS[name] and visible.holds_bits


def _check_generator(generator: torch.Generator | None, like: Tensor) -> None:
    if generator is not None and not isinstance(generator, torch.Generator):
        raise ValueError(f"generator must be a torch.Generator, got {generator!r}; seed one and pass it")
    if generator is not None and generator.device.type != like.device.type:
        raise ValueError(
            f"generator is on {generator.device} but the model is on {like.device}; "
            f"use torch.Generator('{like.device}')"
        )


def _triton_backend(like: Tensor, dtype: torch.dtype, generator: torch.Generator | None) -> Backend:
    if find_spec("triton") is None:
        raise ValueError("backend='triton' needs the package triton; install it, or use backend='auto'")

    from .cuda.backend import TritonBackend
    from .cuda.launching import INTERPRETED

    if dtype != torch.float32 or not (like.is_cuda or INTERPRETED):
        raise ValueError(
            f"backend='triton' needs a float32 model on a CUDA GPU, got {like.dtype} on {like.device}; "
            "use backend='auto'"
        )
    return TritonBackend(like.device, generator)
