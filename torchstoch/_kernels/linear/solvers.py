"""Loops over the examples of a linear model, in which a step costs only the non-zeros of its rows.

Shrinking, averaging and the mean gradient would each touch every weight, so they are kept as a few `scales`:

    SGD:            weights = s₀ V            average = s₁ U + s₂ V
    SAGA and SVRG:  weights = s₀ V + s₁ M     with M the mean gradient

`vectors` stacks V on U or M, one row for each output, and `biases` is stacked alike, with no scales. Row
`rows[i]` of the table is example `examples[i]` of the targets.
"""

import math

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ..simd.blocks import block_bounds
from ..simd.compiler import inline, serial, threaded
from ..simd.lanes import prefetch_line
from .examples import (
    Reals,
    Table,
    add,
    add_to_both,
    differentiate,
    dot,
    dot_both,
    entries,
    entry,
    fetch_edges,
    fetch_row,
    squared_length,
)

Indices = NDArray[np.int64]

_LEAST_SCALE = 0.05  # Below this the two terms of the average would cancel to fewer digits than they have.
_AHEAD = 1


@inline
def _look_ahead(table: Table, rows: Indices, examples: Indices, targets: Reals, position: int) -> None:
    ahead = min(position + _AHEAD, len(rows) - 1)
    fetch_edges(table, rows[min(position + 3 * _AHEAD, len(rows) - 1)], 0)
    fetch_row(table, rows[ahead])
    prefetch_line(targets, (examples[ahead],))


@inline
def _fold(vectors: Reals, own: range, first: float, from_second: float, second: float, from_first: float) -> None:
    """Replace the two halves of `vectors` with mixtures of them."""
    outputs = len(vectors) // 2
    for output in own:
        for column in range(vectors.shape[1]):
            upper = vectors[output, column]
            lower = vectors[outputs + output, column]
            vectors[output, column] = first * upper + from_second * lower
            vectors[outputs + output, column] = second * lower + from_first * upper


