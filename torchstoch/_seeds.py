"""The one convention for seeds: a whole number, or None to follow `torch.manual_seed`."""

import hashlib
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ._checks import check_count

_turn = threading.RLock()  # At the global generators.


def _renew_turn() -> None:
    """The thread whose turn it is may not exist in a forked child."""
    global _turn
    _turn = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_turn)


def resolve_seed(seed: int | None) -> int:
    """The given seed, or one drawn from PyTorch's global generator, which is otherwise left alone."""
    if seed is not None:
        return check_count("seed", seed, 0)
    with _turn:
        return int(torch.randint(2**62, (), device="cpu"))


def derive_seed(seed: int, *labels: str | int) -> int:
    """A 63-bit seed for the part of a run that `labels` name, unrelated to that of any other part."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=8).digest()) >> 1


def derive_generator(seed: int, *labels: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *labels))


def _global_generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def _other_backend(device: torch.device) -> Any:
    """The module of an accelerator that shows no generator, such as `torch.mps`, or else None."""
    module = None if device.type in ("cpu", "cuda") else getattr(torch, device.type, None)
    return module if hasattr(module, "get_rng_state") else None


def rng_state(device: torch.device) -> list[Tensor]:
    """Where the global generators of the CPU and of `device` stand."""
    states = [generator.get_state() for generator in _global_generators(device)]
    backend = _other_backend(device)
    return states if backend is None else [*states, backend.get_rng_state(device)]


def _set_rng(start: int | list[Tensor], device: torch.device) -> None:
    for index, generator in enumerate(_global_generators(device)):
        if isinstance(start, int):
            generator.manual_seed(derive_seed(start, "stream"))
        else:
            generator.set_state(start[index])
    if (backend := _other_backend(device)) is not None:
        if isinstance(start, int):
            backend.manual_seed(derive_seed(start, "stream"))
        else:
            backend.set_rng_state(start[1], device)


@contextmanager
def private_rng(start: int | list[Tensor], device: torch.device) -> Iterator[None]:
    """Within this block those generators run from a seed or a `rng_state`, and afterwards they are as before.

    It serves code that takes no generator, such as `torch.distributions` and dropout. All threads share the
    generators, so such blocks take turns.
    """
    with _turn:
        before = rng_state(device)
        try:
            _set_rng(start, device)
            yield
        finally:
            _set_rng(before, device)
