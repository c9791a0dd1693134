"""Kernels for the gradient and the fused step. They read the `Step` from memory, so that a replay sees a new one.

Both learners contrast two phases, each a table of inputs and one of outputs. With Δ for the mean over the model's
phase less that over the data's, and μ and λ the offsets, the centered gradient is
Δ(output inputᵀ) − λ Δ(input)ᵀ − Δ(output) μᵀ.
"""

from typing import Any

import triton
import triton.language as tl

from ...._damping import RANK
from .tiles import Block, Pointer, padded, read, read_padded, span, write, write_padded

_LR, _SQUARE_WEIGHT, _OFFSET_WEIGHT, _WEIGHT_DECAY, _EPS = map(tl.constexpr, range(5))
_RANK = tl.constexpr(RANK)
_PADDED_RANK = tl.constexpr(16)  # The least that `tl.dot` takes.


@triton.jit
def _column_means(table: Pointer, units: Block, n_rows: int, n_units: int, ROWS: tl.constexpr) -> Block:
    total = tl.zeros((ROWS, units.shape[0]), tl.float32)
    for start in range(0, n_rows, ROWS):
        total += read(table, start + tl.arange(0, ROWS), units, n_rows, n_units).to(tl.float32)
    return tl.sum(total, 0) / n_rows


