"""Kernels for the gradient of a layer's weights, errorsᵀ inputs, which is summed over the rows where an input is on."""

from typing import Any, NamedTuple

import numpy as np
from numba import prange, types
from numba.extending import intrinsic

from ...simd.blocks import block_bounds
from ...simd.compiler import allocating, inline, threaded
from ...simd.lanes import INT32, INTEGERS, WIDTH, address, broadcast, claim, from_bits, full, load, prefetch, store
from ...simd.logistic import sigmoid
from .packing import BLOCK, load_up_to, store_up_to, transpose_block
from .sparse import (
    BLOCK_ROWS,
    Floats,
    Lists,
    Panels,
    Projection,
    Words,
    compute_fields,
    empty_lists,
    list_active,
    sum_rows,
)

_LISTED_TILES = 4  # The input tiles of one task, whose lists stay in cache.


class Batch(NamedTuple):
    """What a gradient is summed from. All vectors are padded.

    Attributes:
        inputs: The rows of data, followed for an RBM by those of its chains.
        errors: As panels, the derivative of the loss by each row's fields.
        input_means: The mean of the inputs over the rows of data.
        output_means: The same for an RBM's hidden probabilities.
        input_gradient: The gradient of an RBM's visible biases.
        output_gradient: That of the outputs' biases.
    """

    inputs: Words
    errors: Panels
    input_means: Floats
    output_means: Floats
    input_gradient: Floats
    output_gradient: Floats


@inline
def _average_inputs(batch: Batch, data_rows: int, tile: int) -> None:
    chains = len(batch.inputs) - data_rows
    data_sum = full(0)
    chain_sum = full(0)
    for row in range(data_rows):
        data_sum += from_bits(batch.inputs[row, tile])
    for row in range(data_rows, data_rows + chains):
        chain_sum += from_bits(batch.inputs[row, tile])
    store(batch.input_means, (tile * WIDTH,), data_sum / data_rows)
    store(batch.input_gradient, (tile * WIDTH,), chain_sum / max(chains, 1) - data_sum / data_rows)


@inline
def _finish_errors(batch: Batch, targets: Words, negatives: Floats, data_rows: int, tile: int) -> None:
    """Turn the probabilities that `batch.errors` holds for the data into errors, and add those of the chains."""
    chains = len(batch.inputs) - data_rows
    probability_sum = full(0)
    error_sum = full(0)
    for row in range(data_rows):
        probability = load(batch.errors, (tile, row * WIDTH))
        if chains:
            probability_sum += probability
            error = probability * (-1 / data_rows)
        else:
            error = (probability - from_bits(targets[row, tile])) * (1 / data_rows)
        store(batch.errors, (tile, row * WIDTH), error)
        error_sum += error
    for chain in range(chains):
        error = load(negatives, (tile, chain * WIDTH)) * (1 / chains)
        store(batch.errors, (tile, (data_rows + chain) * WIDTH), error)
        error_sum += error
    store(batch.output_means, (tile * WIDTH,), probability_sum / data_rows)
    store(batch.output_gradient, (tile * WIDTH,), error_sum)


@threaded
def compare(threads: int, up: Projection, targets: Words, negatives: Floats, is_predicted: bool, batch: Batch) -> None:
    """Fill in all of `batch` but its inputs.

    A directed layer's predictions are compared with `targets`, and an RBM's hidden probabilities with `negatives`,
    which are those of its chains, as panels. The other argument is empty. If the batch `is_predicted`, its errors
    hold the probabilities already, and otherwise these are taken to be sigmoids.
    """
    data_rows = len(batch.inputs) - negatives.shape[1] // WIDTH
    input_tiles = batch.inputs.shape[1]
    tasks = min(threads, len(up.panels))
    for task in prange(tasks):
        # A thread takes the outputs whose weights it will update, so their errors stay in its cache.
        first_tile, last_tile = block_bounds(task, tasks, len(up.panels))
        for start in range(0, 0 if is_predicted else data_rows, BLOCK_ROWS):
            rows = min(BLOCK_ROWS, data_rows - start)
            fields = np.empty((rows, WIDTH), np.float32)
            lists = empty_lists(rows, input_tiles)
            list_active(batch.inputs, start, lists)
            for tile in range(first_tile, last_tile):
                compute_fields(up, tile, lists, fields)
                for row in range(rows):
                    store(batch.errors, (tile, (start + row) * WIDTH), sigmoid(load(fields, (row,))))
        for tile in range(first_tile, last_tile):
            _finish_errors(batch, targets, negatives, data_rows, tile)
        first_input_tile, last_input_tile = block_bounds(task, tasks, input_tiles)
        for tile in range(first_input_tile, last_input_tile):
            _average_inputs(batch, data_rows, tile)


