"""Conversion between tensors and the kernels' padded arrays, which `sparse` describes."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...simd.lanes import WIDTH
from .sparse import Floats, Panels, Words


def tile_count(units: int) -> int:
    return -(-units // WIDTH)


def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> NDArray[Any]:
    # PyTorch aligns to cache lines and NumPy does not; a misaligned vector costs two loads.
    return torch.zeros(shape, dtype=dtype, device="cpu").numpy()


def zero_panels(columns: int, rows: int, dtype: torch.dtype = torch.float32) -> Panels:
    return zeros(tile_count(columns), (tile_count(rows) * WIDTH + 1) * WIDTH, dtype=dtype)


def to_bits(words: Words, units: int) -> NDArray[np.uint8]:
    return np.unpackbits(check_states(words, tile_count(units)).view(np.uint8), 1, units, "little")


def from_bits(bits: NDArray[np.uint8]) -> Words:
    return np.packbits(np.pad(bits, ((0, 0), (0, -bits.shape[1] % WIDTH))), 1, "little").view(np.uint32)


def to_vector(values: Tensor, padding: float = 0) -> Floats:
    vector = np.full(tile_count(len(values)) * WIDTH, padding, np.float32)
    vector[: len(values)] = values.detach().to("cpu", torch.float32).numpy()
    return vector


def check_states(states: Words, tiles: int, rows: int | None = None) -> Words:
    """Return `states` as the kernels need them, and refuse any that they would read past the end of."""
    if states.dtype != np.uint32 or states.shape != (len(states) if rows is None else rows, tiles):
        raise ValueError(
            f"states of shape {states.shape} in words of 32 units do not fit a layer of {tiles} words; "
            "the model's layers must match each other in size"
        )
    return np.ascontiguousarray(states)
