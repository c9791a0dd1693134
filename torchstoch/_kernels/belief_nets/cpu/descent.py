"""The step of `optim.DampedAdam`, in two passes over a gradient in the weight's own layout, (outputs, inputs)."""

from typing import NamedTuple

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
    load,
    load_up_to,
    store,
    store_up_to,
    total,
    where_less,
)
from ...simd.team import LEADER, Team, share, teamed
from ..interface import RuleState, Step, check_in_place
from .layout import tile_count, zeros
from .packed import as_array
from .sparse import Floats

_LEAST_SQUARE = 1e-30  # `inverse_sqrt` takes no subnormal numbers.
_NEGLIGIBLE = 1e-12  # The offset of a unit that stays off would decay into slow subnormal floats.


class _Matrix(NamedTuple):
    """The weights, with their mean squared gradients and the point toward which they decay.

    Attributes:
        along: Scratch for the outputs' axes times the direction, in a part for each tile of outputs.
    """

    weight: Floats
    squares: Floats
    anchor: Floats
    along: Floats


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


@teamed
def _find_direction(team: Team, sums: Sums, matrix: _Matrix, inputs: _Side, outputs: _Side, step: Step) -> None:
    """Center and normalise the gradient in place, cut it along the inputs' axes, and project it on the outputs'."""
    if team.member == LEADER:
        for side, means in ((inputs, sums.input_means), (outputs, sums.output_means)):
            _move_offset(side, means, step)
    height, width = matrix.weight.shape
    input_axes = _axes_in_use(inputs)
    output_axes = _axes_in_use(outputs)
    for tile in share(team, len(matrix.along)):
        rows = range(tile * WIDTH, min((tile + 1) * WIDTH, height))
        for row in rows:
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
            _cut(sums.weight, row, inputs, input_axes)
        for at in range(0, width, WIDTH):
            for axis in range(0, output_axes, 2):
                first = full(0)
                second = full(0)
                for row in rows:
                    direction = load_up_to(sums.weight, (row, at), width - at)
                    first += outputs.axes[axis, row] * direction
                    second += outputs.axes[axis + 1, row] * direction
                store(matrix.along, (tile, axis, at), first)
                store(matrix.along, (tile, axis + 1, at), second)
    if team.member == LEADER:
        for axis in range(output_axes):
            for at in range(0, width, WIDTH):
                along = full(0)
                for tile in range(len(matrix.along)):
                    along += load(matrix.along, (tile, axis, at))
                store(matrix.along, (0, axis, at), along * outputs.cuts[axis])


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


@teamed
def _take_step(team: Team, sums: Sums, matrix: _Matrix, inputs: _Side, outputs: _Side, step: Step) -> None:
    """Cut the direction along the outputs' axes, and move the weights and the biases."""
    height, width = matrix.weight.shape
    output_axes = _axes_in_use(outputs)
    rate = -step.lr * inputs.scale[0] * outputs.scale[0]
    for tile in share(team, len(matrix.along)):
        for at in range(0, width, WIDTH):
            store(inputs.shifts, (tile, at), full(0))
        for row in range(tile * WIDTH, min((tile + 1) * WIDTH, height)):
            output_offset = outputs.offset[row]
            shift = full(0)
            for at in range(0, width, WIDTH):
                count = width - at
                change = load_up_to(sums.weight, (row, at), count)
                for axis in range(output_axes):
                    change -= outputs.axes[axis, row] * load(matrix.along, (0, axis, at))
                change *= rate
                store_up_to(matrix.weight, (row, at), count, load_up_to(matrix.weight, (row, at), count) + change)
                store(inputs.shifts, (tile, at), load(inputs.shifts, (tile, at)) + output_offset * change)
                shift += change * load_up_to(inputs.offset, (at,), count)
            outputs.shifts[0, row] = total(shift)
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
        self.arrays = (
            _Matrix(as_array(weights.weight), as_array(state.squares.weight), as_array(state.anchor), along),
            _side(weights.input_bias, state.squares.input_bias, state.offsets.inputs, state.inputs, output_tiles),
            _side(weights.bias, state.squares.bias, state.offsets.outputs, state.outputs, 1),
        )

    def step(self, sums: Sums, step: Step) -> None:
        """Take a step along the gradient in `sums`, whose matrix is overwritten."""
        _find_direction(sums, *self.arrays, step)
        _take_step(sums, *self.arrays, step)


def _side(bias: Tensor | None, squares: Tensor | None, offset: Tensor, damping: Damping, parts: int) -> _Side:
    padded = tile_count(len(offset)) * WIDTH
    vectors = (zeros(0) if each is None else as_array(each) for each in (bias, squares, offset))
    return _Side._make([*vectors, *map(as_array, damping), zeros(1, padded), zeros(parts, padded)])
