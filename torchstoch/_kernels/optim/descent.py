"""A step of SGD and of its average on many float32 tensors, in one pass over memory."""

from typing import Any

import numpy as np
from numba import carray, prange, types
from numba.extending import intrinsic
from numpy.typing import NDArray

from ..simd.blocks import block_bounds
from ..simd.compiler import inline, threaded
from ..simd.lanes import WIDTH, load, store


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    pointer = types.CPointer(types.float32)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(pointer))

    return pointer(types.int64), generate


@inline
def _move(weight: Any, gradient: Any, velocity: Any, average: Any, settings: Any) -> tuple[Any, Any, Any]:
    """The new weight, velocity and average, of single numbers or of vectors."""
    step, momentum, decay, share = settings
    velocity = (gradient + decay * weight if decay else gradient) + momentum * velocity
    weight = weight - step * velocity
    return weight, velocity, average + share * (weight - average)


@threaded
def descend(
    threads: int, tensors: NDArray[np.int64], shares: NDArray[np.float32], step: float, momentum: float, decay: float
) -> None:
    """Each row of `tensors` is a length and the addresses of the weights, gradients, velocities and averages.

    Velocities are not written without `momentum`, nor averages where their row of `shares` is 0.
    """
    for thread in prange(threads):
        for row in range(len(tensors)):
            length = tensors[row, 0]
            share = shares[row]
            settings = (np.float32(step), np.float32(momentum), np.float32(decay), share)
            weights = carray(_pointer(tensors[row, 1]), length)
            gradients = carray(_pointer(tensors[row, 2]), length)
            velocities = carray(_pointer(tensors[row, 3]), length)
            averages = carray(_pointer(tensors[row, 4]), length)
            first, last = block_bounds(thread, threads, length // WIDTH)
            for tile in range(first, last):
                at = (tile * WIDTH,)
                weight, velocity, average = _move(
                    load(weights, at), load(gradients, at), load(velocities, at), load(averages, at), settings
                )
                store(weights, at, weight)
                if momentum:
                    store(velocities, at, velocity)
                if share:
                    store(averages, at, average)
            for index in range(last * WIDTH, length if thread == threads - 1 else 0):
                moved = _move(weights[index], gradients[index], velocities[index], averages[index], settings)
                weights[index] = moved[0]
                if momentum:
                    velocities[index] = moved[1]
                if share:
                    averages[index] = moved[2]
