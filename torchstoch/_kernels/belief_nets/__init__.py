"""The hot loops of belief nets, once for each kind of hardware."""

from functools import cache
from importlib.util import find_spec

import torch
from torch import Tensor

from ..._checks import check_choice
from ..._units import BINARY, Units
from ..._units.gaussian import GaussianUnits
from ..._warn import warn
from . import cpu, cuda, verdicts
from .graphs.backend import GraphBackend
from .interface import Backend
from .plain.backend import PlainBackend

_KINDS = {"numba": cpu.KINDS, "triton": cuda.KINDS}  # The others take every kind.
_LEAST_REAL_WEIGHTS = 2**15  # Smaller models with Gaussian units would gain too little to wait for the compiler.


def select_backend(
    name: str, like: Tensor, generator: torch.Generator | None = None, visible: Units = BINARY, infers: bool = False
) -> Backend:
    """Return the back end called `name` for a model with the parameter `like`. "auto" is the fastest proven one.

    `infers` says that the model needs `Backend.inference`, which gains nothing from graphs and has no Triton kernels.
    """
    check_choice("backend", name, ("auto", "numba", "torch", "graphs", "triton"))
    _check_generator(generator, like)
    dtype = torch.promote_types(like.dtype, torch.float32)
    suits_numba = like.device.type == "cpu" and dtype == torch.float32
    if name in ("graphs", "triton") and like.is_cuda:
        _warn_if_failed(name, like.device)
    is_worth_compiling = name == "numba" or (name == "auto" and like.numel() >= _LEAST_REAL_WEIGHTS)
    if type(visible) is GaussianUnits and suits_numba and is_worth_compiling:
        from .real.backend import RealBackend

        return RealBackend(like.device, dtype, generator)
    if name == "auto" and like.is_cuda and not infers:
        name = proven_paths(like, visible)[0]
    elif name == "auto":
        name = "numba" if suits_numba and _supports("numba", visible) else "torch"
    if name == "torch":
        return PlainBackend(like.device, dtype, generator)
    if name == "graphs":
        if not like.is_cuda:
            raise ValueError(f"backend='graphs' needs a model on a CUDA GPU, not on {like.device}; use backend='auto'")
        return GraphBackend(like.device, dtype, generator)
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


def proven_paths(like: Tensor, visible: Units) -> list[str]:
    """Return the back ends that may serve a model on a GPU, the fastest first. The plain one is always among them."""
    # A tracer cannot follow the others, and its tensors may be on a GPU that is not there.
    if torch.compiler.is_compiling() or not torch.cuda.is_available():
        return ["torch"]
    found = verdicts.recorded(like.device)
    if not found:
        _advise_check()
    suits_triton = torch.promote_types(like.dtype, torch.float32) == torch.float32 and _supports("triton", visible)
    return [*(name for name in verdicts.fastest_first(found) if name != "triton" or suits_triton), "torch"]


def _warn_if_failed(name: str, device: torch.device) -> None:
    verdict = verdicts.recorded(device).get(name)
    if verdict is not None and verdict.outcome == verdicts.FAILED:
        warn(f"backend={name!r} failed `torchstoch check-gpu` on this card ({verdict.reason}); use backend='auto'")


@cache
def _advise_check() -> None:
    warn(
        "the plain path is in use, as no faster one has been proven on this GPU with these versions; "
        "run `torchstoch check-gpu` once, or pass backend='torch'"
    )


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
    if like.is_cuda and (capability := torch.cuda.get_device_capability(like.device)) < cuda.LEAST_CAPABILITY:
        raise ValueError(
            f"backend='triton' needs a GPU of sm_80 or later, and this one is sm_{capability[0]}{capability[1]}; "
            "use backend='graphs'"
        )
    return TritonBackend(like.device, generator, verdicts.tuning_for(like.device))
