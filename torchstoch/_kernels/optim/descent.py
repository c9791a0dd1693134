"""A step of SGD and of its average on many float32 tensors, in one pass over memory."""

from typing import Any

import numpy as np
from numba import carray, prange
from numpy.typing import NDArray

from ..simd.blocks import block_bounds
from ..simd.compiler import inline, threaded
from ..simd.lanes import WIDTH, load, store
from .addresses import pointer


@inline
def _move(weight: Any, gradient: Any, velocity: Any, average: Any, settings: Any) -> tuple[Any, Any, Any]:
    """Return the new weight, velocity and average, of single numbers or of vectors."""
    step, momentum, decay, fraction = settings
    change = gradient + decay * weight if decay else gradient
    velocity = change + momentum * velocity if momentum else change  # 0 times an infinite gradient would be NaN.
    weight = weight - step * velocity
    return weight, velocity, average + fraction * (weight - average)


@threaded
def descend(
    threads: int, tensors: NDArray[np.int64], fractions: NDArray[np.float32], step: float, momentum: float, decay: float
) -> None:
    """Each row of `tensors` is a length and the addresses of the weights, gradients, velocities and averages.

    Velocities are not written without `momentum`, nor averages where their row of `fractions` is 0.
    """
    for thread in prange(threads):
        for row in range(len(tensors)):
            length = tensors[row, 0]
            fraction = fractions[row]
            settings = (np.float32(step), np.float32(momentum), np.float32(decay), fraction)
            weights = carray(pointer(tensors[row, 1]), length)
            gradients = carray(pointer(tensors[row, 2]), length)
            velocities = carray(pointer(tensors[row, 3]), length)
            averages = carray(pointer(tensors[row, 4]), length)
            first, last = block_bounds(thread, threads, length // WIDTH)
            for tile in range(first, last):
                at = (tile * WIDTH,)
                weight, velocity, average = _move(
                    load(weights, at), load(gradients, at), load(velocities, at), load(averages, at), settings
                )
                store(weights, at, weight)
                if momentum:
                    store(velocities, at, velocity)
                if fraction:
                    store(averages, at, average)
            for index in range(last * WIDTH, length if thread == threads - 1 else 0):
                moved = _move(weights[index], gradients[index], velocities[index], averages[index], settings)
                weights[index] = moved[0]
                if momentum:
                    velocities[index] = moved[1]
                if fraction:
                    averages[index] = moved[2]
