"""The step of `optim.DampedAdam`, in two passes over a gradient in the weight's own layout, (outputs, inputs).

Damping takes a matrix of low rank from the normalised gradient D. With A and B the axes of the inputs and of the
outputs, and a and b their cuts, that matrix is (D Aᵀ a) A + Bᵀ (b B D (I − Aᵀ a A)). The first pass finds D and those
factors. The second moves the weights, and writes their rounded copies while they are at hand.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...._damping import RANK, Damping
from ...._units import Weights
from ...simd.compiler import inline
from ...simd.lanes import (
    WIDTH,
    Lanes,
    absolute,
    full,
    inverse_sqrt,
    largest,
    load,
    load_up_to,
    prefetch,
    store,
    store_up_to,
    total,
    where_less,
)
from ...simd.team import LEADER, Team, share, teamed
from ..interface import RuleState, Step, check_in_place
from .layout import tile_count, zeros
from .packed import as_array
from .packing import NO_COPIES, Copies, finish_block, larger_size, new_block
from .rounded import store_in_panel
from .sparse import Floats

_LEAST_SQUARE = 1e-30  # `inverse_sqrt` takes no subnormal numbers.
_NEGLIGIBLE = 1e-12  # The offset of a unit that stays off would decay into slow subnormal floats.


class _Matrix(NamedTuple):
    """The weights, with their mean squared gradients and the point toward which they decay.

    Attributes:
        along: Scratch for the outputs' axes times the direction, in a part for each tile of outputs.
        left: Scratch for one factor of what damping takes away, with a row for each output.
        right: That for the other, with a column for each input.
        peaks: The size of the largest new weight in each tile of outputs.
    """

    weight: Floats
    squares: Floats
    anchor: Floats
    along: Floats
    left: Floats
    right: Floats
    peaks: Floats


class _Side(NamedTuple):
    """What belongs to a layer's inputs, or to its outputs. `axes`, `cuts` and `scale` are its `Damping`.

    Attributes:
        bias: The biases, which a directed layer's inputs lack.
        squares: Their mean squared gradients.
        offset: The running mean of the activities.
        direction: Scratch for the step of the biases, in one row.
        shifts: Scratch for the change of the weights times the other side's offset, in parts that add up.
    """

    bias: Floats
    squares: Floats
    offset: Floats
    axes: Floats
    cuts: Floats
    scale: Floats
    direction: Floats
    shifts: Floats


class Sums(NamedTuple):
    """A batch's gradient, without the penalty, and its mean activities. The vectors may be padded."""

    weight: Floats
    input_gradient: Floats
    output_gradient: Floats
    input_means: Floats
    output_means: Floats


@inline
def _normalised(gradient: Lanes, square: Lanes, step: Step) -> tuple[Lanes, Lanes]:
    """Return the gradient over the root of its new mean square, and that mean."""
    latest = gradient * gradient + max(step.eps * step.eps, _LEAST_SQUARE)
    square = square * (1 - step.square_weight) + latest * step.square_weight
    return gradient * inverse_sqrt(square), square


@inline
def _axes_in_use(side: _Side) -> int:
    """Return an even number, since two axes at a time keep the processor's adders busy."""
    count = RANK
    while count and side.cuts[count - 1] == 0 and side.cuts[count - 2] == 0:
        count -= 2
    return count


@inline
def _cut(rows: Floats, row: int, side: _Side, axes: int) -> None:
    """Multiply one row by the side's damping, without its scale. The axes are orthogonal, so pairs can go in turn."""
    width = len(side.offset)
    for axis in range(0, axes, 2):
        first = full(0)
        second = full(0)
        for at in range(0, width, WIDTH):
            values = load_up_to(rows, (row, at), width - at)
            first += values * load_up_to(side.axes, (axis, at), width - at)
            second += values * load_up_to(side.axes, (axis + 1, at), width - at)
        first_cut = total(first) * side.cuts[axis]
        second_cut = total(second) * side.cuts[axis + 1]
        for at in range(0, width, WIDTH):
            values = load_up_to(rows, (row, at), width - at) - first_cut * load_up_to(side.axes, (axis, at), width - at)
            values -= second_cut * load_up_to(side.axes, (axis + 1, at), width - at)
            store_up_to(rows, (row, at), width - at, values)


@inline
def _move_offset(side: _Side, means: Floats, step: Step) -> None:
    for at in range(0, len(side.offset), WIDTH):
        count = len(side.offset) - at
        old = load_up_to(side.offset, (at,), count)
        new = old + step.offset_weight * (load_up_to(means, (at,), count) - old)
        store_up_to(side.offset, (at,), count, where_less(absolute(new), _NEGLIGIBLE, 0, new))


