"""The two passes of a step of `AutoSGD`. Their plain twins are in `optim/_rules/auto_passes.py`.

Each piece writes its own sums, which `total` then adds in order, so a step gives the same bits every time. A row has
weights, gradients, starts, leads, squares and residuals; then its length over all shards, and the addresses of its size
and of its checksum.
"""

import triton
import triton.language as tl

from .. import constants
from .table import BLOCK, cell, load, locate, pieces_of, pointer, store

LENGTH, SIZE, CHECKSUM = tl.constexpr(6), tl.constexpr(7), tl.constexpr(8)
SUMS = tl.constexpr(4)  # For each piece. The last is of the bits of the weights.
MOVE = tl.constexpr(8)  # The fields of `Move`, whether the step is taken, and a gap. The floors follow.

_PULL = tl.constexpr(constants.PULL)
_PATIENCE = tl.constexpr(constants.PATIENCE)
_MODULUS = tl.constexpr(constants.CHECKSUM_MODULUS)
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _exact(
    weight: tl.tensor, residuals: tl.tensor, at: tl.tensor, count: tl.tensor, WEIGHT: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tensor:
    """Return the weight with what rounding left out of it, and with 0 for the infinities of a mask."""
    exact = tl.where(tl.abs(weight) == _INFINITY, 0.0, weight)
    if tl.float32 != WEIGHT:
        exact += load(residuals, at, count, WHOLE)
    return exact


@triton.jit
def _store_sums(sums: tl.tensor, first: tl.tensor, second: tl.tensor, third: tl.tensor, bits: tl.tensor) -> None:
    tl.store(sums, tl.sum(first).to(tl.float64))
    tl.store(sums + 1, tl.sum(second).to(tl.float64))
    tl.store(sums + 2, tl.sum(third).to(tl.float64))
    tl.store(sums + 3, tl.sum(bits.to(tl.int64)).to(tl.float64))


@triton.jit
def _measure_piece(
    cells: tl.tensor, rows: tl.tensor, row: tl.tensor, begin: tl.tensor, count: tl.tensor, sums: tl.tensor,
    settings: tl.tuple, WEIGHT: tl.constexpr, GRADIENT: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    sign, l2, is_searching = settings
    weights = pointer(cells, rows, row, begin, 0, WEIGHT, WHOLE)
    gradients = pointer(cells, rows, row, begin, 1, GRADIENT, WHOLE)
    starts = pointer(cells, rows, row, begin, 2, tl.float32, WHOLE)
    residuals = pointer(cells, rows, row, begin, 5, tl.float32, WHOLE)
    squares = tl.zeros([BLOCK], tl.float32)
    products = tl.zeros([BLOCK], tl.float32)
    offset_squares = tl.zeros([BLOCK], tl.float32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        gradient = sign * load(gradients, at, count, WHOLE)
        if is_searching | (l2 != 0):
            exact = _exact(load(weights, at, count, WHOLE), residuals, at, count, WEIGHT, WHOLE)
            gradient += l2 * exact
            if is_searching:
                offset = exact - load(starts, at, count, WHOLE)
                products += gradient * offset
                offset_squares += offset * offset
        squares += gradient * gradient
    _store_sums(sums, squares, products, offset_squares, tl.zeros([1], tl.int32))


@triton.jit(do_not_specialize=["rows", "first_piece"])
def measure(
    cells: tl.tensor, rows: tl.tensor, first_piece: tl.tensor, sums: tl.tensor, misses: tl.tensor, sign: tl.tensor,
    l2: tl.tensor, WEIGHT: tl.constexpr, GRADIENT: tl.constexpr,
) -> None:  # fmt: skip
    """Sum ‖g‖², and during the search g·o and ‖o‖², with o the offset of the weights from their start."""
    piece = first_piece + tl.program_id(0)
    row, begin, count, is_whole = locate(cells, rows, piece)
    settings = (sign, l2, tl.load(misses) < _PATIENCE)
    if is_whole:
        _measure_piece(cells, rows, row, begin, count, sums + piece * SUMS, settings, WEIGHT, GRADIENT, True)
    else:
        _measure_piece(cells, rows, row, begin, count, sums + piece * SUMS, settings, WEIGHT, GRADIENT, False)


@triton.jit
def _apply_to_piece(
    cells: tl.tensor, rows: tl.tensor, row: tl.tensor, begin: tl.tensor, count: tl.tensor, sums: tl.tensor,
    move: tl.tensor, objective: tl.tuple, WEIGHT: tl.constexpr, GRADIENT: tl.constexpr, WHOLE: tl.constexpr,
) -> None:  # fmt: skip
    sign, l2, decay = objective
    clip = tl.load(move).to(tl.float32)
    keep = tl.load(move + 1).to(tl.float32)
    add = tl.load(move + 2).to(tl.float32)
    step_size = tl.load(move + 3).to(tl.float32)
    fraction = tl.load(move + 4).to(tl.float32)
    floor = tl.load(move + MOVE + row).to(tl.float32)
    weights = pointer(cells, rows, row, begin, 0, WEIGHT, WHOLE)
    gradients = pointer(cells, rows, row, begin, 1, GRADIENT, WHOLE)
    starts = pointer(cells, rows, row, begin, 2, tl.float32, WHOLE)
    leads = pointer(cells, rows, row, begin, 3, tl.float32, WHOLE)
    squares = pointer(cells, rows, row, begin, 4, tl.float32, WHOLE)
    residuals = pointer(cells, rows, row, begin, 5, tl.float32, WHOLE)
    sizes = tl.zeros([BLOCK], tl.float32)
    of_weights = tl.zeros([BLOCK], tl.float32)
    of_averages = tl.zeros([BLOCK], tl.float32)
    bits = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        # All loads come before the first store, which the compiler could not move them past.
        weight = load(weights, at, count, WHOLE)
        gradient = load(gradients, at, count, WHOLE)
        start = load(starts, at, count, WHOLE)
        lead = load(leads, at, count, WHOLE)
        square = load(squares, at, count, WHOLE)
        exact = _exact(weight, residuals, at, count, WEIGHT, WHOLE)

        gradient = clip * (sign * gradient + l2 * exact)
        square = keep * square + add * gradient * gradient
        root = tl.sqrt_rn(square)
        metric = root + floor
        descent = step_size * (gradient / metric + decay * exact)
        lead -= descent
        average_change = fraction * lead
        lead -= average_change
        exact += average_change * _PULL - descent * (1 - _PULL)

        rounded = exact.to(WEIGHT)
        stored = tl.where(tl.abs(weight) == _INFINITY, weight, rounded.to(tl.float32)).to(WEIGHT)
        store(weights, at, count, stored, WHOLE)
        store(leads, at, count, lead, WHOLE)
        store(squares, at, count, square, WHOLE)
        if tl.float32 == WEIGHT:
            bits += stored.to(tl.int32, bitcast=True)
        else:
            store(residuals, at, count, exact - rounded.to(tl.float32), WHOLE)
            bits += stored.to(tl.int16, bitcast=True).to(tl.int32)
        offset = exact - start
        average_offset = offset - lead * (1 - _PULL)
        sizes += root
        of_weights += metric * offset * offset
        of_averages += metric * average_offset * average_offset
    _store_sums(sums, sizes, of_weights, of_averages, bits)


@triton.jit(do_not_specialize=["rows", "first_piece"])
def apply(
    cells: tl.tensor, rows: tl.tensor, first_piece: tl.tensor, sums: tl.tensor, move: tl.tensor, sign: tl.tensor,
    l2: tl.tensor, decay: tl.tensor, WEIGHT: tl.constexpr, GRADIENT: tl.constexpr,
) -> None:  # fmt: skip
    """Take the step, and sum √square and the squared distances of the weights and of the average from the start."""
    piece = first_piece + tl.program_id(0)
    row, begin, count, is_whole = locate(cells, rows, piece)
    objective = (sign, l2, decay)
    if is_whole:
        _apply_to_piece(cells, rows, row, begin, count, sums + piece * SUMS, move, objective, WEIGHT, GRADIENT, True)
    else:
        _apply_to_piece(cells, rows, row, begin, count, sums + piece * SUMS, move, objective, WEIGHT, GRADIENT, False)


@triton.jit(do_not_specialize=["rows", "has_checksums"])
def total(cells: tl.tensor, rows: tl.tensor, sums: tl.tensor, totals: tl.tensor, has_checksums: tl.tensor) -> None:
    """Add up the pieces of one row into three `totals`, and into its checksum."""
    row = tl.program_id(0)
    first, end = pieces_of(cells, rows, row)
    columns = tl.arange(0, SUMS)
    found = tl.zeros([BLOCK // SUMS, SUMS], tl.float64)
    for piece in range(first, end, BLOCK // SUMS):
        at = piece + tl.arange(0, BLOCK // SUMS)[:, None]
        found += tl.load(sums + at * SUMS + columns[None, :], at < end, 0.0)
    added = tl.sum(found, 0)
    tl.store(totals + row * 3 + columns, added, columns < 3)
    if has_checksums != 0:
        bits = tl.sum(tl.where(columns == 3, added, 0.0)).to(tl.int64) & 0xFFFFFFFF
        checksum = tl.load(cell(cells, rows, row, CHECKSUM)).to(tl.pointer_type(tl.float64))
        tl.store(checksum, (bits % _MODULUS).to(tl.float64))
