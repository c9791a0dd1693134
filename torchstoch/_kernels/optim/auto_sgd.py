"""The two passes of a step of `AutoSGD` over many float32 tensors. Their plain twins are in `optim/_rules`.

Each row of `table` is a length and the addresses of the weights, gradients, starts, leads and squares. Tensors are cut
into pieces of a fixed size, whose sums are added in order, so the result does not depend on the number of threads.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import carray, prange
from numpy.typing import NDArray

from ..simd.blocks import block_bounds
from ..simd.compiler import allocating, inline, threaded
from ..simd.lanes import WIDTH, full, load, prefetch, sqrt, store, total
from .addresses import AHEAD, pointer

_PIECE = 256 * WIDTH


class Settings(NamedTuple):
    """The fields of `Objective` and of `Move`, and `PULL`."""

    sign: Any
    l2: Any
    decay: Any
    clip: Any
    keep: Any
    add: Any
    step_size: Any
    fraction: Any
    pull: Any


@allocating
def _first_pieces(table: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the number of each tensor's first piece, and then the number of pieces."""
    firsts = np.zeros(len(table) + 1, np.int64)
    for row in range(len(table)):
        firsts[row + 1] = firsts[row] + (table[row, 0] + _PIECE - 1) // _PIECE
    return firsts


@allocating
def _by_tensor(sums: NDArray[np.float64], firsts: NDArray[np.int64]) -> NDArray[np.float64]:
    result = np.zeros((len(firsts) - 1, 3))
    for row in range(len(result)):
        for piece in range(firsts[row], firsts[row + 1]):
            for column in range(3):
                result[row, column] += sums[piece, column]
    return result


@allocating
def _measure_piece(table: Any, row: int, begin: int, sign: Any, l2: Any, with_offsets: bool) -> tuple[Any, Any, Any]:
    length = table[row, 0]
    weights = carray(pointer(table[row, 1]), length)
    gradients = carray(pointer(table[row, 2]), length)
    starts = carray(pointer(table[row, 3]), length)
    end = min(begin + _PIECE, length)
    squares = full(0)
    products = full(0)
    offset_squares = full(0)
    for tile in range(begin // WIDTH, end // WIDTH):
        at = (tile * WIDTH,)
        prefetch(gradients, (tile * WIDTH + 2 * AHEAD,))
        gradient = sign * load(gradients, at)
        if l2:
            gradient += l2 * load(weights, at)
        squares += gradient * gradient
        if with_offsets:
            offset = load(weights, at) - load(starts, at)
            products += gradient * offset
            offset_squares += offset * offset
    square = total(squares)
    product = total(products)
    offset_square = total(offset_squares)
    for index in range(end // WIDTH * WIDTH, end):
        last_gradient = sign * gradients[index] + l2 * weights[index]
        square += last_gradient * last_gradient
        if with_offsets:
            last_offset = weights[index] - starts[index]
            product += last_gradient * last_offset
            offset_square += last_offset * last_offset
    return square, product, offset_square


@threaded
def measure(threads: int, table: NDArray[np.int64], sign: float, l2: float, with_offsets: bool) -> NDArray[np.float64]:
    firsts = _first_pieces(table)
    sums = np.empty((firsts[-1], 3))
    for thread in prange(threads):
        first, last = block_bounds(thread, threads, len(sums))
        for row in range(len(table)):
            for piece in range(max(first, firsts[row]), min(last, firsts[row + 1])):
                begin = (piece - firsts[row]) * _PIECE
                found = _measure_piece(table, row, begin, np.float32(sign), np.float32(l2), with_offsets)
                sums[piece, 0], sums[piece, 1], sums[piece, 2] = found
    return _by_tensor(sums, firsts)


@inline
def _square(weight: Any, gradient: Any, square: Any, settings: Settings) -> tuple[Any, Any]:
    """Return the clipped gradient and the new mean square, of single numbers or of vectors."""
    gradient = settings.clip * (settings.sign * gradient + settings.l2 * weight)
    return gradient, settings.keep * square + settings.add * gradient * gradient


@inline
def _move(weight: Any, gradient: Any, start: Any, lead: Any, metric: Any, settings: Settings) -> tuple[Any, ...]:
    """Return the new weight and lead, and the squared distances of the weight and of the average."""
    slack = np.float32(1) - settings.pull
    descent = settings.step_size * (gradient / metric + settings.decay * weight)
    lead = lead - descent
    average_change = settings.fraction * lead
    lead = lead - average_change
    weight = weight + (settings.pull * average_change - slack * descent)
    offset = weight - start
    average_offset = offset - slack * lead
    return weight, lead, metric * offset * offset, metric * average_offset * average_offset


@allocating
def _apply_to_piece(table: Any, row: int, begin: int, floor: Any, settings: Settings) -> tuple[Any, Any, Any]:
    length = table[row, 0]
    weights = carray(pointer(table[row, 1]), length)
    gradients = carray(pointer(table[row, 2]), length)
    starts = carray(pointer(table[row, 3]), length)
    leads = carray(pointer(table[row, 4]), length)
    squares = carray(pointer(table[row, 5]), length)
    end = min(begin + _PIECE, length)
    sizes = full(0)
    of_weights = full(0)
    of_averages = full(0)
    for tile in range(begin // WIDTH, end // WIDTH):
        at = (tile * WIDTH,)
        for array in (weights, gradients, starts, leads, squares):
            prefetch(array, (tile * WIDTH + AHEAD,))
        weight = load(weights, at)
        gradient, square = _square(weight, load(gradients, at), load(squares, at), settings)
        root = sqrt(square)
        moved = _move(weight, gradient, load(starts, at), load(leads, at), root + floor, settings)
        store(squares, at, square)
        store(weights, at, moved[0])
        store(leads, at, moved[1])
        sizes += root
        of_weights += moved[2]
        of_averages += moved[3]
    size = total(sizes)
    of_weight = total(of_weights)
    of_average = total(of_averages)
    for index in range(end // WIDTH * WIDTH, end):
        last_gradient, squares[index] = _square(weights[index], gradients[index], squares[index], settings)
        last_root = np.sqrt(squares[index])
        last = _move(weights[index], last_gradient, starts[index], leads[index], last_root + floor, settings)
        weights[index] = last[0]
        leads[index] = last[1]
        size += last_root
        of_weight += last[2]
        of_average += last[3]
    return size, of_weight, of_average


@threaded
def apply(
    threads: int, table: NDArray[np.int64], floors: NDArray[np.float32], settings: Settings
) -> NDArray[np.float64]:
    firsts = _first_pieces(table)
    sums = np.empty((firsts[-1], 3))
    for thread in prange(threads):
        first, last = block_bounds(thread, threads, len(sums))
        for row in range(len(table)):
            for piece in range(max(first, firsts[row]), min(last, firsts[row + 1])):
                begin = (piece - firsts[row]) * _PIECE
                found = _apply_to_piece(table, row, begin, floors[row], settings)
                sums[piece, 0], sums[piece, 1], sums[piece, 2] = found
    return _by_tensor(sums, firsts)