@triton.jit(do_not_specialize=["n_data", "n_model", "n_units"])
def statistics(
    data: Pointer,
    model: Pointer,
    gradient: Pointer,
    means: Pointer,
    n_data: int,
    n_model: int,
    n_units: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write one side's Δ to `gradient` and, unless `means` is None, its mean over the data to that."""
    units = span(0, COLUMNS)
    data_mean = _column_means(data, units, n_data, padded(n_units), ROWS)
    model_mean = _column_means(model, units, n_model, padded(n_units), ROWS)
    tl.store(gradient + units, model_mean - data_mean, units < n_units)
    if means is not None:
        tl.store(means + units, data_mean, units < n_units)


@triton.jit(do_not_specialize=["step", "n_units"])
def move_offset(offset: Pointer, means: Pointer, step: Pointer, n_units: int, COLUMNS: tl.constexpr) -> None:
    units = span(0, COLUMNS)
    inside = units < n_units
    old = tl.load(offset + units, inside)
    tl.store(offset + units, old + tl.load(step + _OFFSET_WEIGHT) * (tl.load(means + units, inside) - old), inside)


@triton.jit
def _add_products(
    total: Block,
    outputs: Pointer,
    inputs: Pointer,
    units: Block,
    columns: Block,
    n_rows: int,
    n_units: int,
    n_inputs: int,
    DEPTH: tl.constexpr,
) -> Block:
    for start in range(0, n_rows, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        left = tl.trans(read_padded(outputs, rows, units, n_rows, n_units))
        total = tl.dot(left, read_padded(inputs, rows, columns, n_rows, n_inputs), total)
    return total


@triton.jit(do_not_specialize=["n_data", "n_model", "n_units"])
def contrast(
    data_inputs: Pointer,
    data_outputs: Pointer,
    model_inputs: Pointer,
    model_outputs: Pointer,
    products: Pointer,
    n_data: int,
    n_model: int,
    n_units: int,
    n_inputs: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write Δ(output inputᵀ). It passes through memory so that many processes can average it."""
    units = span(0, ROWS)
    columns = span(1, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    total = _add_products(total, model_outputs, model_inputs, units, columns, n_model, n_units, n_inputs, DEPTH)
    total = total * n_data / -n_model
    total = _add_products(total, data_outputs, data_inputs, units, columns, n_data, n_units, n_inputs, DEPTH)
    write(products, units, columns, n_units, n_inputs, total / -n_data)


@triton.jit
def _normalised(gradient: Block, square: Block, step: Pointer) -> Any:
    """Return the gradient over the root of its new mean square, and that mean."""
    eps = tl.load(step + _EPS)
    weight = tl.load(step + _SQUARE_WEIGHT)
    square = square * (1 - weight) + weight * (gradient * gradient + eps * eps)
    return gradient / tl.sqrt(tl.maximum(square, 1e-30)), square


@triton.jit
def _read_axes(axes: Pointer, units: Block, n_units: int) -> Block:
    return read(axes, tl.arange(0, _PADDED_RANK), units, _RANK, n_units)


@triton.jit
def _read_cuts(cuts: Pointer) -> Block:
    ranks = tl.arange(0, _PADDED_RANK)
    return tl.load(cuts + ranks, ranks < _RANK, 0.0)


@triton.jit(do_not_specialize=["step", "n_units"])
def find_direction(
    products: Pointer,
    input_gradient: Pointer,
    output_gradient: Pointer,
    input_offset: Pointer,
    output_offset: Pointer,
    weights: Pointer,
    anchor: Pointer,
    squares: Pointer,
    axes: Pointer,
    cuts: Pointer,
    step: Pointer,
    n_units: int,
    n_inputs: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Center and normalise some whole rows of `products` in place, and cut them along the inputs' axes."""
    units = span(0, ROWS)
    is_unit = units < n_units
    output_center = tl.load(output_offset + units, is_unit, 0.0)
    output_slope = tl.load(output_gradient + units, is_unit, 0.0)
    along = tl.zeros((ROWS, _PADDED_RANK), tl.float32)
    for start in range(0, n_inputs, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        is_input = columns < n_inputs
        penalised = read(weights, units, columns, n_units, n_inputs) - read(anchor, units, columns, n_units, n_inputs)
        gradient = (
            read(products, units, columns, n_units, n_inputs)
            - output_center[:, None] * tl.load(input_gradient + columns, is_input, 0.0)[None, :]
            - output_slope[:, None] * tl.load(input_offset + columns, is_input, 0.0)[None, :]
            + tl.load(step + _WEIGHT_DECAY) * penalised
        )
        direction, square = _normalised(gradient, read(squares, units, columns, n_units, n_inputs), step)
        write(squares, units, columns, n_units, n_inputs, square)
        write(products, units, columns, n_units, n_inputs, direction)
        along = tl.dot(direction, tl.trans(_read_axes(axes, columns, n_inputs)), along, input_precision="ieee")
    along *= _read_cuts(cuts)[None, :]
    tl.debug_barrier()  # Another thread may read what this one wrote.
    for start in range(0, n_inputs, COLUMNS):
        columns = start + tl.arange(0, COLUMNS)
        cut = tl.dot(along, _read_axes(axes, columns, n_inputs), input_precision="ieee")
        write(products, units, columns, n_units, n_inputs, read(products, units, columns, n_units, n_inputs) - cut)


@triton.jit(do_not_specialize=["step", "n_units"])
def update_weights(
    directions: Pointer,
    input_offset: Pointer,
    output_offset: Pointer,
    axes: Pointer,
    cuts: Pointer,
    input_scale: Pointer,
    output_scale: Pointer,
    weights: Pointer,
    rounded: Pointer,
    input_shifts: Pointer,
    output_shifts: Pointer,
    step: Pointer,
    n_units: int,
    n_inputs: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Cut some whole columns of `directions` along the outputs' axes, and step.

    The shifts receive the change times each layer's offsets: those of the outputs in a row for each program.
    """
    columns = span(0, COLUMNS)
    is_input = columns < n_inputs
    along = tl.zeros((_PADDED_RANK, COLUMNS), tl.float32)
    for start in range(0, n_units, ROWS):
        units = start + tl.arange(0, ROWS)
        direction = read(directions, units, columns, n_units, n_inputs)
        along = tl.dot(_read_axes(axes, units, n_units), direction, along, input_precision="ieee")
    along *= _read_cuts(cuts)[:, None]
    rate = -tl.load(step + _LR) * tl.load(input_scale) * tl.load(output_scale)
    input_center = tl.load(input_offset + columns, is_input, 0.0)
    input_shift = tl.zeros((COLUMNS,), tl.float32)
    for start in range(0, n_units, ROWS):
        units = start + tl.arange(0, ROWS)
        is_unit = units < n_units
        cut = tl.dot(tl.trans(_read_axes(axes, units, n_units)), along, input_precision="ieee")
        change = rate * (read(directions, units, columns, n_units, n_inputs) - cut)
        weight = read(weights, units, columns, n_units, n_inputs) + change
        write(weights, units, columns, n_units, n_inputs, weight)
        write_padded(rounded, units, columns, n_units, n_inputs, weight)
        input_shift += tl.sum(change * tl.load(output_offset + units, is_unit, 0.0)[:, None], 0)
        tl.store(output_shifts + tl.program_id(0) * n_units + units, tl.sum(change * input_center[None, :], 1), is_unit)
    tl.store(input_shifts + columns, input_shift, is_input)


@triton.jit
def _bias_direction(gradient: Pointer, squares: Pointer, units: Block, n_units: int, step: Pointer) -> Any:
    inside = units < n_units
    return _normalised(tl.load(gradient + units, inside, 0.0), tl.load(squares + units, inside, 1.0), step)


@triton.jit(do_not_specialize=["step", "n_shifts", "n_units"])
def update_bias(
    bias: Pointer,
    squares: Pointer,
    gradient: Pointer,
    axes: Pointer,
    cuts: Pointer,
    scale: Pointer,
    shifts: Pointer,
    step: Pointer,
    n_shifts: int,
    n_units: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Step along the damped `gradient`, and take up the `shifts` from `update_weights`. It is one program."""
    along = tl.zeros((_PADDED_RANK,), tl.float32)
    for start in range(0, n_units, COLUMNS):
        units = start + tl.arange(0, COLUMNS)
        direction, _ = _bias_direction(gradient, squares, units, n_units, step)
        along += tl.sum(_read_axes(axes, units, n_units) * direction[None, :], 1)
    along *= _read_cuts(cuts)
    rate = -tl.load(step + _LR) * tl.load(scale)
    for start in range(0, n_units, COLUMNS):
        units = start + tl.arange(0, COLUMNS)
        inside = units < n_units
        direction, square = _bias_direction(gradient, squares, units, n_units, step)
        direction -= tl.sum(_read_axes(axes, units, n_units) * along[:, None], 0)
        shift = _column_means(shifts, units, n_shifts, n_units, ROWS) * n_shifts
        new = tl.load(bias + units, inside, 0.0) + rate * direction - shift
        tl.debug_barrier()  # Several threads may hold one unit, and all must have read it.
        tl.store(squares + units, square, inside)
        tl.store(bias + units, new, inside)
