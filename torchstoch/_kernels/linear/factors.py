"""SGD for a low-rank model of a matrix's observed entries (Gemulla, Nijkamp, Haas and Sismanis 2011).

Rows and columns are each dealt into `SIDE` groups, which cuts the matrix into blocks. Blocks that share neither
group touch different factors, so threads can take them at once with no lock, and a block's factors stay in cache.
"""

import numpy as np
from numba import prange

from ..simd.compiler import serial, threaded
from ..simd.lanes import prefetch
from .arguments import Blocks, Factors, FactorSettings, Indices, Reals
from .examples import vectorised

SIDE = 16
_ENTRIES_AHEAD = 8


@serial
def sort_into_blocks(rows: Indices, columns: Indices, values: Reals, seed: int) -> Blocks:
    """Return the entries by block, shuffled within each."""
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
    return Blocks(starts, pairs, ordered)


@vectorised
def _step(model: Factors, row: int, column: int, value: float, settings: FactorSettings) -> float:
    """Take the step of one entry, and return its error before the step."""
    left = model.row_factors
    right = model.column_factors
    real = left.dtype.type
    error = value - model.row_bias[row] - model.column_bias[column]
    squared_length = real(0)
    for at in range(left.shape[1]):
        error -= left[row, at] * right[column, at]
        squared_length += left[row, at] * left[row, at] + right[column, at] * right[column, at]
    lr = real(settings.lr)
    curvature = squared_length + abs(error) + real(2 * settings.bias_rate)
    if lr * curvature > settings.most_gain:
        lr = real(settings.most_gain) / curvature
    shrink = real(1) - lr * real(settings.l2)
    pull = lr * error
    for at in range(left.shape[1]):
        own = left[row, at]
        other = right[column, at]
        left[row, at] = shrink * own + pull * other
        right[column, at] = shrink * other + pull * own
    model.row_bias[row] = shrink * model.row_bias[row] + real(settings.bias_rate) * pull
    model.column_bias[column] = shrink * model.column_bias[column] + real(settings.bias_rate) * pull
    return error


@threaded
def descend_blocks(
    threads: int, entries: Blocks, chosen: Indices, model: Factors, settings: FactorSettings, squared_errors: Reals
) -> None:
    """Take a step for each entry of the `chosen` blocks, which share no group, and record each block's errors."""
    pairs = entries.pairs
    for task in prange(len(chosen)):
        block = chosen[task]
        total = 0.0
        for at in range(entries.starts[block], entries.starts[block + 1]):
            ahead = min(at + _ENTRIES_AHEAD, len(pairs) - 1)
            prefetch(model.row_factors, (pairs[ahead, 0],))
            prefetch(model.column_factors, (pairs[ahead, 1],))
            prefetch(model.row_bias, (pairs[ahead, 0],))
            error = _step(model, pairs[at, 0], pairs[at, 1], entries.values[at], settings)
            total += np.float64(error) ** 2
        squared_errors[block] = total
