"""Kernels for the gradient and the fused step. They read the `Step` from memory, so that a replay sees a new one.

Both learners contrast two phases, each a table of inputs and one of outputs. With Δ for the mean over the model's
phase less that over the data's, and μ and λ the offsets, the centered gradient is
Δ(output inputᵀ) − λ Δ(input)ᵀ − Δ(output) μᵀ.
"""

from typing import Any

import triton
import triton.language as tl

from .tiles import Block, Pointer, padded, read, read_padded, span, write, write_padded

_LR, _SQUARE_WEIGHT, _OFFSET_WEIGHT, _WEIGHT_DECAY, _EPS = map(tl.constexpr, range(5))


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
    """Return the change of a parameter, and its new mean square."""
    eps = tl.load(step + _EPS)
    weight = tl.load(step + _SQUARE_WEIGHT)
    square = square * (1 - weight) + weight * (gradient * gradient + eps * eps)
    return -tl.load(step + _LR) * gradient / tl.sqrt(tl.maximum(square, 1e-30)), square


@triton.jit(do_not_specialize=["step", "n_units"])
def update_weights(
    products: Pointer,
    input_gradient: Pointer,
    output_gradient: Pointer,
    input_offset: Pointer,
    output_offset: Pointer,
    weights: Pointer,
    squares: Pointer,
    rounded: Pointer,
    input_shifts: Pointer,
    output_shifts: Pointer,
    step: Pointer,
    n_units: int,
    n_inputs: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Center the gradient and step. The shifts receive the change times each layer's offsets, a row for each tile."""
    units = span(0, ROWS)
    columns = span(1, COLUMNS)
    is_unit = units < n_units
    is_input = columns < n_inputs
    input_center = tl.load(input_offset + columns, is_input, 0.0)
    output_center = tl.load(output_offset + units, is_unit, 0.0)
    weight = read(weights, units, columns, n_units, n_inputs)
    gradient = (
        read(products, units, columns, n_units, n_inputs)
        - output_center[:, None] * tl.load(input_gradient + columns, is_input, 0.0)[None, :]
        - tl.load(output_gradient + units, is_unit, 0.0)[:, None] * input_center[None, :]
        + tl.load(step + _WEIGHT_DECAY) * weight
    )
    change, square = _normalised(gradient, read(squares, units, columns, n_units, n_inputs), step)
    write(squares, units, columns, n_units, n_inputs, square)
    write(weights, units, columns, n_units, n_inputs, weight + change)
    write_padded(rounded, units, columns, n_units, n_inputs, weight + change)
    tl.store(input_shifts + tl.program_id(0) * n_inputs + columns, tl.sum(change * output_center[:, None], 0), is_input)
    tl.store(output_shifts + tl.program_id(1) * n_units + units, tl.sum(change * input_center[None, :], 1), is_unit)


@triton.jit(do_not_specialize=["step", "n_shifts", "n_units"])
def update_bias(
    bias: Pointer,
    squares: Pointer,
    gradient: Pointer,
    shifts: Pointer,
    step: Pointer,
    n_shifts: int,
    n_units: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Step along `gradient`, and take up the `shifts` from `update_weights`."""
    units = span(0, COLUMNS)
    inside = units < n_units
    change, square = _normalised(tl.load(gradient + units, inside, 0.0), tl.load(squares + units, inside, 1.0), step)
    shift = _column_means(shifts, units, n_shifts, n_units, ROWS) * n_shifts
    tl.store(squares + units, square, inside)
    tl.store(bias + units, tl.load(bias + units, inside, 0.0) + change - shift, inside)
