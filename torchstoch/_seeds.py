"""The one convention for seeds: a whole number, or None to follow `torch.manual_seed`."""

import hashlib

import torch

from ._checks import check_count


def resolve_seed(seed: int | None) -> int:
    """The given seed, or one drawn from PyTorch's global generator, which is otherwise left alone."""
    return int(torch.randint(2**62, (), device="cpu")) if seed is None else check_count("seed", seed, 0)


def derive_seed(seed: int, *labels: str | int) -> int:
    """A 63-bit seed for the part of a run that `labels` name, unrelated to that of any other part."""
    return int.from_bytes(hashlib.blake2b(repr((seed, *labels)).encode(), digest_size=8).digest()) >> 1


def derive_generator(seed: int, *labels: str | int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, *labels))
