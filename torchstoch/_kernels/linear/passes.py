"""Passes over a table that leave the model as it is, in float64 and on all threads.

Coefficients have a row for each output, which ends with the bias. A sum has a part for each block of rows.
The blocks do not depend on the threads, so neither does the rounding.
"""

from typing import Any

import numpy as np
from numba import prange

from ..simd.blocks import block_bounds
from ..simd.compiler import inline, serial, threaded
from .arguments import Indices, Loss, Reals, SparseRows, Table, Visits
from .examples import add, by_layout, differentiate, dot, entries, entry, look_ahead, squared_length, vectorised

_GROUP = 4


@threaded
def evaluate(
    threads: int,
    table: Table,
    visits: Visits,
    loss: Loss,
    coefficients: Reals,
    losses: Reals,
    gradients: Reals,
    all_slopes: Reals,
) -> None:
    """Add each block's losses to `losses`, of shape (blocks,).

    Unless they are empty, `gradients`, of shape (blocks × outputs, columns + 1), is added to, and `all_slopes`, of
    shape (examples, outputs), receives the losses' derivatives in the scores.
    """
    outputs = len(coefficients)
    for block in prange(len(losses)):
        slopes = np.empty((1, outputs))
        first = np.int64(block) * outputs
        total = 0.0
        start, stop = block_bounds(block, len(losses), len(visits.rows))
        for position in range(start, stop):
            look_ahead(table, visits, loss.targets, position)
            row = visits.rows[position]
            example = visits.examples[position]
            for output in range(outputs):
                slopes[0, output] = dot(table, row, coefficients, output) + coefficients[output, -1]
            total += differentiate(loss, example, slopes, 0, range(slopes.shape[1]))
            for output in range(outputs):
                if len(gradients):
                    add(table, row, slopes[0, output], gradients, first + output)
                    gradients[first + output, -1] += slopes[0, output]
                if len(all_slopes):
                    all_slopes[example, output] = slopes[0, output]
        losses[block] += total


@threaded
def multiply(
    threads: int, table: Table, visits: Visits, coefficients: Reals, scores: Reals, factors: Reals, sums: Reals
) -> None:
    """Multiply by the table, by its transpose, or by both in one reading.

    Args:
        coefficients: Unless it is empty, the examples' `scores`, of shape (examples, outputs), are set from it.
        factors: Unless it is empty, each row is added to `sums`, times its factor and its score, if it was given one.
        sums: Of shape (blocks, outputs, columns + 1).
    """
    for block in prange(len(sums)):
        own_sums = sums[block]
        start, stop = block_bounds(block, len(sums), len(visits.rows))
        for position in range(start, stop):
            look_ahead(table, visits, factors, position)
            row = visits.rows[position]
            example = visits.examples[position]
            for output in range(len(own_sums)):
                score = 1.0
                if len(coefficients):
                    score = dot(table, row, coefficients, output) + coefficients[output, -1]
                    scores[example, output] = score
                if len(factors) and factors[example, output] != 0:
                    add(table, row, score * factors[example, output], own_sums, output)
                    own_sums[output, -1] += score * factors[example, output]


@vectorised
def _add_powers(table: Table, row: int, weight: float, origin: Reals, sums: Reals) -> None:
    for at in entries(table, row):
        column, value = entry(table, row, at)
        counted = weight if value != 0 else 0.0
        offset = value - origin[column]
        sums[0, column] += counted
        sums[1, column] += counted * offset
        sums[2, column] += counted * offset * offset
    sums[0, -1] += weight


@inline
def _add_dense_group(table: Table, rows: Any, weights: Any, origin: Reals, sums: Reals) -> None:
    """Writing the sums takes longer than reading a row, so they are written once for a group of rows.

    The counts are added in order, so that of a column with no zero equals the total weight to the last bit.
    """
    for column in entries(table, 0):
        count = sums[0, column]
        total = sums[1, column]
        squares = sums[2, column]
        for member in range(_GROUP):
            value = table[np.uint64(rows[member]), column]
            counted = weights[member] if value != 0 else 0.0
            offset = value - origin[column]
            count += counted
            total += counted * offset
            squares += counted * offset * offset
        sums[0, column] = count
        sums[1, column] = total
        sums[2, column] = squares
    for member in range(_GROUP):
        sums[0, -1] += weights[member]


@inline
def _add_sparse_group(table: Table, rows: Any, weights: Any, origin: Reals, sums: Reals) -> None:
    for member in range(_GROUP):
        _add_powers(table, rows[member], weights[member], origin, sums)


_add_group = by_layout(_add_dense_group, _add_sparse_group)


@inline
def _group_at(indices: Indices, first: int, stride: int) -> tuple[int, int, int, int]:
    """Return a group as a tuple, which stays in registers."""
    return indices[first], indices[first + stride], indices[first + 2 * stride], indices[first + 3 * stride]


@threaded
def sum_powers(threads: int, table: Table, visits: Visits, weights: Reals, origin: Reals, sums: Reals) -> None:
    """Sum the powers 0, 1 and 2 of each column's non-zero values less its `origin`, times the examples' `weights`.

    `sums` has shape (blocks, 3, columns + 1). Its last column receives the total weight, with the same rounding.
    """
    for block in prange(len(sums)):
        own_sums = sums[block]
        start, stop = block_bounds(block, len(sums), len(visits.rows))
        stride = (stop - start) // _GROUP  # Each member reads its own long run of rows, which the hardware foresees.
        for position in range(start, start + stride):
            first, second, third, fourth = _group_at(visits.examples, position, stride)
            own_weights = (weights[first], weights[second], weights[third], weights[fourth])
            _add_group(table, _group_at(visits.rows, position, stride), own_weights, origin, own_sums)
        for position in range(start + _GROUP * stride, stop):
            _add_powers(table, visits.rows[position], weights[visits.examples[position]], origin, own_sums)


@threaded
def measure_rows(threads: int, table: Table, visits: Visits, squared_lengths: Reals) -> None:
    """Set the examples' `squared_lengths`."""
    for position in prange(len(visits.rows)):
        squared_lengths[visits.examples[position]] = squared_length(table, visits.rows[position])


@serial
def has_repeats(table: SparseRows) -> bool:
    """Say whether some row holds a column twice."""
    for row in range(len(table.starts) - 1):
        start = np.uint64(table.starts[row])
        stop = np.uint64(table.starts[row + 1])
        falls = 0
        for at in range(start + np.uint64(1), stop):
            falls += table.columns[at] <= table.columns[at - np.uint64(1)]
        if falls:
            columns = np.sort(table.columns[start:stop])
            for at in range(1, len(columns)):
                if columns[at] == columns[at - 1]:
                    return True
    return False
