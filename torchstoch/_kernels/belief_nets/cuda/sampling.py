"""Kernels that draw binary units, score them and anneal them. Product, sigmoid and draw are one pass."""

import triton
import triton.language as tl

from .tiles import Pointer, add_row_sums, field, read, sigmoid, softplus, span, uniform, write


@triton.jit(do_not_specialize=["tick"])
def draw(
    probabilities: Pointer,
    picks: Pointer,
    states: Pointer,
    rng: Pointer,
    tick: int,
    n_rows: int,
    n_units: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Turn each unit on with its probability, in the rows `picks` or, if that is None, in all."""
    rows = span(0, ROWS)
    units = span(1, COLUMNS)
    sources = rows.to(tl.int64) if picks is None else tl.load(picks + rows, rows < n_rows, 0)
    inside = (rows[:, None] < n_rows) & (units[None, :] < n_units)
    probability = tl.load(probabilities + sources[:, None] * n_units + units[None, :], inside, 0.0)
    write(states, rows, units, n_rows, n_units, uniform(rng, tick, rows, COLUMNS) < probability)


@triton.jit(do_not_specialize=["tick"])
def sample(
    inputs: Pointer,
    weight: Pointer,
    bias: Pointer,
    states: Pointer,
    probabilities: Pointer,
    rng: Pointer,
    tick: int,
    n_rows: int,
    n_inputs: int,
    n_units: int,
    DOWNWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write a layer's states and its probabilities, either of which may be None."""
    rows = span(0, ROWS)
    units = span(1, COLUMNS)
    probability = sigmoid(field(inputs, weight, bias, rows, units, n_rows, n_inputs, n_units, DOWNWARD, DEPTH))
    if probabilities is not None:
        write(probabilities, rows, units, n_rows, n_units, probability)
    if states is not None:
        write(states, rows, units, n_rows, n_units, uniform(rng, tick, rows, COLUMNS) < probability)


@triton.jit
def score(
    inputs: Pointer,
    weight: Pointer,
    bias: Pointer,
    states: Pointer,
    sums: Pointer,
    n_rows: int,
    n_inputs: int,
    n_units: int,
    DOWNWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Add log p(states | inputs) to `sums`."""
    rows = span(0, ROWS)
    units = span(1, COLUMNS)
    fields = field(inputs, weight, bias, rows, units, n_rows, n_inputs, n_units, DOWNWARD, DEPTH)
    against = tl.where(read(states, rows, units, n_rows, n_units) > 0, -fields, fields)
    add_row_sums(sums, rows, units, n_rows, n_units, -softplus(against))


@triton.jit(do_not_specialize=["tick", "step"])
def anneal(
    inputs: Pointer,
    weight: Pointer,
    bias: Pointer,
    states: Pointer,
    base: Pointer,
    betas: Pointer,
    sums: Pointer,
    rng: Pointer,
    tick: int,
    step: int,
    n_rows: int,
    n_inputs: int,
    n_units: int,
    DOWNWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Draw one layer at betas[step], and add its part of a move's log-weight to `sums`.

    The hidden layer weighs the move that led here. The new visible states weigh the next one. `base` has a row
    for each chain.
    """
    rows = span(0, ROWS)
    units = span(1, COLUMNS)
    fields = field(inputs, weight, bias, rows, units, n_rows, n_inputs, n_units, DOWNWARD, DEPTH)
    beta = tl.load(betas + step)
    noise = uniform(rng, tick, rows, COLUMNS)
    if DOWNWARD:
        start = read(base, rows, units, n_rows, n_units)
        is_on = noise < sigmoid(start + beta * (fields - start))
        gap = tl.load(bias + units, units < n_units, 0.0)[None, :] - start
        terms = tl.where(is_on, (tl.load(betas + step + 1) - beta) * gap, 0.0)
    else:
        is_on = noise < sigmoid(beta * fields)
        terms = softplus(beta * fields) - softplus(tl.load(betas + step - 1) * fields)
    write(states, rows, units, n_rows, n_units, is_on)
    add_row_sums(sums, rows, units, n_rows, n_units, terms)


@triton.jit(do_not_specialize=["ticks"])
def advance(rng: Pointer, ticks: int) -> None:
    tl.store(rng + 1, tl.load(rng + 1) + ticks)