@inline
def _normalise_row(sums: Sums, matrix: _Matrix, inputs: _Side, outputs: _Side, row: int, step: Step) -> None:
    width = len(inputs.offset)
    output_gradient = sums.output_gradient[row]
    output_offset = outputs.offset[row]
    for at in range(0, width, WIDTH):
        index = (row, at)
        count = width - at
        penalised = load_up_to(matrix.weight, index, count) - load_up_to(matrix.anchor, index, count)
        gradient = load_up_to(sums.weight, index, count) + step.weight_decay * penalised
        gradient -= output_gradient * load_up_to(inputs.offset, (at,), count)
        gradient -= output_offset * load_up_to(sums.input_gradient, (at,), count)
        direction, square = _normalised(gradient, load_up_to(matrix.squares, index, count), step)
        store_up_to(matrix.squares, index, count, square)
        store_up_to(sums.weight, index, count, direction)


@inline
def _project_rows(directions: Floats, matrix: _Matrix, cuts: Floats, upper: int, axes: int) -> None:
    """Write two rows of D Aᵀ a, which share each reading of the axes."""
    height, width = directions.shape
    lower = min(upper + 1, height - 1)
    for axis in range(0, axes, 2):
        upper_first = upper_second = lower_first = lower_second = full(0)
        for at in range(0, width, WIDTH):
            first = load(matrix.right, (axis, at))
            second = load(matrix.right, (axis + 1, at))
            direction = load_up_to(directions, (upper, at), width - at)
            upper_first += direction * first
            upper_second += direction * second
            direction = load_up_to(directions, (lower, at), width - at)
            lower_first += direction * first
            lower_second += direction * second
        matrix.left[upper, axis] = total(upper_first) * cuts[axis]
        matrix.left[upper, axis + 1] = total(upper_second) * cuts[axis + 1]
        matrix.left[lower, axis] = total(lower_first) * cuts[axis]
        matrix.left[lower, axis + 1] = total(lower_second) * cuts[axis + 1]


@inline
def _project_tile(directions: Floats, matrix: _Matrix, tile: int, outputs: _Side, axes: int) -> None:
    """Write one tile's part of B D."""
    height, width = directions.shape
    for at in range(0, width, WIDTH):
        for axis in range(0, axes, 4):
            first = second = third = fourth = full(0)
            # Unsigned indices spare Numba's test for negative ones.
            for row in range(np.uint64(tile * WIDTH), np.uint64(min((tile + 1) * WIDTH, height))):
                direction = load_up_to(directions, (row, at), width - at)
                first += outputs.axes[axis, row] * direction
                second += outputs.axes[axis + 1, row] * direction
                third += outputs.axes[axis + 2, row] * direction
                fourth += outputs.axes[axis + 3, row] * direction
            store(matrix.along, (tile, axis, at), first)
            store(matrix.along, (tile, axis + 1, at), second)
            store(matrix.along, (tile, axis + 2, at), third)
            store(matrix.along, (tile, axis + 3, at), fourth)


@teamed
def _find_direction(team: Team, sums: Sums, matrix: _Matrix, inputs: _Side, outputs: _Side, step: Step) -> None:
    """Center and normalise the gradient in place, and find the factors of what damping takes from it."""
    height, width = matrix.weight.shape
    input_axes = _axes_in_use(inputs)
    output_axes = _axes_in_use(outputs)
    if team.member == LEADER:
        for side, means in ((inputs, sums.input_means), (outputs, sums.output_means)):
            _move_offset(side, means, step)
        for axis in range(input_axes):
            for at in range(0, width, WIDTH):
                store(matrix.right, (axis, at), load_up_to(inputs.axes, (axis, at), width - at))
    for tile in share(team, len(matrix.along)):
        for row in range(tile * WIDTH, min((tile + 1) * WIDTH, height)):
            _normalise_row(sums, matrix, inputs, outputs, row, step)
            for axis in range(output_axes):
                matrix.left[row, input_axes + axis] = outputs.axes[axis, row]
        for row in range(tile * WIDTH, min((tile + 1) * WIDTH, height), 2):
            _project_rows(sums.weight, matrix, inputs.cuts, row, input_axes)
        _project_tile(sums.weight, matrix, tile, outputs, output_axes)
    if team.member == LEADER:
        for axis in range(output_axes):
            for at in range(0, width, WIDTH):
                along = full(0)
                for tile in range(len(matrix.along)):
                    along += load(matrix.along, (tile, axis, at))
                store(matrix.right, (input_axes + axis, at), along * outputs.cuts[axis])
            _cut(matrix.right, input_axes + axis, inputs, input_axes)


@inline
def _step_bias(side: _Side, gradient: Floats, step: Step) -> None:
    """Step the centered bias. The stored one is not centered, so it also takes up the shifts."""
    for at in range(0, len(side.bias), WIDTH):
        count = len(side.bias) - at
        slope = load_up_to(gradient, (at,), count)
        direction, square = _normalised(slope, load_up_to(side.squares, (at,), count), step)
        store_up_to(side.squares, (at,), count, square)
        store(side.direction, (0, at), direction)
    _cut(side.direction, 0, side, _axes_in_use(side))
    for at in range(0, len(side.bias), WIDTH):
        count = len(side.bias) - at
        change = load(side.direction, (0, at)) * (-step.lr * side.scale[0])
        for part in range(len(side.shifts)):
            change -= load(side.shifts, (part, at))
        store_up_to(side.bias, (at,), count, load_up_to(side.bias, (at,), count) + change)


