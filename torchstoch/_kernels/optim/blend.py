"""The update of several averages of the same float32 tensors, which reads the tensors once."""

from typing import Any

import numpy as np
from numba import carray, prange
from numpy.typing import NDArray

from ..simd.blocks import block_bounds
from ..simd.compiler import allocating, inline, threaded
from ..simd.lanes import WIDTH, load, prefetch, store
from .addresses import AHEAD, pointer


@inline
def _lerp(average: Any, weight: Any, fraction: Any) -> Any:
    """Start from the nearer end, as `torch.lerp` does, so that a fraction of 1 gives the weight exactly."""
    change = weight - average
    return average + fraction * change if fraction < 0.5 else weight - (np.float32(1) - fraction) * change


@allocating
def _blend_part(row: Any, fractions: Any, thread: int, threads: int) -> None:
    length = row[0]
    weights = carray(pointer(row[1]), length)
    first, last = block_bounds(thread, threads, length // WIDTH)
    for tile in range(first, last):
        at = (tile * WIDTH,)
        ahead = (tile * WIDTH + AHEAD,)
        prefetch(weights, ahead)
        weight = load(weights, at)
        for column, fraction in enumerate(fractions):
            averages = carray(pointer(row[2 + column]), length)
            prefetch(averages, ahead)
            store(averages, at, _lerp(load(averages, at), weight, fraction))
    for column, fraction in enumerate(fractions):
        averages = carray(pointer(row[2 + column]), length)
        for index in range(last * WIDTH, length if thread == threads - 1 else 0):
            averages[index] = _lerp(averages[index], weights[index], fraction)


@threaded
def blend(threads: int, tensors: NDArray[np.int64], fractions: NDArray[np.float32]) -> None:
    """Each row of `tensors` is a length, the address of the weights, and that of an average for each fraction."""
    for thread in prange(threads):
        for row in range(len(tensors)):
            _blend_part(tensors[row], fractions[row], thread, threads)
