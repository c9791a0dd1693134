"""The step of `optim.CenteredAdam`, fused with the gradient and the rounding in one pass over the weights."""

from typing import NamedTuple

import numpy as np
from numba import prange

from ...simd.compiler import inline, threaded
from ...simd.lanes import WIDTH, Lanes, absolute, full, largest, load, sqrt, store, total, where_less
from ..interface import Step
from .gradients import Batch, list_rows_by_unit, sum_block, task_bounds, task_count
from .packing import BLOCK, Copies, copy_row, finish_block, larger_size, load_up_to, store_up_to
from .sparse import Floats, Panels

_NEGLIGIBLE = 1e-12  # The offset of a unit that stays off would decay into slow subnormal floats.


class Matrix(NamedTuple):
    """The weights and their mean squared gradients, of shape (outputs, inputs).

    Unless `products` is empty, it holds errorsᵀ inputs already, as it must when processes have averaged it.
    """

    weight: Floats
    squares: Floats
    products: Floats


class Side(NamedTuple):
    """What belongs to a layer's inputs, or to its outputs.

    Attributes:
        bias: The biases, which a directed layer's inputs lack.
        squares: Their mean squared gradients.
        offset: The running mean of the activities.
        padded_bias: The copy of `bias` that the kernels sample with.
        center: Scratch for a padded copy of `offset`.
        shifts: Scratch for the change of the weights times the other side's offset, with a row for each of its tiles.
    """

    bias: Floats
    squares: Floats
    offset: Floats
    padded_bias: Floats
    center: Floats
    shifts: Floats


@inline
def _normalised(gradient: Lanes, square: Lanes, step: Step) -> tuple[Lanes, Lanes]:
    """Return the change of a parameter, and its new mean square."""
    square = square * (1 - step.square_weight) + step.square_weight * (gradient * gradient + step.eps**2)
    return -step.lr * gradient / sqrt(square), square


@inline
def _move_offset(side: Side, means: Floats, step: Step) -> None:
    for at in range(0, len(side.offset), WIDTH):
        old = load_up_to(side.offset, (at,), len(side.offset) - at)
        new = old + step.offset_weight * (load(means, (at,)) - old)
        new = where_less(absolute(new), _NEGLIGIBLE, 0, new)
        store_up_to(side.offset, (at,), len(side.offset) - at, new)
        store(side.center, (at,), new)


@inline
def _descend_bias(side: Side, gradient: Floats, step: Step) -> None:
    """Step the centered bias. The stored one is not centered, so it also takes up the shifts."""
    for at in range(0, len(side.bias), WIDTH):
        count = len(side.bias) - at
        change, square = _normalised(load(gradient, (at,)), load_up_to(side.squares, (at,), count), step)
        for part in range(len(side.shifts)):
            change -= load(side.shifts, (part, at))
        bias = load_up_to(side.bias, (at,), count) + change
        store_up_to(side.squares, (at,), count, square)
        store_up_to(side.bias, (at,), count, bias)
        store_up_to(side.padded_bias, (at,), count, bias)


@inline
def _descend_block(
    batch: Batch,
    matrix: Matrix,
    sides: tuple[Side, Side],
    copies: Copies,
    scratch: tuple[Floats, Panels],
    tiles: tuple[int, int],
    step: Step,
) -> float:
    """Update the block of weights whose uncentered gradient is in the scratch, and return its largest new one."""
    inputs, outputs = sides
    sums, spare = scratch
    output_tile, input_tile = tiles
    at = input_tile * WIDTH
    count = matrix.weight.shape[1] - at
    input_center = load(inputs.center, (at,))
    input_gradient = load(batch.input_gradient, (at,))
    input_shift = full(0)
    peak = full(0)
    for output in range(output_tile * WIDTH, min((output_tile + 1) * WIDTH, len(matrix.weight))):
        weight = load_up_to(matrix.weight, (output, at), count)
        gradient = load(sums, (0, output % WIDTH * WIDTH)) + step.weight_decay * weight
        gradient = gradient - batch.output_gradient[output] * input_center - outputs.center[output] * input_gradient
        change, square = _normalised(gradient, load_up_to(matrix.squares, (output, at), count), step)
        weight = weight + change
        store_up_to(matrix.squares, (output, at), count, square)
        store_up_to(matrix.weight, (output, at), count, weight)
        copy_row(copies, spare, output, input_tile, weight)
        input_shift = input_shift + outputs.center[output] * change
        outputs.shifts[input_tile, output] = total(input_center * change)
        peak = larger_size(peak, weight)
    finish_block(copies, spare, output_tile, input_tile)
    store(inputs.shifts, (output_tile, at), input_shift)
    return largest(peak)


@inline
def _read_block(products: Floats, output_tile: int, at: int, sums: Floats) -> None:
    for output in range(output_tile * WIDTH, min((output_tile + 1) * WIDTH, len(products))):
        store(sums, (0, output % WIDTH * WIDTH), load_up_to(products, (output, at), products.shape[1] - at))


@threaded
def descend(
    threads: int, batch: Batch, matrix: Matrix, inputs: Side, outputs: Side, copies: Copies, step: Step
) -> float:
    """Move the offsets, update the weights and biases with their copies, and return the size of the largest weight."""
    _move_offset(inputs, batch.input_means, step)
    _move_offset(outputs, batch.output_means, step)
    peaks = np.zeros(task_count(batch, threads), np.float32)
    for task in prange(len(peaks)):
        first_output, last_output, first_input, last_input = task_bounds(batch, threads, task)
        lists = list_rows_by_unit(batch.inputs, first_input, last_input)
        sums = np.empty((2, BLOCK), np.float32)
        spare = np.zeros(BLOCK, np.int16)
        for output_tile in range(first_output, last_output):
            for input_tile in range(first_input, last_input):
                at = input_tile * WIDTH
                if len(matrix.products):
                    _read_block(matrix.products, output_tile, at, sums)
                else:
                    fetched = (matrix.weight, matrix.squares)
                    sum_block(batch, lists, input_tile - first_input, output_tile, fetched, at, sums)
                tiles = (output_tile, input_tile)
                peak = _descend_block(batch, matrix, (inputs, outputs), copies, (sums, spare), tiles, step)
                peaks[task] = max(peaks[task], peak)
    _descend_bias(outputs, batch.output_gradient, step)
    _descend_bias(inputs, batch.input_gradient, step)
    return peaks.max()
