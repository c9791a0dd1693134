"""Kernels for the update in `interface.Step`: gradient, centering and step in one pass over the weights."""

from typing import Any

import numpy as np
from numba import prange, types
from numba.extending import intrinsic

from ...simd.blocks import block_bounds
from ...simd.compiler import allocating, inline, serial, threaded
from ...simd.lanes import (
    INT32,
    INTEGERS,
    WIDTH,
    Lanes,
    absolute,
    address,
    broadcast,
    claim,
    from_bits,
    full,
    largest,
    load,
    prefetch,
    sqrt,
    store,
    total,
    where_less,
)
from .rounded import store_rounded, transpose_block
from .sparse import Floats, Lists, Panels, Words, empty_lists, list_active, sum_rows

_BLOCK = WIDTH * WIDTH
_LISTED_TILES = 4
_NEGLIGIBLE = 1e-12  # The offset of a unit that stays off would decay into slow subnormal floats.


@inline
def _move_offset(offset: Floats, tile: int, mean: Lanes, share: float) -> Lanes:
    old = load(offset, (tile * WIDTH,))
    new = old + share * (mean - old)
    new = where_less(new, _NEGLIGIBLE, 0, new)
    store(offset, (tile * WIDTH,), new)
    return new


@serial
def input_statistics(inputs: Words, data_rows: int, offset: Floats, offset_share: float, gap: Floats) -> None:
    """Move `offset` toward the mean of the data rows; `gap` receives that mean less the mean of the rest."""
    for tile in range(inputs.shape[1]):
        data = full(0)
        rest = full(0)
        for row in range(data_rows):
            data += from_bits(inputs[row, tile])
        for row in range(data_rows, len(inputs)):
            rest += from_bits(inputs[row, tile])
        _move_offset(offset, tile, data / data_rows, offset_share)
        store(gap, (tile * WIDTH,), data / data_rows - rest / max(len(inputs) - data_rows, 1))


@threaded
def contrast_errors(
    threads: int,
    positive: Floats,
    negative: Floats,
    offset: Floats,
    share: float,
    errors: Floats,
    sums: Floats,
) -> None:
    """Stack a machine's centered hidden probabilities, each phase over its count and the negative negated."""
    data_rows = positive.shape[1] // WIDTH
    chains = negative.shape[1] // WIDTH
    for tile in prange(len(errors)):
        data_sum = full(0)
        chain_sum = full(0)
        for row in range(data_rows):
            data_sum = data_sum + load(positive, (tile, row * WIDTH))
        center = _move_offset(offset, np.int64(tile), data_sum / data_rows, share)
        for row in range(data_rows):
            store(errors, (tile, row * WIDTH), (load(positive, (tile, row * WIDTH)) - center) * (1 / data_rows))
        for row in range(chains):
            chance = load(negative, (tile, row * WIDTH))
            chain_sum = chain_sum + chance
            store(errors, (tile, (data_rows + row) * WIDTH), (center - chance) * (1 / chains))
        store(sums, (np.int64(tile) * WIDTH,), data_sum / data_rows - chain_sum / chains)


@serial
def prediction_errors(targets: Words, probabilities: Floats, errors: Floats, sums: Floats) -> None:
    """A layer's targets less its probabilities, over their count."""
    for tile in range(len(errors)):
        error_sum = full(0)
        for row in range(len(targets)):
            error = (from_bits(targets[row, tile]) - load(probabilities, (tile, row * WIDTH))) * (1 / len(targets))
            store(errors, (tile, row * WIDTH), error)
            error_sum += error
        store(sums, (tile * WIDTH,), error_sum)


