"""A table of tensors' addresses in device memory, and how a kernel finds its piece of work in it.

A row describes tensors that share a length and a layout. They are cut into pieces of `PIECE` elements, one for each
program. The table is stored by columns: the number of the row's first piece, its length, whether all its addresses are
aligned, and then the caller's own.
"""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, chain
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...._transfers import send

INTERPRETED = bool(triton.knobs.runtime.interpret)
TYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}

PIECE = tl.constexpr(8192)
# Four elements for each thread of four warps give float32 and half precision one layout, so nothing goes through shared
# memory. In the interpreter a block costs the same whatever its size.
BLOCK = tl.constexpr(4096 if INTERPRETED else 512)
_ALIGNMENT = tl.constexpr(16)
_OWN = tl.constexpr(3)  # The first of the caller's columns.
_WRITTEN = 16


def launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of its first argument."""
    if programs:
        with torch.cuda.device(arguments[0].device):
            kernel[programs,](*arguments, **constants)


class Table:
    """`tensors` has the tensors of each row, and `numbers` further columns, which follow those of the addresses.

    Attributes:
        cells: The table itself. It keeps no tensor alive.
        firsts: The number of each row's first piece, and then the number of pieces.
    """

    def __init__(self, tensors: Sequence[Sequence[Tensor]], numbers: Sequence[Sequence[int]] = ()) -> None:
        lengths = [row[0].numel() for row in tensors]
        addresses = [[tensor.data_ptr() for tensor in row] for row in tensors]
        alignment = _ALIGNMENT.value
        is_aligned = [int(not any(address % alignment for address in row)) for row in addresses]
        self.rows = len(tensors)
        self.firsts = [0, *accumulate(-(-length // PIECE.value) for length in lengths)]
        cells = tuple(chain(self.firsts[:-1], lengths, is_aligned, *zip(*addresses, strict=True), *numbers))
        device = tensors[0][0].device
        self.cells = _written(cells, device) if torch.cuda.is_current_stream_capturing() else _sent(cells, device)


@lru_cache(64)
def _sent(cells: tuple[int, ...], device: torch.device) -> Tensor:
    """PyTorch's allocator mostly gives the gradients the same addresses at each step, so a table is seldom new."""
    return send(torch.tensor(cells, dtype=torch.int64, device="cpu"), device)


def _written(cells: Sequence[int], device: torch.device) -> Tensor:
    """A CUDA graph keeps the arguments of its launches, but not the host's memory, so there the cells go as those."""
    padded = [*cells, *[0] * (-len(cells) % _WRITTEN)]
    table = torch.empty(len(padded), dtype=torch.int64, device=device)
    for at in range(0, len(padded), _WRITTEN):
        launch(write, 1, table[at:], *padded[at : at + _WRITTEN])
    return table


def can_write(device: torch.device) -> bool:
    """Return whether a table that is made for a graph comes out right."""
    cells = [index << 3 * index for index in range(_WRITTEN)]
    return _written(cells, device).tolist() == cells


# Triton would build a kernel again for each pattern of small and divisible values in a tuple.
@triton.jit(do_not_specialize=range(1, 1 + _WRITTEN))
def write(
    cells: tl.tensor, a: tl.int64, b: tl.int64, c: tl.int64, d: tl.int64, e: tl.int64, f: tl.int64, g: tl.int64,
    h: tl.int64, i: tl.int64, j: tl.int64, k: tl.int64, m: tl.int64, n: tl.int64, o: tl.int64, p: tl.int64, q: tl.int64,
) -> None:  # fmt: skip
    values = (a, b, c, d, e, f, g, h, i, j, k, m, n, o, p, q)
    for at in tl.static_range(len(values)):
        tl.store(cells + at, values[at])


@triton.jit
def locate(cells: tl.tensor, rows: tl.tensor, piece: tl.tensor) -> tl.tuple:
    """Return a piece's row, first element and count of elements, and whether it is full and aligned."""
    row = rows * 0
    end = rows
    while end - row > 1:
        middle = (row + end) // 2
        is_reached = tl.load(cells + middle) <= piece
        row = tl.where(is_reached, middle, row)
        end = tl.where(is_reached, end, middle)
    begin = (piece - tl.load(cells + row)) * PIECE
    count = tl.minimum(tl.load(cells + rows + row) - begin, PIECE).to(tl.int32)
    return row, begin, count, (count == PIECE) & (tl.load(cells + 2 * rows + row) != 0)


@triton.jit
def pieces_of(cells: tl.tensor, rows: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Return the number of a row's first piece, and of the one after its last."""
    first = tl.load(cells + row).to(tl.int32)
    return first, first + tl.cdiv(tl.load(cells + rows + row), PIECE).to(tl.int32)


@triton.jit
def cell(cells: tl.tensor, rows: tl.tensor, row: tl.tensor, COLUMN: tl.constexpr) -> tl.tensor:
    """Return the address of a cell in one of the caller's columns."""
    return cells + rows * (_OWN + COLUMN) + row


@triton.jit
def pointer(
    cells: tl.tensor,
    rows: tl.tensor,
    row: tl.tensor,
    begin: tl.tensor,
    COLUMN: tl.constexpr,
    TYPE: tl.constexpr,
    WHOLE: tl.constexpr,
) -> tl.tensor:
    """Return a pointer to the start of a piece. That it is `WHOLE` lets the compiler move four elements at once."""
    start = tl.load(cell(cells, rows, row, COLUMN)).to(tl.pointer_type(TYPE)) + begin
    if WHOLE:
        start = tl.multiple_of(start, _ALIGNMENT)
    return start


@triton.jit
def load(start: tl.tensor, at: tl.tensor, count: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """Return a block as float32, with zeros past the end."""
    if WHOLE:  # noqa: SIM108
        values = tl.load(start + at)
    else:
        values = tl.load(start + at, at < count, 0.0)
    return values.to(tl.float32)


@triton.jit
def store(start: tl.tensor, at: tl.tensor, count: tl.tensor, values: tl.tensor, WHOLE: tl.constexpr) -> None:
    if WHOLE:
        tl.store(start + at, values)
    else:
        tl.store(start + at, values, at < count)


@triton.jit
def number(
    numbers: tl.tensor, rows: tl.tensor, row: tl.tensor, INDEX: tl.constexpr, EACH_ROW: tl.constexpr
) -> tl.tensor:
    """Return one of a row's numbers, from a matrix with a column for `EACH_ROW`, or else from a tuple for all."""
    if EACH_ROW:  # noqa: SIM108
        value = tl.load(numbers + rows * INDEX + row)
    else:
        value = numbers[INDEX]
    return tl.cast(value, tl.float32)
