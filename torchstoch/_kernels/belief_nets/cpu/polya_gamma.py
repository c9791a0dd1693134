"""The Pólya-Gamma draws of `plain/polya_gamma.py` on vectors, and the sums that weights are sampled from."""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ...simd.compiler import inline, threaded
from ...simd.lanes import WIDTH, Lanes, absolute, bits_less, from_bits, full, load, sqrt, store, where_less
from ...simd.logistic import decay, log
from ...simd.rng import Key, uniform
from .sparse import Floats, Lists, Projection, Words, empty_lists, list_active, sum_rows

ROUNDS = 64  # Each accepts at least half, so the last is never reached.
TICKS = 3 * ROUNDS
UNROLLED = 4

Offsets = NDArray[np.uint32]


class Pairs(NamedTuple):
    """From `starts[k (k + 1) / 2 + l]` on, `offsets` lists the rows in which inputs k and l ≤ k are both on."""

    starts: NDArray[np.int64]
    offsets: Offsets


class Moments(NamedTuple):
    """Σ γ h hᵀ by output tile and pair of inputs, and Σ (v − ½) h by output tile and input."""

    squares: Floats
    shifts: Floats


@inline
def _half_square_of_normal(first: Lanes, second: Lanes) -> Lanes:
    """Return z² / 2 for a normal z, from two uniform numbers (Box and Muller), with the sine as its series."""
    angle = second * (math.pi / 2)
    square = angle * angle
    series = 1 / 120 - square * (1 / 5040 - square * (1 / 362_880 - square * (1 / 39_916_800)))
    sine = angle * (1 - square * (1 / 6 - square * series))
    return (0 - log(first)) * sine * sine


@inline
def _draw(field: Lanes, seed: int, tick: int, row: int, tile: int) -> Lanes:
    z = absolute(field) * 0.5
    result = full(-1)
    for first in range(tick, tick + TICKS, 3):
        half_square = _half_square_of_normal(uniform(seed, first, row, tile), uniform(seed, first + 1, row, tile))
        smaller = 1 / (z + half_square + sqrt(half_square * (2 * z + half_square)))
        # One number picks the root, and where it lies within that root's interval is the accept test.
        odds = z * smaller
        place = uniform(seed, first + 2, row, tile) * (1 + odds)
        x = where_less(place, 1, smaller, 1 / (z * odds))
        test = where_less(place, 1, place, (place - 1) / odds)
        t = x * (math.pi / 2)
        inverse = 1 / t
        r = decay(where_less(t, 1, inverse, t) * (2 * math.pi))
        tail = where_less(t, 1, 1, t * sqrt(t) * decay((t - inverse) * (math.pi / 4)))
        proposal = where_less(test, (1 - r * (3 - 5 * r * r)) * tail, x * 0.25, -1)
        result = where_less(result, 0, proposal, result)
        if not bits_less(result, 0):
            break
    return result


@threaded
def list_pairs(threads: int, bits: NDArray[np.uint8], inputs: Words, starts: Any, offsets: Offsets) -> None:
    """Fill in the `offsets` of `Pairs`, from the inputs both as bytes and as words."""
    units = bits.shape[1]
    lists = empty_lists(len(inputs), inputs.shape[1])
    list_active(inputs, 0, lists)
    for thread in prange(threads):
        for unit in range(np.int64(thread), units, threads):  # Later units have more pairs, so threads take turns.
            first = unit * (unit + 1) // 2
            ends = starts[first : first + unit + 1].copy()
            for row in range(len(bits)):
                for at in range(bits[row, unit] * units):
                    other = np.int64(lists[row, at]) // WIDTH
                    offsets[ends[other]] = row * WIDTH
                    ends[other] += 1
                    if other == unit:
                        break


@inline
def _sum_listed(panel: Floats, pairs: Pairs, pair: int) -> Lanes:
    offsets = pairs.offsets
    even = full(0)
    odd = full(0)
    at = np.uint64(pairs.starts[pair])
    stop = np.uint64(pairs.starts[pair + 1])
    while at != stop:
        even += load(panel, (offsets[at],)) + load(panel, (offsets[at + np.uint64(1)],))
        odd += load(panel, (offsets[at + np.uint64(2)],)) + load(panel, (offsets[at + np.uint64(3)],))
        at += np.uint64(UNROLLED)
    return even + odd


@threaded
def add_moments(
    threads: int, layer: Projection, lists: Lists, outputs: Words, pairs: Pairs, moments: Moments, key: Key
) -> None:
    """Draw γ for a block of rows, and add to the moments, for one tile of outputs at a time.

    The draws of a tile stay in cache while each pair of inputs adds up the rows that `list_pairs` found for it. Lists
    are padded with the offset of a last row of zeros.
    """
    for each in prange(len(layer.panels)):
        tile: Any = np.int64(each)
        panel = np.zeros((len(outputs) + 1) * WIDTH, np.float32)
        for row in range(len(outputs)):
            field = load(layer.bias, (tile * WIDTH,)) + sum_rows(layer.panels, tile, lists, row)
            store(panel, (row * WIDTH,), _draw(field, key.seed, key.tick, row, tile))
        for pair in range(len(pairs.starts) - 1):
            store(moments.squares, (tile, pair), load(moments.squares, (tile, pair)) + _sum_listed(panel, pairs, pair))
        for row in range(len(outputs)):
            store(panel, (row * WIDTH,), from_bits(outputs[row, tile]) - 0.5)
        for unit in range(moments.shifts.shape[1]):
            total = _sum_listed(panel, pairs, unit * (unit + 3) // 2)
            store(moments.shifts, (tile, unit), load(moments.shifts, (tile, unit)) + total)
