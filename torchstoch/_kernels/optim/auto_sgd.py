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
from ..simd.lanes import WIDTH, absolute, full, load, prefetch, sqrt, store, total, where_less
from .addresses import AHEAD, add_bits, pointer, total_bits
from .constants import CHECKSUM_MODULUS

_PIECE = 256 * WIDTH
_LARGEST = np.finfo(np.float32).max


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
    result = np.zeros((len(firsts) - 1, sums.shape[1]))
    for row in range(len(result)):
        for piece in range(firsts[row], firsts[row + 1]):
            for column in range(sums.shape[1]):
                result[row, column] += sums[piece, column]
    return result


@inline
def _finite(weights: Any) -> Any:
    """Return a vector with 0 for the infinities of a mask."""
    return where_less(_LARGEST, absolute(weights), full(0), weights)


@inline
def _finite_one(weight: Any) -> Any:
    return np.float32(0) if abs(weight) > _LARGEST else weight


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
            gradient += l2 * _finite(load(weights, at))
        squares += gradient * gradient
        if with_offsets:
            offset = _finite(load(weights, at)) - load(starts, at)
            products += gradient * offset
            offset_squares += offset * offset
    square = total(squares)
    product = total(products)
    offset_square = total(offset_squares)
    for index in range(end // WIDTH * WIDTH, end):
        last_gradient = sign * gradients[index] + l2 * _finite_one(weights[index])
        square += last_gradient * last_gradient
        if with_offsets:
            last_offset = _finite_one(weights[index]) - starts[index]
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
def _move(weight: Any, gradient: Any, lead: Any, metric: Any, settings: Settings) -> tuple[Any, Any]:
    """Return the weight's change and the new lead."""
    descent = settings.step_size * (gradient / metric + settings.decay * weight)
    lead = lead - descent
    average_change = settings.fraction * lead
    return settings.pull * average_change - (np.float32(1) - settings.pull) * descent, lead - average_change


@inline
def _distances(offset: Any, lead: Any, metric: Any, settings: Settings) -> tuple[Any, Any]:
    """Return the squared distances of the weight and of the average from the start."""
    average_offset = offset - (np.float32(1) - settings.pull) * lead
    return metric * offset * offset, metric * average_offset * average_offset


@allocating
def _apply_to_piece(table: Any, row: int, begin: int, floor: Any, settings: Settings) -> tuple[Any, ...]:
    length = table[row, 0]
    weights = carray(pointer(table[row, 1]), length)
    gradients = carray(pointer(table[row, 2]), length)
    starts = carray(pointer(table[row, 3]), length)
    leads = carray(pointer(table[row, 4]), length)
    squares = carray(pointer(table[row, 5]), length)
    end = min(begin + _PIECE, length)
    tail = end // WIDTH * WIDTH
    has_penalty = settings.l2 != 0 or settings.decay != 0
    sizes = full(0)
    of_weights = full(0)
    of_averages = full(0)
    bits = full(0)
    for tile in range(begin // WIDTH, end // WIDTH):
        at = (tile * WIDTH,)
        for array in (weights, gradients, starts, leads, squares):
            prefetch(array, (tile * WIDTH + AHEAD,))
        penalised = _finite(load(weights, at)) if has_penalty else full(0)
        gradient, square = _square(penalised, load(gradients, at), load(squares, at), settings)
        store(squares, at, square)
        root = sqrt(square)
        sizes += root
        change, lead = _move(penalised, gradient, load(leads, at), root + floor, settings)
        store(leads, at, lead)
        weight = load(weights, at) + change
        store(weights, at, weight)
        bits = add_bits(bits, weight)
        distances = _distances(weight - load(starts, at), lead, root + floor, settings)
        of_weights += distances[0]
        of_averages += distances[1]
    if not np.isfinite(total(of_weights)):  # Leaving out a mask's infinities at once would slow every step by a sixth.
        of_weights = full(0)
        of_averages = full(0)
        for first in range(begin, tail, WIDTH):
            offset = _finite(load(weights, (first,))) - load(starts, (first,))
            distances = _distances(offset, load(leads, (first,)), sqrt(load(squares, (first,))) + floor, settings)
            of_weights += distances[0]
            of_averages += distances[1]
    size = total(sizes)
    of_weight = total(of_weights)
    of_average = total(of_averages)
    checksum = np.int64(total_bits(bits))
    for index in range(tail, end):
        last_weight = _finite_one(weights[index])
        last_gradient, squares[index] = _square(last_weight, gradients[index], squares[index], settings)
        last_root = np.sqrt(squares[index])
        last_change, leads[index] = _move(last_weight, last_gradient, leads[index], last_root + floor, settings)
        weights[index] += last_change
        last = _distances(_finite_one(weights[index]) - starts[index], leads[index], last_root + floor, settings)
        size += last_root
        of_weight += last[0]
        of_average += last[1]
        checksum += np.float32(weights[index]).view(np.int32)
    return size, of_weight, of_average, checksum


@threaded
def apply(
    threads: int, table: NDArray[np.int64], floors: NDArray[np.float32], settings: Settings
) -> NDArray[np.float64]:
    firsts = _first_pieces(table)
    sums = np.empty((firsts[-1], 4))
    for thread in prange(threads):
        first, last = block_bounds(thread, threads, len(sums))
        for row in range(len(table)):
            for piece in range(max(first, firsts[row]), min(last, firsts[row + 1])):
                begin = (piece - firsts[row]) * _PIECE
                found = _apply_to_piece(table, row, begin, floors[row], settings)
                sums[piece, 0], sums[piece, 1], sums[piece, 2], sums[piece, 3] = found
    totals = _by_tensor(sums, firsts)
    for row in range(len(totals)):
        totals[row, 3] = (np.int64(totals[row, 3]) & 0xFFFFFFFF) % CHECKSUM_MODULUS
    return totals