@inline
def _squared_norm(vectors: Reals) -> float:
    total = 0.0
    for output in range(len(vectors) // 2):
        for value in vectors[output]:
            total += np.float64(value) ** 2
    return total


@serial
def sgd(
    table: Table,
    rows: Indices,
    examples: Indices,
    targets: Reals,
    shares: Reals,
    loss: int,
    l2: float,
    bias_rate: float,
    batch_size: int,
    vectors: Reals,
    biases: Reals,
    scales: Reals,
    steps: Reals,
    blends: Reals,
    project: bool,
    first: int,
    last: int,
) -> float:
    """Step by `steps[k]` and give the average the share `blends[k]` of the result. Returns the losses' sum.

    Only the outputs from `first` up to `last` move. `scales[3]` follows ‖V‖², for projection onto the ball of
    radius 1/√l2.
    """
    outputs = len(vectors) // 2
    own = range(first, last)
    total = 0.0
    slopes = np.empty((batch_size, outputs))
    scale, kept, mixed, norm = scales
    for index in range(len(steps)):
        start = index * batch_size
        step = steps[index]
        blend = blends[index]
        count = min(batch_size, len(rows) - start)
        for at in range(count):
            _look_ahead(table, rows, examples, targets, start + at)
            for output in own:
                slopes[at, output] = scale * dot(table, rows[start + at], vectors, output) + biases[output]
            total += differentiate(loss, slopes, at, own, targets, shares, examples[start + at])

        scale *= 1 - step * l2
        if scale < _LEAST_SCALE or kept < 1e-9:
            _fold(vectors, own, scale, 0.0, kept, mixed)
            scale = 1.0
            kept = 1.0
            mixed = 0.0
            norm = _squared_norm(vectors) if project else 0.0
        for at in range(count):
            row = rows[start + at]
            for output in own:
                if slopes[at, output] != 0:
                    change = -step * slopes[at, output] / (count * scale)
                    if project:
                        norm += change * (2 * dot(table, row, vectors, output) + change * squared_length(table, row))
                    add_to_both(table, row, change, -change * mixed / kept, vectors, output, outputs + output)
                    biases[output] += bias_rate * change * scale
        if project and l2 * scale * scale * norm > 1:
            scale = 1 / math.sqrt(l2 * norm)

        if blend == 1:  # Nothing of the old average is left, and a scale of 0 could not be divided by.
            _fold(vectors, own, 1.0, 0.0, 0.0, 0.0)
            kept = 1.0
            mixed = scale
        else:
            kept = kept * (1 - blend)
            mixed = mixed + blend * (scale - mixed)
        for output in own:
            biases[outputs + output] += blend * (biases[output] - biases[outputs + output])
    scales[0] = scale
    scales[1] = kept
    scales[2] = mixed
    scales[3] = norm
    return total


@serial
def corrected_sgd(
    table: Table,
    rows: Indices,
    examples: Indices,
    targets: Reals,
    shares: Reals,
    loss: int,
    l2: float,
    bias_rate: float,
    batch_size: int,
    vectors: Reals,
    biases: Reals,
    scales: Reals,
    step: float,
    old_slopes: Reals,
    remembers: bool,
) -> float:
    """Step along each gradient, less the one in `old_slopes`, plus their mean. SAGA `remembers` the new one."""
    outputs = len(vectors) // 2
    total = 0.0
    slopes = np.empty((batch_size, outputs))
    scale = scales[0]
    drift = scales[1]
    for start in range(0, len(rows), batch_size):
        count = min(batch_size, len(rows) - start)
        for at in range(count):
            _look_ahead(table, rows, examples, targets, start + at)
            prefetch_line(old_slopes, (examples[min(start + at + _AHEAD, len(rows) - 1)],))
            for output in range(outputs):
                own, mean = dot_both(table, rows[start + at], vectors, output, outputs + output)
                slopes[at, output] = scale * own + drift * mean + biases[output]
            total += differentiate(loss, slopes, at, range(outputs), targets, shares, examples[start + at])

        scale = scale * (1 - step * l2)
        drift = drift * (1 - step * l2) - step
        if scale < _LEAST_SCALE:
            _fold(vectors, range(outputs), scale, drift, 1.0, 0.0)
            scale = 1.0
            drift = 0.0
        for output in range(outputs):
            biases[output] -= bias_rate * step * biases[outputs + output]
        for at in range(count):
            row = rows[start + at]
            example = examples[start + at]
            for output in range(outputs):
                surprise = slopes[at, output] - old_slopes[example, output]
                to_mean = surprise / len(old_slopes) if remembers else 0.0
                change = -(step * surprise / count + drift * to_mean) / scale
                biases[output] -= bias_rate * step * surprise / count
                if remembers:
                    add_to_both(table, row, change, to_mean, vectors, output, outputs + output)
                    biases[outputs + output] += to_mean
                    old_slopes[example, output] = slopes[at, output]
                else:
                    add(table, row, change, vectors, output)
    scales[0] = scale
    scales[1] = drift
    return total


@serial
def adagrad(
    table: Table,
    rows: Indices,
    examples: Indices,
    targets: Reals,
    shares: Reals,
    loss: int,
    bias_rate: float,
    step: float,
    weights: Reals,
    squares: Reals,
) -> None:
    """AdaGrad on the loss alone. The last column of `weights` and `squares` is the bias."""
    slopes = np.empty((1, len(weights)))
    for position in range(len(rows)):
        _look_ahead(table, rows, examples, targets, position)
        row = rows[position]
        for output in range(len(weights)):
            slopes[0, output] = dot(table, row, weights, output) + weights[output, -1]
        differentiate(loss, slopes, 0, range(slopes.shape[1]), targets, shares, examples[position])
        for output in range(len(weights)):
            for at in entries(table, row):
                column, value = entry(table, row, at)
                gradient = slopes[0, output] * value
                squares[output, column] += gradient * gradient
                weights[output, column] -= step * gradient / math.sqrt(squares[output, column] + 1e-300)
            squares[output, -1] += slopes[0, output] ** 2
            weights[output, -1] -= (
                math.sqrt(bias_rate) * step * slopes[0, output] / math.sqrt(squares[output, -1] + 1e-300)
            )


@threaded
def evaluate(
    threads: int,
    table: Table,
    rows: Indices,
    examples: Indices,
    targets: Reals,
    shares: Reals,
    loss: int,
    weights: Reals,
    biases: Reals,
    losses: Reals,
    gradients: Reals,
    all_slopes: Reals,
) -> None:
    """Add to one of `losses` for each block of rows. Unless empty, `gradients` and `all_slopes` are filled too.

    `gradients` has a row for each block and output, which ends with the bias.
    """
    outputs = len(weights)
    for block in prange(len(losses)):
        slopes = np.empty((1, outputs))
        first = np.int64(block) * outputs
        total = 0.0
        start, stop = block_bounds(block, len(losses), len(rows))
        for position in range(start, stop):
            _look_ahead(table, rows, examples, targets, position)
            for output in range(outputs):
                slopes[0, output] = dot(table, rows[position], weights, output) + biases[output]
            total += differentiate(loss, slopes, 0, range(slopes.shape[1]), targets, shares, examples[position])
            for output in range(outputs):
                if len(gradients):
                    add(table, rows[position], slopes[0, output], gradients, first + output)
                    gradients[first + output, -1] += slopes[0, output]
                if len(all_slopes):
                    all_slopes[examples[position], output] = slopes[0, output]
        losses[block] += total


@threaded
def squared_lengths(threads: int, table: Table, rows: Indices, lengths: Reals) -> None:
    for position in prange(len(rows)):
        lengths[position] = squared_length(table, rows[position])
