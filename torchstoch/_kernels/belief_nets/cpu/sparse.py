"""Products of binary states with a matrix: list the units that are on, and add up their rows.

States are `words[row, tile]`, one bit a unit and 32 units a tile. A matrix is `panels[tile, 32 * unit + lane]`:
the 32 columns of a tile lie together, so that a panel stays in cache while many rows of states use it. Each
panel ends in a row of zeros, with which lists are padded.

Panels hold float32, or for training whole numbers (see `rounded`), which take half the cache and half the
additions.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.imputils import impl_ret_borrowed
from numba.extending import intrinsic, overload
from numpy.typing import NDArray

from ...simd.compiler import allocating, inline
from ...simd.lanes import INT32, WIDTH, Lanes, address, broadcast, full, load, prefetch, store
from .rounded import GROUP, sum_rounded_rows

Floats = NDArray[np.float32]
Panels = NDArray[Any]
Words = NDArray[np.uint32]
Lists = NDArray[np.uint32]  # In each row: offsets into a panel, two groups of its zero row's, and last the length.


class Projection(NamedTuple):
    """One direction of a layer, whose fields are `bias` plus `scale` times the sum of the active inputs' rows."""

    panels: Panels
    bias: Floats
    scale: float


NEVER_ON = -1e30  # The bias of the units that fill up the last tile.
BLOCK_ROWS = 128  # Enough to pay for fetching a panel, and few enough for their lists to stay in cache.

_BIT_COUNTS = np.array([byte.bit_count() for byte in range(256)], np.uint8)
# For each byte, the offsets of the rows that it turns on, packed into eight bytes.
_BIT_OFFSETS = (
    np.array(
        [[WIDTH * bit for bit in sorted(range(8), key=lambda bit: not byte >> bit & 1)] for byte in range(256)],
        np.uint8,
    )
    .view(np.uint64)[:, 0]
    .copy()
)


@intrinsic
def _store_offsets(_: Any, lists: Any, index: Any, packed: Any, origin: Any) -> Any:
    """Write the eight bytes of `packed`, each plus `origin`, from `lists[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        offsets = ir.VectorType(INT32, 8)
        widened = builder.zext(builder.bitcast(values[2], ir.VectorType(ir.IntType(8), 8)), offsets)
        shifted = builder.add(widened, broadcast(builder, values[3], 8))
        builder.store(shifted, address(context, builder, signature, values, offsets), align=4)

    return types.none(lists, index, types.uint64, types.uint32), generate


@inline
def block_count(rows: int, threads: int) -> int:
    """Return into how many blocks to cut `rows` rows, so that each thread gets as many."""
    return min(rows, threads * -(-rows // (threads * BLOCK_ROWS)))


@intrinsic
def _from_cache_line(_: Any, vectors: Any) -> Any:
    """Return all but one of `vectors`, moved up to the start of a cache line. Numba aligns only to half of one."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        array = context.make_array(vectors)(context, builder, values[0])
        whole = array.nitems.type
        last_byte = builder.add(builder.ptrtoint(array.data, whole), whole(63))
        array.data = builder.inttoptr(builder.and_(last_byte, whole(-64)), array.data.type)
        array.shape = builder.insert_value(array.shape, builder.sub(builder.extract_value(array.shape, 0), whole(1)), 0)
        array.nitems = builder.sub(array.nitems, whole(WIDTH))
        return impl_ret_borrowed(context, builder, vectors, array._getvalue())

    return vectors(vectors), generate


@allocating
def empty_vectors(count: int) -> Floats:
    return _from_cache_line(np.empty((count + 1, WIDTH), np.float32))


@allocating
def empty_lists(rows: int, tiles: int) -> Lists:
    return np.empty((rows, tiles * WIDTH + 3 * GROUP), np.uint32)


@inline
def list_active(words: Words, start: int, lists: Lists) -> None:
    """Fill each row of `lists` with the units that are on, for the rows of `words` from `start` on."""
    tiles = words.shape[1]
    for row in range(len(lists)):
        length = 0
        for tile in range(tiles):
            word = words[start + row, tile]
            if word == 0:
                continue
            for shift in range(0, WIDTH, 8):
                byte = word >> shift & 255
                _store_offsets(lists, (row, length), _BIT_OFFSETS[byte], (tile * WIDTH + shift) * WIDTH)
                length += _BIT_COUNTS[byte]
        _store_offsets(lists, (row, length), 0, tiles * WIDTH * WIDTH)
        _store_offsets(lists, (row, length + GROUP), 0, tiles * WIDTH * WIDTH)
        lists[row, -1] = length


def sum_rows(panels: Panels, tile: int, lists: Lists, row: int) -> Lanes:
    """Return the sum of the rows of one panel that one list names."""
    even = full(0)
    odd = full(0)
    at = np.uint64(0)  # Unsigned indices spare Numba's test for negative ones.
    # Given a length, LLVM would unroll this loop, and each list would cost several mispredicted branches.
    while lists[row, at] != panels.shape[1] - WIDTH:
        even += load(panels, (tile, lists[row, at]))
        odd += load(panels, (tile, lists[row, at + np.uint64(1)]))
        even += load(panels, (tile, lists[row, at + np.uint64(2)]))
        odd += load(panels, (tile, lists[row, at + np.uint64(3)]))
        at += np.uint64(4)
    return even + odd


def _sum_whole_rows(panels: Panels, tile: int, lists: Lists, row: int) -> Lanes:
    return sum_rounded_rows(panels, (tile,), lists, (row,), panels.shape[1] - WIDTH)


@overload(sum_rows, jit_options={"forceinline": True})
def _choose_sum(panels: Panels, tile: int, lists: Lists, row: int) -> Any:
    return sum_rows if panels.dtype == types.float32 else _sum_whole_rows


@inline
def compute_fields(projection: Projection, tile: int, lists: Lists, fields: Floats) -> None:
    """Write b + Wx for one tile of each listed row, and meanwhile fetch the next panel."""
    panels = projection.panels
    fetched_a_row = min(panels.shape[1] // (WIDTH * len(lists)) + 1, 32)
    bias = load(projection.bias, (tile * WIDTH,))
    for row in range(len(lists)):
        for unit in range(row * fetched_a_row, (row + 1) * fetched_a_row):
            prefetch(panels, (tile + 1, unit * WIDTH))
        store(fields, (row,), bias + projection.scale * sum_rows(panels, tile, lists, row))
