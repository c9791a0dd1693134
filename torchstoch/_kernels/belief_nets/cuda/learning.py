"""Kernels for the update in `interface.Step`, whose five numbers they read from memory so that a replay sees them.

Both learners contrast two phases, each a table of inputs and one of outputs. With Δ for the mean over the first
less the mean over the second, and μ and λ the offsets, the centered gradient is
Δ(output inputᵀ) − λ Δ(input)ᵀ − Δ(output) μᵀ.
"""

from typing import Any

import triton
import triton.language as tl

from .tiles import Block, Pointer, read, span, write

_RATE, _SQUARE_SHARE, _OFFSET_SHARE, _WEIGHT_DECAY, _EPSILON = map(tl.constexpr, range(5))


@triton.jit
def write_step(
    step: Pointer, rate: float, square_share: float, offset_share: float, weight_decay: float, epsilon: float
) -> None:
    """A launch carries its arguments with it, whereas a copy from the host might wait for the device."""
    tl.store(step + _RATE, rate)
    tl.store(step + _SQUARE_SHARE, square_share)
    tl.store(step + _OFFSET_SHARE, offset_share)
    tl.store(step + _WEIGHT_DECAY, weight_decay)
    tl.store(step + _EPSILON, epsilon)


@triton.jit
def _column_means(table: Pointer, units: Block, n_rows: int, n_units: int, ROWS: tl.constexpr) -> Block:
    total = tl.zeros((ROWS, units.shape[0]), tl.float32)
    for start in range(0, n_rows, ROWS):
        total += read(table, start + tl.arange(0, ROWS), units, n_rows, n_units).to(tl.float32)
    return tl.sum(total, 0) / n_rows


@triton.jit
def statistics(
    first: Pointer,
    second: Pointer,
    offset: Pointer,
    gap: Pointer,
    step: Pointer,
    n_first: int,
    n_second: int,
    n_units: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Move one layer's `offset` toward its mean in the first phase, and write its Δ to `gap`."""
    units = span(0, COLUMNS)
    mean = _column_means(first, units, n_first, n_units, ROWS)
    old = tl.load(offset + units, units < n_units)
    tl.store(offset + units, old + tl.load(step + _OFFSET_SHARE) * (mean - old), units < n_units)
    tl.store(gap + units, mean - _column_means(second, units, n_second, n_units, ROWS), units < n_units)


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
        left = tl.trans(read(outputs, rows, units, n_rows, n_units))
        total = tl.dot(left, read(inputs, rows, columns, n_rows, n_inputs), total)
    return total


@triton.jit
def contrast(
    first_inputs: Pointer,
    first_outputs: Pointer,
    second_inputs: Pointer,
    second_outputs: Pointer,
    products: Pointer,
    n_first: int,
    n_second: int,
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
    total = _add_products(total, second_outputs, second_inputs, units, columns, n_second, n_units, n_inputs, DEPTH)
    total = total * n_first / -n_second
    total = _add_products(total, first_outputs, first_inputs, units, columns, n_first, n_units, n_inputs, DEPTH)
    write(products, units, columns, n_units, n_inputs, total / n_first)


@triton.jit
def _ascend(gradient: Block, square: Block, step: Pointer) -> Any:
    """The change of a parameter, and its new mean square."""
    epsilon = tl.load(step + _EPSILON)
    share = tl.load(step + _SQUARE_SHARE)
    square = square * (1 - share) + share * (gradient * gradient + epsilon * epsilon)
    return tl.load(step + _RATE) * gradient / tl.sqrt(tl.maximum(square, 1e-30)), square


@triton.jit
def update_weights(
    products: Pointer,
    input_gap: Pointer,
    output_gap: Pointer,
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
    mu = tl.load(input_offset + columns, is_input, 0.0)
    lam = tl.load(output_offset + units, is_unit, 0.0)
    weight = read(weights, units, columns, n_units, n_inputs)
    gradient = (
        read(products, units, columns, n_units, n_inputs)
        - lam[:, None] * tl.load(input_gap + columns, is_input, 0.0)[None, :]
        - tl.load(output_gap + units, is_unit, 0.0)[:, None] * mu[None, :]
        - tl.load(step + _WEIGHT_DECAY) * weight
    )
    change, square = _ascend(gradient, read(squares, units, columns, n_units, n_inputs), step)
    write(squares, units, columns, n_units, n_inputs, square)
    write(weights, units, columns, n_units, n_inputs, weight + change)
    write(rounded, units, columns, n_units, n_inputs, weight + change)
    tl.store(input_shifts + tl.program_id(0) * n_inputs + columns, tl.sum(change * lam[:, None], 0), is_input)
    tl.store(output_shifts + tl.program_id(1) * n_units + units, tl.sum(change * mu[None, :], 1), is_unit)


@triton.jit
def update_bias(
    bias: Pointer,
    squares: Pointer,
    gap: Pointer,
    shifts: Pointer,
    step: Pointer,
    n_shifts: int,
    n_units: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Step along `gap`, and take up the `shifts` from `update_weights`."""
    units = span(0, COLUMNS)
    inside = units < n_units
    change, square = _ascend(tl.load(gap + units, inside, 0.0), tl.load(squares + units, inside, 1.0), step)
    shift = _column_means(shifts, units, n_shifts, n_units, ROWS) * n_shifts
    tl.store(squares + units, square, inside)
    tl.store(bias + units, tl.load(bias + units, inside, 0.0) + change - shift, inside)
