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
    return np.unpackbits(words.view(np.uint8), 1, units, "little")


def from_bits(bits: NDArray[np.uint8]) -> Words:
    return np.packbits(np.pad(bits, ((0, 0), (0, -bits.shape[1] % WIDTH))), 1, "little").view(np.uint32)


def to_vector(values: Tensor, padding: float = 0) -> Floats:
    vector = np.full(tile_count(len(values)) * WIDTH, padding, np.float32)
    vector[: len(values)] = values.detach().to("cpu", torch.float32).numpy()
    return vector


def to_panels(weight: Tensor, dtype: torch.dtype = torch.float32) -> Panels:
    """Lay out a matrix of shape (outputs, inputs)."""
    outputs, inputs = weight.shape
    panels = zero_panels(outputs, inputs, dtype)
    target = torch.from_numpy(panels).view(len(panels), -1, WIDTH).mT[:, :, :inputs]
    whole, rest = divmod(outputs, WIDTH)
    target[:whole] = weight.detach()[: whole * WIDTH].unflatten(0, (whole, WIDTH))
    target[whole:, :rest] = weight.detach()[whole * WIDTH :]
    return panels


def from_panels(panels: Panels, outputs: int, inputs: int) -> Tensor:
    return torch.from_numpy(panels).view(len(panels), -1, WIDTH).mT.flatten(0, 1)[:outputs, :inputs]
