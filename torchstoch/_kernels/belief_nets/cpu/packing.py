"""Kernels that move weights between a tensor's own layout, with a row for each output, and panels.

They work in blocks of 32 outputs by 32 inputs. A block of the tensor is a block of the downward panels as it stands,
and its transpose is a block of the upward ones.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ...simd.compiler import inline
from ...simd.lanes import (
    INT32,
    WIDTH,
    Lanes,
    absolute,
    address,
    full,
    largest,
    load_up_to,
    shuffle,
    where_less,
)
from ...simd.team import Team, share, teamed
from .rounded import store_in_panel
from .sparse import Floats, Panels

BLOCK = WIDTH * WIDTH


class Copies(NamedTuple):
    """The panels of both directions, which hold the weights over `scale`. A directed layer's `down` is empty."""

    up: Panels
    down: Panels
    scale: float


NO_COPIES = Copies(np.empty((0, 0), np.int16), np.empty((0, 0), np.int16), 1.0)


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


@intrinsic
def _copy_block(_: Any, block: Any, target: Any, index: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        vector = ir.VectorType(context.get_data_type(block.dtype), WIDTH)
        read = builder.bitcast(context.make_array(block)(context, builder, values[0]).data, vector.as_pointer())
        write = address(context, builder, signature, values, vector, first=1)
        for row in range(WIDTH):
            builder.store(builder.load(builder.gep(read, [INT32(row)]), align=2), builder.gep(write, [INT32(row)]), 2)

    return types.none(block, target, index), generate


@intrinsic
def new_block(_: Any, like: Any) -> Any:
    """Return a panel of one block of zeros, on the stack, in the dtype of the panels `like`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element = context.get_data_type(like.dtype)
        size = context.get_abi_sizeof(element)
        data = cgutils.alloca_once(builder, element, BLOCK)
        data.align = 64
        cgutils.memset(builder, data, INT32(size * BLOCK), 0)
        block = context.make_array(like)(context, builder)
        whole = partial(context.get_constant, types.intp)
        shape = [whole(1), whole(BLOCK)]
        strides = [whole(size * BLOCK), whole(size)]
        context.populate_array(block, data=data, shape=shape, strides=strides, itemsize=whole(size), meminfo=None)
        return block._getvalue()

    return like(like), generate


@inline
def larger_size(peak: Lanes, weights: Lanes) -> Lanes:
    return where_less(peak, absolute(weights), absolute(weights), peak)


@inline
def finish_block(copies: Copies, block: Panels, output_tile: int, input_tile: int) -> None:
    """Write a block of scaled weights, with a row for each output, to the panels of both directions."""
    if len(copies.down):
        _copy_block(block, copies.down, (input_tile, output_tile * BLOCK))
    transpose_block(block, (0, 0), copies.up, (output_tile, input_tile * BLOCK))


@teamed
def pack(team: Team, weight: Floats, copies: Copies, peaks: Floats) -> None:
    """Write `weight`, of shape (outputs, inputs), to the panels, and the largest size in each tile to `peaks`."""
    outputs, inputs = weight.shape
    for output_tile in share(team, len(copies.up)):
        block = new_block(copies.up)
        peak = full(0)
        for at in range(0, inputs, WIDTH):
            for lane in range(min(WIDTH, outputs - output_tile * WIDTH)):
                row = load_up_to(weight, (output_tile * WIDTH + lane, at), inputs - at)
                store_in_panel(block, (0, lane * WIDTH), row * (1 / copies.scale))
                peak = larger_size(peak, row)
            finish_block(copies, block, output_tile, at // WIDTH)
        peaks[output_tile] = largest(peak)
