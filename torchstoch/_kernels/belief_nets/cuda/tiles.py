"""What one Triton program does with its tile of a table: find it, read it, multiply it, and draw noise for it.

States are float16 tables of zeros and ones, which tensor cores multiply exactly. float16 runs as fast there as
bfloat16, and rounds a weight eight times less. The rows of states and of the weights in products are padded with zeros
to a multiple of 16 entries, so that they can be loaded 16 bytes at a time.
"""

from typing import Any, TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Block: TypeAlias = tl.tensor

ALIGNMENT = tl.constexpr(16)


@triton.jit
def span(axis: tl.constexpr, SIZE: tl.constexpr) -> Block:
    """This program's indices along one axis of the grid."""
    return tl.program_id(axis) * SIZE + tl.arange(0, SIZE)


@triton.jit
def locate(rows: Block, columns: Block, height: int, width: int) -> Any:
    """The offsets of a tile in a contiguous table, and which of them lie inside it."""
    inside = (rows[:, None] < height) & (columns[None, :] < width)
    return rows[:, None].to(tl.int64) * width + columns[None, :], inside


@triton.jit
def read(table: Pointer, rows: Block, columns: Block, height: int, width: int) -> Block:
    offsets, inside = locate(rows, columns, height, width)
    return tl.load(table + offsets, inside, 0.0)


@triton.jit
def write(table: Pointer, rows: Block, columns: Block, height: int, width: int, values: Block) -> None:
    offsets, inside = locate(rows, columns, height, width)
    tl.store(table + offsets, values.to(table.dtype.element_ty), inside)


@triton.jit
def padded(width: int) -> int:
    return (width + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


@triton.jit
def read_padded(table: Pointer, rows: Block, columns: Block, height: int, width: int) -> Block:
    return read(table, rows, columns, height, padded(width))


@triton.jit
def write_padded(table: Pointer, rows: Block, columns: Block, height: int, width: int, values: Block) -> None:
    write(table, rows, columns, height, padded(width), tl.where(columns[None, :] < width, values.to(tl.float32), 0.0))


@triton.jit
def field(
    inputs: Pointer,
    weight: Pointer,
    bias: Pointer,
    rows: Block,
    units: Block,
    n_rows: int,
    n_inputs: int,
    n_units: int,
    DOWNWARD: tl.constexpr,
    DEPTH: tl.constexpr,
) -> Block:
    """bias + inputs @ weightᵀ, or with DOWNWARD bias + inputs @ weight.

    A float32 weight is split into two float16 parts, which together keep 22 of its 24 bits.
    """
    total = tl.zeros((rows.shape[0], units.shape[0]), tl.float32)
    for start in range(0, n_inputs, DEPTH):
        inner = start + tl.arange(0, DEPTH)
        states = read_padded(inputs, rows, inner, n_rows, n_inputs)
        if DOWNWARD:
            block = read_padded(weight, inner, units, n_inputs, n_units)
        else:
            block = tl.trans(read_padded(weight, units, inner, n_units, n_inputs))
        rounded = block.to(tl.float16)
        total = tl.dot(states, rounded, total)
        if block.dtype == tl.float32:
            total = tl.dot(states, (block - rounded.to(tl.float32)).to(tl.float16), total)
    return total + tl.load(bias + units, units < n_units, 0.0)[None, :]


@triton.jit
def uniform(rng: Pointer, tick: int, rows: Block, tile: int, COLUMNS: tl.constexpr) -> Block:
    """Philox4x32-10 on the counter (column // 4, row, low half of tick, high half of tick), as numbers in [0, 1).

    The columns are those of the `tile`th tile. The seed and the first tick are read from `rng` in memory, so a
    replayed launch draws anew.
    """
    blank = tl.zeros((rows.shape[0], COLUMNS // 4), tl.int32)
    now = tl.load(rng + 1) + tick
    first, second, third, fourth = tl.philox(
        tl.load(rng),
        blank + (tile * (COLUMNS // 4) + tl.arange(0, COLUMNS // 4))[None, :],
        blank + rows[:, None],
        blank + now.to(tl.int32),
        blank + (now >> 32).to(tl.int32),
    )
    return tl.uint_to_uniform_float(tl.interleave(tl.interleave(first, third), tl.interleave(second, fourth)))


@triton.jit
def sigmoid(x: Block) -> Block:
    decay = tl.exp(-tl.abs(x))
    return tl.where(x < 0, decay, 1.0) / (1 + decay)


@triton.jit
def softplus(x: Block) -> Block:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def add_row_sums(sums: Pointer, rows: Block, units: Block, tile: int, n_rows: int, n_units: int, terms: Block) -> None:
    """Add each row's terms to the `tile`th row of `sums`. Atomic additions would round in a varying order."""
    at = sums + tl.cast(tile, tl.int64) * n_rows + rows
    row_sums = tl.sum(tl.where(units[None, :] < n_units, terms, 0.0), 1)
    tl.store(at, tl.load(at, rows < n_rows, 0.0) + row_sums.to(tl.float64), rows < n_rows)
