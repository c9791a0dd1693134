"""The one convention for seeds: a whole number, or None to follow `torch.manual_seed`."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ._checks import check_count


def resolve_seed(seed: int | None) -> int:
    """The given seed, or one drawn from PyTorch's global generator, which is otherwise left alone."""
    return int(torch.randint(2**62, (), device="cpu")) if seed is None else check_count("seed", seed, 0)


def derive_seed(seed: int, *labels: str | int) -> int:
    """A 63-bit seed for the part of a run that `labels` name, unrelated to that of any other part."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=8).digest()) >> 1


def derive_generator(seed: int, *labels: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *labels))


def _global_generators(device: torch.device) -> list[torch.Generator]:
    return [torch.default_generator, *([torch.cuda.default_generators[device.index]] if device.type == "cuda" else [])]


def rng_state(device: torch.device) -> list[Tensor]:
    """Where the global generators of the CPU and of `device` stand."""
    return [generator.get_state() for generator in _global_generators(device)]


@contextmanager
def private_rng(start: int | list[Tensor], device: torch.device) -> Iterator[None]:
    """Within this block those generators run from a seed or a `rng_state`, and afterwards they are as before.

    It serves code that takes no generator, such as `torch.distributions` and dropout.
    """
    generators = _global_generators(device)
    before = rng_state(device)
    try:
        for index, generator in enumerate(generators):
            if isinstance(start, int):
                generator.manual_seed(derive_seed(start, "stream"))
            else:
                generator.set_state(start[index])
        yield
    finally:
        for generator, state in zip(generators, before, strict=True):
            generator.set_state(state)
