"""Kernels that draw binary units, score them and anneal them. Product, sigmoid and draw are one pass.

Sizes are not specialised on, so one compiled kernel serves every model. Their padding says all that loads need.
"""

import triton
import triton.language as tl

from .tiles import (
    Pointer,
    add_row_sums,
    field,
    read_padded,
    sigmoid,
    softplus,
    span,
    uniform,
    write,
    write_padded,
)

_SIZES = ["n_rows", "n_inputs", "n_units"]
_LOOP_SIZES = ["tick", "count", "n_rows", "n_visible", "n_hidden"]


@triton.jit(do_not_specialize=["picks", "tick", "n_rows"])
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
    noise = uniform(rng, tick, rows, tl.program_id(1), COLUMNS)
    write_padded(states, rows, units, n_rows, n_units, noise < probability)


@triton.jit
def _sample_tile(
    inputs: Pointer,
    weight: Pointer,
    bias: Pointer,
    states: Pointer,
    probabilities: Pointer,
    rng: Pointer,
    tick: int,
    tile: int,
    n_rows: int,
    n_inputs: int,
    n_units: int,
    DOWNWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = span(0, ROWS)
    units = tile * COLUMNS + tl.arange(0, COLUMNS)
    probability = sigmoid(field(inputs, weight, bias, rows, units, n_rows, n_inputs, n_units, DOWNWARD, DEPTH))
    if probabilities is not None:
        write_padded(probabilities, rows, units, n_rows, n_units, probability)
    if states is not None:
        write_padded(states, rows, units, n_rows, n_units, uniform(rng, tick, rows, tile, COLUMNS) < probability)


@triton.jit(do_not_specialize=["tick", *_SIZES])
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
    _sample_tile(
        inputs, weight, bias, states, probabilities, rng, tick, tl.program_id(1),
        n_rows, n_inputs, n_units, DOWNWARD, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip


@triton.jit(do_not_specialize=_LOOP_SIZES)
def sweeps(
    visible: Pointer,
    hidden: Pointer,
    weight: Pointer,
    hidden_bias: Pointer,
    visible_bias: Pointer,
    rng: Pointer,
    tick: int,
    count: int,
    n_rows: int,
    n_visible: int,
    n_hidden: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Make `count` sweeps, up and then down. A program owns its chains, so it waits only for its own threads."""
    for step in range(count):
        for tile in range(tl.cdiv(n_hidden, COLUMNS)):
            _sample_tile(
                visible, weight, hidden_bias, hidden, None, rng, tick + 2 * step, tile,
                n_rows, n_visible, n_hidden, False, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
        tl.debug_barrier()
        for tile in range(tl.cdiv(n_visible, COLUMNS)):
            _sample_tile(
                hidden, weight, visible_bias, visible, None, rng, tick + 2 * step + 1, tile,
                n_rows, n_hidden, n_visible, True, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
        tl.debug_barrier()


@triton.jit(do_not_specialize=_SIZES)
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
    against = tl.where(read_padded(states, rows, units, n_rows, n_units) > 0, -fields, fields)
    add_row_sums(sums, rows, units, tl.program_id(1), n_rows, n_units, -softplus(against))


@triton.jit(do_not_specialize=_SIZES)
def write_fields(
    inputs: Pointer,
    weight: Pointer,
    bias: Pointer,
    fields: Pointer,
    n_rows: int,
    n_inputs: int,
    n_units: int,
    DOWNWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Write a layer's fields, with no padding."""
    rows = span(0, ROWS)
    units = span(1, COLUMNS)
    values = field(inputs, weight, bias, rows, units, n_rows, n_inputs, n_units, DOWNWARD, DEPTH)
    write(fields, rows, units, n_rows, n_units, values)


@triton.jit
def _anneal_tile(
    inputs: Pointer,
    weight: Pointer,
    bias: Pointer,
    states: Pointer,
    base: Pointer,
    betas: Pointer,
    sums: Pointer,
    rng: Pointer,
    tick: int,
    tile: int,
    n_rows: int,
    n_inputs: int,
    n_units: int,
    DOWNWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    rows = span(0, ROWS)
    units = tile * COLUMNS + tl.arange(0, COLUMNS)
    fields = field(inputs, weight, bias, rows, units, n_rows, n_inputs, n_units, DOWNWARD, DEPTH)
    beta = tl.load(betas + 1)
    if DOWNWARD:
        start = read_padded(base, rows, units, n_rows, n_units)
        is_on = uniform(rng, tick, rows, tile, COLUMNS) < sigmoid(start + beta * (fields - start))
        gap = tl.load(bias + units, units < n_units, 0.0)[None, :] - start
        terms = tl.where(is_on, (tl.load(betas + 2) - beta) * gap, 0.0)
    else:
        is_on = uniform(rng, tick, rows, tile, COLUMNS) < sigmoid(beta * fields)
        terms = softplus(beta * fields) - softplus(tl.load(betas) * fields)
    write_padded(states, rows, units, n_rows, n_units, is_on)
    add_row_sums(sums, rows, units, tile, n_rows, n_units, terms)


@triton.jit(do_not_specialize=["betas", "tick", *_SIZES])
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
    n_rows: int,
    n_inputs: int,
    n_units: int,
    DOWNWARD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Draw one layer at the middle one of three `betas`, and add its part of a move's log-weight to `sums`.

    The hidden layer weighs the move that led here. The new visible states weigh the next one. `base` has a row for
    each chain.
    """
    _anneal_tile(
        inputs, weight, bias, states, base, betas, sums, rng, tick, tl.program_id(1),
        n_rows, n_inputs, n_units, DOWNWARD, ROWS, COLUMNS, DEPTH,
    )  # fmt: skip


@triton.jit(do_not_specialize=_LOOP_SIZES)
def annealing_sweeps(
    visible: Pointer,
    hidden: Pointer,
    weight: Pointer,
    hidden_bias: Pointer,
    visible_bias: Pointer,
    base: Pointer,
    betas: Pointer,
    visible_sums: Pointer,
    hidden_sums: Pointer,
    rng: Pointer,
    tick: int,
    count: int,
    n_rows: int,
    n_visible: int,
    n_hidden: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Do as `sweeps` does, but as `anneal` would at each row of three `betas`."""
    for step in range(count):
        for tile in range(tl.cdiv(n_hidden, COLUMNS)):
            _anneal_tile(
                visible, weight, hidden_bias, hidden, base, betas + 3 * step, hidden_sums, rng, tick + 2 * step, tile,
                n_rows, n_visible, n_hidden, False, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
        tl.debug_barrier()
        for tile in range(tl.cdiv(n_visible, COLUMNS)):
            _anneal_tile(
                hidden, weight, visible_bias, visible, base, betas + 3 * step, visible_sums, rng, tick + 2 * step + 1,
                tile, n_rows, n_hidden, n_visible, True, ROWS, COLUMNS, DEPTH,
            )  # fmt: skip
        tl.debug_barrier()


@triton.jit(do_not_specialize=["ticks"])
def advance(rng: Pointer, ticks: int) -> None:
    tl.store(rng + 1, tl.load(rng + 1) + ticks)
