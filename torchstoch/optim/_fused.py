"""When float32 tensors on the CPU go to one of Numba's kernels, and the table of addresses that those take."""

import os
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ._chunks import is_flat

Blends = dict[Tensor, tuple[list[Tensor], tuple[float, ...]]]
"""For each parameter whose new value has yet to enter its averages: those, and the value's fraction of each."""

_LEAST_ELEMENTS = 2**16  # Smaller models are spared the loading of Numba.


def should_fuse(tensors: Iterable[Tensor]) -> bool:
    """Return whether the tensors are worth a kernel, and Numba may compile one."""
    is_large = sum(tensor.numel() for tensor in tensors) >= _LEAST_ELEMENTS
    return is_large and os.environ.get("NUMBA_DISABLE_JIT", "0") == "0"


def suits_numba(row: Sequence[Tensor]) -> bool:
    """Return whether a kernel can take these tensors as one row of its table."""
    return all(each.is_cpu and each.dtype == torch.float32 for each in row) and is_flat(row)


def address_table(rows: Iterable[Sequence[Tensor]]) -> NDArray[np.int64]:
    """Return each row's length and then the addresses of its tensors."""
    return np.array([[row[0].numel(), *(tensor.data_ptr() for tensor in row)] for row in rows], np.int64)
