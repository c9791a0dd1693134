"""Kernels that move weights between a tensor's own layout, with a row for each output, and panels.

They work in blocks of 32 outputs by 32 inputs. A block of the tensor is a block of the downward panels as it stands,
and its transpose is a block of the upward ones.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import prange, types
from numba.core import cgutils
from numba.extending import intrinsic

from ...simd.blocks import block_bounds
from ...simd.compiler import inline, threaded
from ...simd.lanes import FLOATS, INT32, WIDTH, Lanes, absolute, address, full, lanes_type, largest, shuffle, where_less
from .rounded import store_weights
from .sparse import Floats, Panels

BLOCK = WIDTH * WIDTH


class Copies(NamedTuple):
    """The panels of both directions, which hold the weights over `scale`. A directed layer's `down` is empty."""

    up: Panels
    down: Panels
    scale: float


def _emit_transpose(builder: Any, rows: list[Any]) -> None:
    """Swap the off-diagonal halves, then the off-diagonal quarters within each half, and so on."""
    size = len(rows)
    for span in (size >> level for level in range(1, size.bit_length())):
        upper = [lane - span + size if lane & span else lane for lane in range(size)]
        lower = [lane + size if lane & span else lane + span for lane in range(size)]
        for row in (row for row in range(size) if not row & span):
            pair = rows[row], rows[row + span]
            rows[row] = shuffle(builder, *pair, upper)
            rows[row + span] = shuffle(builder, *pair, lower)


@intrinsic
def transpose_block(_: Any, source: Any, source_index: Any, target: Any, target_index: Any) -> Any:
    """Write the transpose of the block at `source[source_index]` to `target[target_index]`."""
    size = 8 if source.dtype == types.float32 else 16  # A square of this side fits the registers.
    across = WIDTH // size

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(context.get_data_type(source.dtype), size)
        read = address(context, builder, signature, values, vector)
        write = address(context, builder, signature, values, vector, first=2)
        with cgutils.for_range(builder, INT32(across * across)) as square:
            high = builder.udiv(square.index, INT32(across))
            low = builder.urem(square.index, INT32(across))
            first_read = builder.gep(read, [builder.add(builder.mul(high, INT32(WIDTH)), low)])
            first_write = builder.gep(write, [builder.add(builder.mul(low, INT32(WIDTH)), high)])
            rows = [builder.load(builder.gep(first_read, [INT32(row * across)]), align=2) for row in range(size)]
            _emit_transpose(builder, rows)
            for row in range(size):
                builder.store(rows[row], builder.gep(first_write, [INT32(row * across)]), align=2)

    return types.none(source, source_index, target, target_index), generate


def _emit_whole_or_part(builder: Any, count: Any, whole: Any, part: Any) -> None:
    with builder.if_else(builder.icmp_signed(">=", count, count.type(WIDTH)), likely=True) as (if_whole, if_part):
        with if_whole:
            whole()
        with if_part:
            part()


@intrinsic
def load_up_to(_: Any, array: Any, index: Any, count: Any) -> Any:
    """Like `load`, but read at most `count` floats and pad them with zeros, for arrays that are not padded."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = address(context, builder, signature, values, FLOATS)
        result = cgutils.alloca_once(builder, FLOATS)
        buffer = cgutils.alloca_once(builder, FLOATS)

        def part() -> None:
            builder.store(FLOATS(None), buffer)
            cgutils.raw_memcpy(builder, buffer, source, values[2], 4)
            builder.store(builder.load(buffer), result)

        _emit_whole_or_part(builder, values[2], lambda: builder.store(builder.load(source, align=4), result), part)
        return builder.load(result)

    return lanes_type(array, index, types.intp), generate


@intrinsic
def store_up_to(_: Any, array: Any, index: Any, count: Any, x: Any) -> Any:
    """Write `x` where `load_up_to` would read."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = address(context, builder, signature, values, FLOATS)
        buffer = cgutils.alloca_once(builder, FLOATS)

        def part() -> None:
            builder.store(values[3], buffer)
            cgutils.raw_memcpy(builder, target, buffer, values[2], 4)

        _emit_whole_or_part(builder, values[2], lambda: builder.store(values[3], target, align=4), part)

    return types.none(array, index, types.intp, lanes_type), generate


@inline
def larger_size(peak: Lanes, weights: Lanes) -> Lanes:
    return where_less(peak, absolute(weights), absolute(weights), peak)


@inline
def copy_row(copies: Copies, spare: Panels, output: int, input_tile: int, weights: Lanes) -> None:
    """Write one output's part of a block. `spare` holds the block if there are no downward panels."""
    scaled = weights * (1 / copies.scale)
    if len(copies.down):
        store_weights(copies.down, (input_tile, output * WIDTH), scaled)
    else:
        store_weights(spare, (output % WIDTH * WIDTH,), scaled)


@inline
def finish_block(copies: Copies, spare: Panels, output_tile: int, input_tile: int) -> None:
    """Pass a block that `copy_row` has filled on to the upward panels."""
    if len(copies.down):
        transpose_block(copies.down, (input_tile, output_tile * BLOCK), copies.up, (output_tile, input_tile * BLOCK))
    else:
        transpose_block(spare, (0,), copies.up, (output_tile, input_tile * BLOCK))


@threaded
def pack(threads: int, weight: Floats, copies: Copies) -> float:
    """Write `weight`, of shape (outputs, inputs), to the panels, and return the size of its largest entry."""
    outputs, inputs = weight.shape
    peaks = np.zeros(min(threads, len(copies.up)), np.float32)
    for task in prange(len(peaks)):
        first_tile, last_tile = block_bounds(task, len(peaks), len(copies.up))
        spare = np.zeros(BLOCK, copies.up.dtype)
        peak = full(0)
        for output_tile in range(first_tile, last_tile):
            for first_input in range(0, inputs, WIDTH):
                for output in range(output_tile * WIDTH, min((output_tile + 1) * WIDTH, outputs)):
                    row = load_up_to(weight, (output, first_input), inputs - first_input)
                    copy_row(copies, spare, output, first_input // WIDTH, row)
                    peak = larger_size(peak, row)
                finish_block(copies, spare, output_tile, first_input // WIDTH)
        peaks[task] = largest(peak)
    return peaks.max()