@inline
def _write_cuts(matrix: _Matrix, rank: int, tile: int, at: int, cuts: Floats) -> None:
    """Write one block of the product of the two factors. Two rows share each reading of the right one."""
    for lane in range(0, min(WIDTH, len(matrix.weight) - tile * WIDTH), 2):
        row = np.uint64(tile * WIDTH + lane)
        first = full(0)
        second = full(0)
        for index in range(np.uint64(rank)):
            factor = load(matrix.right, (index, at))
            first += matrix.left[row, index] * factor
            second += matrix.left[row + np.uint64(1), index] * factor
        store(cuts, (0, lane * WIDTH), first)
        store(cuts, (0, (lane + 1) * WIDTH), second)


@teamed
def _take_step(
    team: Team, sums: Sums, matrix: _Matrix, inputs: _Side, outputs: _Side, step: Step, copies: Copies
) -> None:
    """Move the weights and the biases along the damped direction, and write the weights to any `copies`."""
    height, width = matrix.weight.shape
    rank = _axes_in_use(inputs) + _axes_in_use(outputs)
    rate = -step.lr * inputs.scale[0] * outputs.scale[0]
    for tile in share(team, len(matrix.along)):
        lanes = min(WIDTH, height - tile * WIDTH)
        cuts = new_block(matrix.weight)
        shifts = new_block(matrix.weight)
        block = new_block(copies.up)
        peak = full(0)
        for at in range(0, width, WIDTH):
            count = width - at
            _write_cuts(matrix, rank, tile, at, cuts)
            input_offset = load_up_to(inputs.offset, (at,), count)
            input_shift = full(0)
            for lane in range(lanes):
                row = tile * WIDTH + lane
                place = (0, lane * WIDTH)
                prefetch(sums.weight, (row, at + WIDTH))
                prefetch(matrix.weight, (row, at + WIDTH))
                change = rate * (load_up_to(sums.weight, (row, at), count) - load(cuts, place))
                weight = load_up_to(matrix.weight, (row, at), count) + change
                store_up_to(matrix.weight, (row, at), count, weight)
                input_shift += outputs.offset[row] * change
                store(shifts, place, load(shifts, place) + change * input_offset)
                store_in_panel(block, place, weight * (1 / copies.scale))
                peak = larger_size(peak, weight)
            store(inputs.shifts, (tile, at), input_shift)
            if len(copies.up):
                finish_block(copies, block, tile, at // WIDTH)
        for lane in range(lanes):
            outputs.shifts[0, tile * WIDTH + lane] = total(load(shifts, (0, lane * WIDTH)))
        matrix.peaks[tile] = largest(peak)
    if team.member == LEADER:
        for side, gradient in ((inputs, sums.input_gradient), (outputs, sums.output_gradient)):
            _step_bias(side, gradient, step)


class CompiledRule:
    """Steps one layer's `weights` and the rule's `state` in place. It keeps them as arrays, with its scratch."""

    def __init__(self, weights: Weights, state: RuleState) -> None:
        check_in_place(weights, state, torch.device("cpu"))
        self.weights = weights
        self.state = state
        output_tiles, input_tiles = map(tile_count, weights.weight.shape)
        along = zeros(output_tiles, RANK, input_tiles * WIDTH)
        factors = (zeros(output_tiles * WIDTH, 2 * RANK), zeros(2 * RANK, input_tiles * WIDTH))
        matrices = map(as_array, (weights.weight, state.squares.weight, state.anchor))
        self.arrays = (
            _Matrix._make([*matrices, along, *factors, zeros(output_tiles)]),
            _side(weights.input_bias, state.squares.input_bias, state.offsets.inputs, state.inputs, output_tiles),
            _side(weights.bias, state.squares.bias, state.offsets.outputs, state.outputs, 1),
        )

    def step(self, sums: Sums, step: Step, copies: Copies = NO_COPIES) -> float:
        """Take a step along the gradient in `sums`, whose matrix is overwritten. Return the largest weight's size."""
        _find_direction(sums, *self.arrays, step)
        _take_step(sums, *self.arrays, step, copies)
        return float(self.arrays[0].peaks.max())


def _side(bias: Tensor | None, squares: Tensor | None, offset: Tensor, damping: Damping, parts: int) -> _Side:
    padded = tile_count(len(offset)) * WIDTH
    vectors = (zeros(0) if each is None else as_array(each) for each in (bias, squares, offset))
    return _Side._make([*vectors, *map(as_array, damping), zeros(1, padded), zeros(parts, padded)])
