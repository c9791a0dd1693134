"""Kernels for the gradient of a layer's weights, errorsᵀ inputs, which is summed over the rows where an input is on."""

from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from ...simd.compiler import allocating, inline
from ...simd.lanes import (
    INT32,
    INTEGERS,
    WIDTH,
    address,
    broadcast,
    claim,
    from_bits,
    full,
    load,
    load_up_to,
    prefetch,
    store,
    store_up_to,
)
from ...simd.logistic import sigmoid
from ...simd.team import Team, share, teamed
from .packing import new_block, transpose_block
from .rounded import store_in_panel
from .sparse import (
    BLOCK_ROWS,
    Floats,
    Lists,
    Panels,
    Projection,
    Words,
    compute_fields,
    empty_lists,
    empty_vectors,
    list_active,
    sum_rows,
)

STRIP_TILES = 4
"""The gradient is summed in strips of so many input tiles, whose lists stay in cache."""


class Batch(NamedTuple):
    """What a gradient is summed from. All vectors are padded.

    Attributes:
        inputs: The rows of data, followed for an RBM by those of its chains.
        predictions: As panels, the probabilities of the outputs for the rows of data, with room for all rows.
        errors: As panels, the derivative of the loss by each row's fields, over `scale`.
        scale: The value of 1 in `errors`.
        input_means: The mean of the inputs over the rows of data.
        output_means: The same for an RBM's hidden probabilities.
        input_gradient: The gradient of an RBM's visible biases.
        output_gradient: That of the outputs' biases.
    """

    inputs: Words
    predictions: Floats
    errors: Panels
    scale: float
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
def _write_errors(batch: Batch, targets: Words, negatives: Floats, data_rows: int, tile: int) -> None:
    """Each row's rounding error is carried to the next, so that small probabilities add up to what they should."""
    chains = len(batch.inputs) - data_rows
    data_weight = 1 / (data_rows * batch.scale)
    chain_weight = 1 / (max(chains, 1) * batch.scale)
    probability_sum = full(0)
    error_sum = full(0)
    carry = full(0)
    for row in range(len(batch.inputs)):
        if row >= data_rows:
            error = load(negatives, (tile, negatives.shape[1] - (len(batch.inputs) - row) * WIDTH)) * chain_weight
        elif chains:
            probability = load(batch.predictions, (tile, row * WIDTH))
            probability_sum += probability
            error = probability * -data_weight
        else:
            error = (load(batch.predictions, (tile, row * WIDTH)) - from_bits(targets[row, tile])) * data_weight
        error += carry
        written = store_in_panel(batch.errors, (tile, row * WIDTH), error)
        carry = error - written
        error_sum += written
    store(batch.output_means, (tile * WIDTH,), probability_sum / data_rows)
    store(batch.output_gradient, (tile * WIDTH,), error_sum * batch.scale)


@teamed
def compare(
    team: Team, up: Projection, targets: Words, negatives: Floats, data_rows: int, is_predicted: bool, batch: Batch
) -> None:
    """Fill in all of `batch` but its inputs.

    A directed layer's predictions are compared with `targets`, and an RBM's hidden probabilities with `negatives`,
    which are panels that end in those of its chains. The other argument is empty. Unless the batch `is_predicted`
    already, the probabilities are taken to be sigmoids.
    """
    input_tiles = batch.inputs.shape[1]
    output_tiles = len(up.panels)
    for part in share(team, team.size):
        tiles = range(part * output_tiles // team.size, (part + 1) * output_tiles // team.size)
        for start in range(0, 0 if is_predicted or tiles.start == tiles.stop else data_rows, BLOCK_ROWS):
            rows = min(BLOCK_ROWS, data_rows - start)
            fields = empty_vectors(rows)
            lists = empty_lists(rows, input_tiles)
            list_active(batch.inputs, start, lists)
            for tile in tiles:
                compute_fields(up, tile, lists, fields)
                for row in range(rows):
                    store(batch.predictions, (tile, (start + row) * WIDTH), sigmoid(load(fields, (row,))))
        for tile in tiles:
            _write_errors(batch, targets, negatives, data_rows, tile)
        for tile in range(part * input_tiles // team.size, (part + 1) * input_tiles // team.size):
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
def list_rows_by_unit(inputs: Words, first_tile: int, lists: Lists) -> None:
    """Fill `lists` with the rows in which each unit is on, for the tiles of the strips that start at this one."""
    tiles = min(STRIP_TILES, inputs.shape[1] - first_tile)
    row_tiles = -(-len(inputs) // WIDTH)
    column = np.empty((1, row_tiles * WIDTH), np.uint32)
    by_unit = np.empty((tiles * WIDTH, row_tiles), np.uint32)
    for tile in range(tiles):
        for row in range(row_tiles * WIDTH):
            column[0, row] = inputs[row, first_tile + tile] if row < len(inputs) else 0
        for row_tile in range(row_tiles):
            for bit in range(WIDTH):
                by_unit[tile * WIDTH + bit, row_tile] = _gather_bit(column, (0, row_tile * WIDTH), bit)
    list_active(by_unit, np.int64(0), lists[: len(by_unit)])


@inline
def _sum_block(batch: Batch, output_tile: int, lists: Lists, listed_tile: int, by_input: Floats, sums: Floats) -> None:
    """Write one block of errorsᵀ inputs to `sums`, with a row for each output. `by_input` is scratch."""
    for lane in range(WIDTH):
        store(by_input, (0, lane * WIDTH), sum_rows(batch.errors, output_tile, lists, listed_tile * WIDTH + lane))
    transpose_block(by_input, (0, 0), sums, (0, 0))


@teamed
def weight_gradient(team: Team, batch: Batch, weight: Floats, weight_decay: float, gradient: Floats) -> None:
    """Write errorsᵀ inputs + `weight_decay` · `weight` to `gradient`, of shape (outputs, inputs).

    Threads share the outputs, as in `compare` and in the step, so that each finds its numbers in its own cache.
    """
    outputs, inputs = gradient.shape
    input_tiles = batch.inputs.shape[1]
    lists = empty_lists(STRIP_TILES * WIDTH, -(-len(batch.inputs) // WIDTH))
    by_input = new_block(weight)
    sums = new_block(weight)
    output_tiles = share(team, len(batch.errors))
    for first_tile in range(0, input_tiles if output_tiles.start < output_tiles.stop else 0, STRIP_TILES):
        list_rows_by_unit(batch.inputs, first_tile, lists)
        for output_tile in output_tiles:
            for listed_tile in range(min(STRIP_TILES, input_tiles - first_tile)):
                at = (first_tile + listed_tile) * WIDTH
                for row in range(output_tile * WIDTH, (output_tile + 1) * WIDTH):
                    if weight_decay:
                        prefetch(weight, (row, at))
                    claim(gradient, (row, at))
                _sum_block(batch, output_tile, lists, listed_tile, by_input, sums)
                for lane in range(min(WIDTH, outputs - output_tile * WIDTH)):
                    index = (output_tile * WIDTH + lane, at)
                    slope = load(sums, (0, lane * WIDTH)) * batch.scale
                    if weight_decay:
                        slope += weight_decay * load_up_to(weight, index, inputs - at)
                    store_up_to(gradient, index, inputs - at, slope)
