"""The step of `optim.CenteredAdam`, fused with the gradient and the rounding in one pass over the weights."""

from typing import NamedTuple

from ...simd.compiler import inline
from ...simd.lanes import (
    WIDTH,
    Lanes,
    absolute,
    claim,
    full,
    inverse_sqrt,
    largest,
    load,
    load_up_to,
    prefetch,
    store,
    store_up_to,
    where_less,
)
from ...simd.team import LEADER, Team, share, teamed
from ..interface import Step
from .gradients import STRIP_TILES, Batch, list_rows_by_unit, strip_at
from .packing import BLOCK, Copies, finish_block, larger_size, new_block, transpose_block
from .rounded import store_in_panel
from .sparse import Floats, Panels, empty_lists, sum_rows

_LEAST_SQUARE = 1e-30  # `inverse_sqrt` takes no subnormal numbers.
_NEGLIGIBLE = 1e-12  # The offset of a unit that stays off would decay into slow subnormal floats.


class Matrix(NamedTuple):
    """The weights and their mean squared gradients, of shape (outputs, inputs).

    Unless `products` is empty, it holds errorsᵀ inputs already, as it must when processes have averaged it.
    `peaks` is scratch, with a vector for each strip.
    """

    weight: Floats
    squares: Floats
    products: Floats
    peaks: Floats


class Side(NamedTuple):
    """What belongs to a layer's inputs, or to its outputs.

    Attributes:
        bias: The biases, which a directed layer's inputs lack.
        squares: Their mean squared gradients.
        offset: The running mean of the activities.
        padded_bias: The copy of `bias` that the kernels sample with.
        center: Scratch for a padded copy of `offset`.
        shifts: Scratch for the change of the weights times the other side's offset, in parts that strips add up.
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
    latest = gradient * gradient + max(step.eps * step.eps, _LEAST_SQUARE)
    square = square * (1 - step.square_weight) + latest * step.square_weight
    return gradient * -step.lr * inverse_sqrt(square), square


class _Place(NamedTuple):
    """The first output and input of a block, and the number of quanta in a weight of 1."""

    output: int
    input: int
    per_quantum: float


class _Scratch(NamedTuple):
    """Blocks of one thread, with a row for each output.

    Attributes:
        sums: The uncentered gradient, over the batch's `scale`.
        shifts: The sum over a strip of the changes of the weights times the inputs' offsets.
        rounded: The new weights, as the panels hold them.
    """

    sums: Floats
    shifts: Floats
    rounded: Panels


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
    batch: Batch, matrix: Matrix, sides: tuple[Side, Side], scratch: _Scratch, place: _Place, step: Step
) -> Lanes:
    """Update the block of weights whose gradient is in the scratch, and return the largest new size in each lane."""
    inputs, outputs = sides
    count = matrix.weight.shape[1] - place.input
    input_center = load(inputs.center, (place.input,))
    input_gradient = load(batch.input_gradient, (place.input,))
    input_shift = full(0)
    peak = full(0)
    for lane in range(min(WIDTH, len(matrix.weight) - place.output)):
        output = place.output + lane
        index = (output, place.input)
        row = (0, lane * WIDTH)
        output_center = outputs.center[output]
        weight = load_up_to(matrix.weight, index, count)
        gradient = load(scratch.sums, row) * batch.scale + step.weight_decay * weight
        gradient = gradient - batch.output_gradient[output] * input_center - output_center * input_gradient
        change, square = _normalised(gradient, load_up_to(matrix.squares, index, count), step)
        weight += change
        store_up_to(matrix.squares, index, count, square)
        store_up_to(matrix.weight, index, count, weight)
        store_in_panel(scratch.rounded, row, weight * place.per_quantum)
        store(scratch.shifts, row, load(scratch.shifts, row) + input_center * change)
        input_shift += output_center * change
        peak = larger_size(peak, weight)
    store(inputs.shifts, (place.output // WIDTH, place.input), input_shift)
    return peak


@teamed
def descend(team: Team, batch: Batch, matrix: Matrix, inputs: Side, outputs: Side, copies: Copies, step: Step) -> float:
    """Move the offsets, update the weights and biases with their copies, and return the size of the largest weight."""
    if team.member == LEADER:
        for side, means in ((inputs, batch.input_means), (outputs, batch.output_means)):
            _move_offset(side, means, step)
    output_tiles = len(batch.errors)
    width = matrix.weight.shape[1]
    lists = empty_lists(STRIP_TILES * WIDTH, -(-len(batch.inputs) // WIDTH))
    by_input = new_block(matrix.weight)
    sums = new_block(matrix.weight)
    blocks = share(team, batch.inputs.shape[1] * output_tiles)
    first_strip = strip_at(batch, blocks.start)
    for strip in range(first_strip, strip_at(batch, blocks.stop)):
        first_tile = strip // output_tiles * STRIP_TILES
        output_tile = strip % output_tiles
        output = output_tile * WIDTH
        if not len(matrix.products) and (output_tile == 0 or strip == first_strip):
            list_rows_by_unit(batch.inputs, first_tile, lists)
        scratch = _Scratch(sums, new_block(matrix.weight), new_block(copies.up))
        peak = full(0)
        for input_tile in range(first_tile, min(first_tile + STRIP_TILES, batch.inputs.shape[1])):
            at = input_tile * WIDTH
            if len(matrix.products):
                for lane in range(min(WIDTH, len(matrix.weight) - output)):
                    product = load_up_to(matrix.products, (output + lane, at), width - at)
                    store(sums, (0, lane * WIDTH), product * (1 / batch.scale))
            else:
                for lane in range(WIDTH):  # What the update will touch is fetched while the gradient is summed.
                    prefetch(matrix.weight, (output + lane, at))
                    prefetch(matrix.squares, (output + lane, at))
                    claim(copies.up, (output_tile, input_tile * BLOCK + lane * WIDTH))
                    if len(copies.down):
                        claim(copies.down, (input_tile, output_tile * BLOCK + lane * WIDTH))
                    unit = (input_tile - first_tile) * WIDTH + lane
                    store(by_input, (0, lane * WIDTH), sum_rows(batch.errors, output_tile, lists, unit))
                transpose_block(by_input, (0, 0), sums, (0, 0))
            place = _Place(output, at, 1 / copies.scale)
            peak = larger_size(peak, _descend_block(batch, matrix, (inputs, outputs), scratch, place, step))
            finish_block(copies, scratch.rounded, output_tile, input_tile)
        transpose_block(scratch.shifts, (0, 0), by_input, (0, 0))
        shift = full(0)
        for lane in range(WIDTH):
            shift += load(by_input, (0, lane * WIDTH))
        store(outputs.shifts, (strip // output_tiles, output), shift)
        store(matrix.peaks, (strip,), peak)
    peak = full(0)
    if team.member == LEADER:
        for side, gradient in ((inputs, batch.input_gradient), (outputs, batch.output_gradient)):
            _descend_bias(side, gradient, step)
        for strip in range(len(matrix.peaks)):
            peak = larger_size(peak, load(matrix.peaks, (strip,)))
    return largest(peak)