@intrinsic
def _gather_bit(_: Any, words: Any, index: Any, bit: Any) -> Any:
    """Return the word made of bit `bit` of each of the 32 words from `words[index]` on."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = builder.load(address(context, builder, signature, values, INTEGERS), align=4)
        mask = broadcast(builder, builder.shl(INT32(1), values[2]), WIDTH)
        return builder.bitcast(builder.icmp_unsigned("!=", builder.and_(vector, mask), INTEGERS(None)), INT32)

    return types.uint32(words, index, types.uint32), generate


@allocating
def list_rows_by_unit(inputs: Words, first_tile: int, last_tile: int) -> Lists:
    """Return, for each unit of these tiles, the rows in which it is on."""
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


@inline
def task_count(batch: Batch, threads: int) -> int:
    """Return into how many rectangles of tiles the weights are cut."""
    return min(threads, len(batch.errors)) * -(-batch.inputs.shape[1] // _LISTED_TILES)


@inline
def task_bounds(batch: Batch, threads: int, task: int) -> tuple[int, int, int, int]:
    """Return where the output tiles of one rectangle start and stop, and then its input tiles."""
    input_blocks = -(-batch.inputs.shape[1] // _LISTED_TILES)
    output_block, input_block = divmod(np.int64(task), input_blocks)
    first_output, last_output = block_bounds(output_block, min(threads, len(batch.errors)), len(batch.errors))
    first_input, last_input = block_bounds(input_block, input_blocks, batch.inputs.shape[1])
    return first_output, last_output, first_input, last_input


@inline
def sum_block(
    batch: Batch,
    lists: Lists,
    listed_tile: int,
    output_tile: int,
    fetched: tuple[Floats, Floats],
    at: int,
    sums: Floats,
) -> None:
    """Write a block of errorsᵀ inputs to `sums[0]`, with a row for each output. `sums[1]` is overwritten.

    Meanwhile that block of two matrices, which starts at their input `at`, is fetched for the caller's next pass.
    """
    for lane in range(WIDTH):
        prefetch(fetched[0], (output_tile * WIDTH + lane, at))
        claim(fetched[1], (output_tile * WIDTH + lane, at))
        store(sums, (1, lane * WIDTH), sum_rows(batch.errors, output_tile, lists, listed_tile * WIDTH + lane))
    transpose_block(sums, (1, 0), sums, (0, 0))


@threaded
def weight_gradient(threads: int, batch: Batch, weight: Floats, weight_decay: float, gradient: Floats) -> None:
    """Write errorsᵀ inputs + `weight_decay` · `weight` to `gradient`, of shape (outputs, inputs)."""
    outputs, inputs = gradient.shape
    for task in prange(task_count(batch, threads)):
        first_output, last_output, first_input, last_input = task_bounds(batch, threads, task)
        # Making its own lists costs a thread less than reading them from another core's cache.
        lists = list_rows_by_unit(batch.inputs, first_input, last_input)
        sums = np.empty((2, BLOCK), np.float32)
        fetched = (weight if weight_decay else gradient, gradient)
        for output_tile in range(first_output, last_output):
            for input_tile in range(first_input, last_input):
                at = input_tile * WIDTH
                sum_block(batch, lists, input_tile - first_input, output_tile, fetched, at, sums)
                for output in range(output_tile * WIDTH, min((output_tile + 1) * WIDTH, outputs)):
                    row = load(sums, (0, output % WIDTH * WIDTH))
                    if weight_decay:
                        row = row + weight_decay * load_up_to(weight, (output, at), inputs - at)
                    store_up_to(gradient, (output, at), inputs - at, row)
