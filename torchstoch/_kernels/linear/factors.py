"""SGD for a low-rank model of a matrix's observed entries (Gemulla, Nijkamp, Haas and Sismanis 2011).

Rows and columns are each dealt into `SIDE` groups, which cuts the matrix into blocks. Blocks that share neither
group touch different factors, so threads can take them at once with no lock, and a block's factors stay in cache.
"""

from typing import Any

import numba
import numpy as np
from numba import prange
from numpy.typing import NDArray

from ..simd.compiler import serial, threaded
from ..simd.lanes import prefetch

SIDE = 16
Reals = NDArray[Any]
Indices = NDArray[Any]


@serial
def sort_into_blocks(rows: Indices, columns: Indices, values: Reals, seed: int) -> tuple[Indices, Indices, Reals]:
    """Where each block starts, and the (row, column) pairs and values by block, shuffled within each."""
    starts = np.zeros(SIDE * SIDE + 1, np.int64)
    for at in range(len(values)):
        starts[rows[at] % SIDE * SIDE + columns[at] % SIDE + 1] += 1
    starts = np.cumsum(starts)
    ends = starts.copy()
    pairs = np.empty((len(values), 2), np.uint32)
    ordered = np.empty_like(values)
    for at in range(len(values)):
        block = rows[at] % SIDE * SIDE + columns[at] % SIDE
        pairs[ends[block], 0] = rows[at]
        pairs[ends[block], 1] = columns[at]
        ordered[ends[block]] = values[at]
        ends[block] += 1
    np.random.seed(seed)  # noqa: NPY002  # Numba's own generator, not NumPy's.
    for block in range(SIDE * SIDE):
        for at in range(starts[block] + 1, starts[block + 1]):
            other = starts[block] + int(np.random.random() * (at - starts[block] + 1))  # noqa: NPY002
            ordered[at], ordered[other] = ordered[other], ordered[at]
            for side in range(2):
                pairs[at, side], pairs[other, side] = pairs[other, side], pairs[at, side]
    return starts, pairs, ordered


@numba.njit(forceinline=True, error_model="numpy", fastmath={"reassoc", "contract"})
def _step(left: Reals, right: Reals, row: int, column: int, surplus: float, step: float, shrink: float) -> float:
    """Returns the error before the step. `surplus` is the value less its biases."""
    for at in range(left.shape[1]):
        surplus -= left[row, at] * right[column, at]
    for at in range(left.shape[1]):
        own = left[row, at]
        other = right[column, at]
        left[row, at] = shrink * own + step * surplus * other
        right[column, at] = shrink * other + step * surplus * own
    return surplus


@threaded
def descend_blocks(
    threads: int,
    starts: Indices,
    pairs: Indices,
    values: Reals,
    blocks: Indices,
    left: Reals,
    right: Reals,
    row_bias: Reals,
    column_bias: Reals,
    settings: Reals,
    squared_errors: Reals,
) -> None:
    """One step for each entry of `blocks`, which share no group."""
    step = settings[0]
    shrink = settings[1]
    bias_step = settings[2]
    for task in prange(len(blocks)):
        block = blocks[task]
        total = 0.0
        for at in range(starts[block], starts[block + 1]):
            row = pairs[at, 0]
            column = pairs[at, 1]
            ahead = min(at + 8, len(values) - 1)
            prefetch(left, (pairs[ahead, 0],))
            prefetch(right, (pairs[ahead, 1],))
            error = _step(left, right, row, column, values[at] - row_bias[row] - column_bias[column], step, shrink)
            row_bias[row] = shrink * row_bias[row] + bias_step * error
            column_bias[column] = shrink * column_bias[column] + bias_step * error
            total += error * error
        squared_errors[block] = total