@intrinsic
def _gather_bit(_: Any, words: Any, index: Any, bit: Any) -> Any:
    """The word made of bit `bit` of each of the 32 words from `words[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = builder.load(address(context, builder, signature, values, INTEGERS), align=4)
        mask = broadcast(builder, builder.shl(INT32(1), values[2]), WIDTH)
        return builder.bitcast(builder.icmp_unsigned("!=", builder.and_(vector, mask), INTEGERS(None)), INT32)

    return types.uint32(words, index, types.uint32), generate


@allocating
def _list_rows_by_unit(inputs: Words, first_tile: int, last_tile: int) -> Lists:
    """For each unit of these tiles, the rows in which it is on."""
    row_tiles = -(-len(inputs) // WIDTH)
    column = np.zeros(row_tiles * WIDTH, np.uint32)
    by_unit = np.empty(((last_tile - first_tile) * WIDTH, row_tiles), np.uint32)
    for tile in range(first_tile, last_tile):
        for row in range(len(inputs)):
            column[row] = inputs[row, tile]
        for row_tile in range(row_tiles):
            for bit in range(WIDTH):
                by_unit[(tile - first_tile) * WIDTH + bit, row_tile] = _gather_bit(column, (row_tile * WIDTH,), bit)
    lists = empty_lists(len(by_unit), row_tiles)
    list_active(by_unit, 0, lists)
    return lists


@threaded
def sum_products(threads: int, inputs: Words, errors: Floats, products: Floats) -> None:
    """Write inputsᵀ errors, for many processes to average before `update_weights`."""
    for input_tile in prange(inputs.shape[1]):
        first = np.int64(input_tile)
        lists = _list_rows_by_unit(inputs, first, first + 1)
        for tile in range(len(errors)):
            for lane in range(WIDTH):
                store(products, (tile, (first * WIDTH + lane) * WIDTH), sum_rows(errors, tile, lists, lane))


@threaded
def update_weights(
    threads: int,
    inputs: Words,
    errors: Floats,
    products: Floats,
    error_sums: Floats,
    input_offset: Floats,
    output_offset: Floats,
    weights: Floats,
    squares: Floats,
    rounded: Panels,
    mirror: Panels,
    output_shifts: Floats,
    input_shifts: Floats,
    quantum: float,
    rate: float,
    square_share: float,
    weight_decay: float,
    epsilon: float,
) -> float:
    """Step along (inputs − input_offset)ᵀ errors, and return the size of the largest new weight.

    Unless `products` is empty, it holds inputsᵀ errors already.
    `rounded` and, unless it is empty, its transpose `mirror` receive the new weights in units of `quantum`.
    The shifts receive the change of the weights times each layer's offsets, one partial sum a tile.
    """
    output_tiles = len(weights)
    input_tiles = inputs.shape[1]
    output_blocks = min(threads, output_tiles)
    input_blocks = -(-input_tiles // _LISTED_TILES)
    peaks = np.zeros(output_blocks * input_blocks, np.float32)
    for task in prange(len(peaks)):
        output_block, input_block = divmod(np.int64(task), input_blocks)
        first_output, last_output = block_bounds(output_block, output_blocks, output_tiles)
        first_input, last_input = block_bounds(input_block, input_blocks, input_tiles)
        # Making its own lists costs a thread less than reading them from another core's cache.
        lists = _list_rows_by_unit(inputs, first_input, last_input)
        for block in range((last_output - first_output) * (last_input - first_input)):
            down, across = divmod(block, last_input - first_input)
            tile = first_output + down
            input_tile = first_input + across
            error_sum = load(error_sums, (tile * WIDTH,))
            center = load(output_offset, (tile * WIDTH,))
            shift = full(0)
            peak = full(0)
            for unit in range(input_tile * WIDTH, (input_tile + 1) * WIDTH):
                at = (tile, unit * WIDTH)
                ahead = (tile, unit * WIDTH + _BLOCK)
                prefetch(weights, ahead)
                prefetch(squares, ahead)
                claim(rounded, ahead)
                weight = load(weights, at)
                square = load(squares, at)
                listed = unit - first_input * WIDTH
                uncentered = load(products, at) if len(products) else sum_rows(errors, tile, lists, listed)
                gradient = uncentered - input_offset[unit] * error_sum - weight_decay * weight
                square = square * (1 - square_share) + square_share * (gradient * gradient + epsilon**2)
                change = rate * gradient / sqrt(square)
                weight = weight + change
                store(squares, at, square)
                store(weights, at, weight)
                store_rounded(rounded, at, weight * (1 / quantum))
                shift = shift + input_offset[unit] * change
                peak = where_less(peak, absolute(weight), absolute(weight), peak)
                if len(mirror):
                    claim(mirror, (input_tile, tile * _BLOCK + unit % WIDTH * WIDTH))
                    input_shifts[tile, unit] = total(center * change)
            if len(mirror):
                transpose_block(rounded, (tile, input_tile * _BLOCK), mirror, (input_tile, tile * _BLOCK))
            store(output_shifts, (input_tile, tile * WIDTH), shift)
            peaks[task] = max(peaks[task], largest(peak))
    return peaks.max()


@serial
def update_bias(
    bias: Floats,
    squares: Floats,
    gradients: Floats,
    shifts: Floats,
    rate: float,
    square_share: float,
    epsilon: float,
) -> None:
    """Step along `gradients`, and take up the `shifts` from `update_weights`."""
    for unit in range(0, len(bias), WIDTH):
        gradient = load(gradients, (unit,))
        square = load(squares, (unit,)) * (1 - square_share) + square_share * (gradient * gradient + epsilon**2)
        change = rate * gradient / sqrt(square)
        for part in range(len(shifts)):
            change -= load(shifts, (part, unit))
        store(squares, (unit,), square)
        store(bias, (unit,), load(bias, (unit,)) + change)
