"""Rows that are centered and scaled as they are read, and SGD on them.

A row is written to a small buffer in the layout of its table, so a sparse one stays sparse.
"""

import numpy as np
from numba import prange

from ..simd.blocks import block_bounds
from ..simd.compiler import allocating, inline, serial, threaded
from .arguments import ColumnMap, Loss, Reals, Schedule, Shards, SparseRows, Table, Visits
from .examples import (
    add,
    by_layout,
    differentiate,
    dot,
    entries,
    entry,
    prefetch_example,
    prefetch_part,
    prefetch_rows,
    sign_of,
    vectorised,
    weight_of,
)
from .losses import HINGE, SQUARED


@vectorised
def _standardise_dense(table: Table, row: int, columns: ColumnMap, buffer: Table, place: int) -> float:
    total = buffer.dtype.type(0)
    for at in entries(table, row):
        column, value = entry(table, row, at)
        value = (value - columns.center[column]) * columns.scale[column]
        buffer[np.uint64(place), column] = value
        total += value * value
    return total


@vectorised
def _standardise_sparse(table: Table, row: int, columns: ColumnMap, buffer: Table, place: int) -> float:
    first = buffer.starts[place]
    has_centered = len(columns.centered) > 0
    for position, centered in enumerate(columns.centered):
        buffer.columns[first + position] = centered
        buffer.values[first + position] = -columns.center[centered] * columns.scale[centered]
    end = np.uint64(first + len(columns.centered))
    for at in entries(table, row):
        column, value = entry(table, row, at)
        if has_centered and columns.center[column] != 0:
            buffer.values[first + columns.places[column]] = (value - columns.center[column]) * columns.scale[column]
        else:
            buffer.columns[end] = column
            buffer.values[end] = value * columns.scale[column]
            end += np.uint64(1)
    buffer.starts[place + 1] = end
    total = buffer.values.dtype.type(0)
    for at in entries(buffer, place):
        total += buffer.values[at] * buffer.values[at]
    return total


@allocating
def _dense_buffer(table: Table, columns: ColumnMap) -> Table:
    return np.empty((1, len(columns.scale)), table.dtype)


@allocating
def _sparse_buffer(table: Table, columns: ColumnMap) -> Table:
    width = len(columns.scale)  # A row holds no column twice.
    return SparseRows(np.zeros(2, np.int64), np.empty(width, np.int64), np.empty(width, table.values.dtype))


_one_row_buffer = by_layout(_dense_buffer, _sparse_buffer, allocates=True)
_standardise = by_layout(_standardise_dense, _standardise_sparse)
"""Writes a row to row `place` of a buffer, whose earlier rows must be there, and returns its squared length."""


@serial
def gather(table: Table, visits: Visits, columns: ColumnMap, buffer: Table) -> None:
    """Fill `buffer` with the standardised rows."""
    for position in range(len(visits.rows)):
        prefetch_rows(table, visits, position)
        _standardise(table, visits.rows[position], columns, buffer, position)


@inline
def _damp(loss: Loss, example: int, scores: Reals, slopes: Reals, reach: float) -> None:
    """Shorten the `slopes` so that the step cannot overshoot, however long the row is.

    A unit of slope moves a score by `reach`. For the squared loss and the hinge, the result is the proximal step. For
    the logistic loss it is that of a Newton step toward it, with a curvature that is never too low.
    """
    outputs = slopes.shape[1]
    if loss.kind == SQUARED:
        for output in range(outputs):
            slopes[0, output] /= 1 + reach * weight_of(loss, example)
    elif loss.kind == HINGE:
        for output in range(outputs):
            sign = sign_of(loss, example, output, outputs)
            shortfall = 1 - sign * scores[output]
            if reach * abs(slopes[0, output]) > shortfall > 0:
                slopes[0, output] = -sign * shortfall / reach
    else:
        steepest = 0.0
        deficit = 0.0  # How far the example's own class is from the lead.
        label = int(loss.targets[example, 0])
        for output in range(outputs):
            steepest = max(steepest, abs(slopes[0, output]))
            deficit = max(deficit, scores[output] - scores[label] if outputs > 1 else (1 - 2 * label) * scores[0])
        for output in range(outputs):
            slopes[0, output] /= 1 + reach * steepest / (2 + deficit)


@vectorised
def _shrink_and_average(iterate: Reals, average: Reals, penalties: Reals, elapsed: float, blend: float) -> None:
    """Take the proximal step of the penalty for learning rates that add up to `elapsed`, and update the average."""
    one = iterate.dtype.type(1)
    duration = iterate.dtype.type(elapsed)
    fraction = iterate.dtype.type(blend)
    for output in range(len(iterate)):
        for column in range(iterate.shape[1]):
            value = iterate[output, column] / (one + duration * penalties[column])
            iterate[output, column] = value
            average[output, column] += fraction * (value - average[output, column])


@serial
def _descend_shard(
    table: Table,
    visits: Visits,
    loss: Loss,
    columns: ColumnMap,
    penalties: Reals,
    bias_rate: float,
    schedule: Schedule,
    shared_iterate: Reals,
    shared_average: Reals,
) -> float:
    iterate = shared_iterate.copy()  # Threads would fight over the cache line where two shards meet.
    average = shared_average.copy()
    outputs = len(iterate)
    buffer = _one_row_buffer(table, columns)
    scores = np.empty(outputs)
    slopes = np.empty((1, outputs))
    total = 0.0
    for block in range(len(schedule.rates)):
        lr = schedule.rates[block]
        start, stop = block_bounds(block, len(schedule.rates), len(visits.rows))
        for position in range(start, stop):
            prefetch_example(loss.targets, visits, position)
            prefetch_part(table, visits, position, 0, 3)
            example = visits.examples[position]
            squared_length = _standardise(table, visits.rows[position], columns, buffer, 0)
            prefetch_part(table, visits, position, 1, 3)
            for output in range(outputs):
                scores[output] = dot(buffer, 0, iterate, output) + iterate[output, -1]
                slopes[0, output] = scores[output]
            prefetch_part(table, visits, position, 2, 3)
            total += differentiate(loss, example, slopes, 0, range(outputs))
            _damp(loss, example, scores, slopes, lr * (squared_length + bias_rate))
            for output in range(outputs):
                if slopes[0, output] != 0:
                    add(buffer, 0, -lr * slopes[0, output], iterate, output)
                    iterate[output, -1] -= lr * bias_rate * slopes[0, output]
        _shrink_and_average(iterate, average, penalties, lr * (stop - start), schedule.blends[block])
    for output in range(outputs):
        for column in range(iterate.shape[1]):
            shared_iterate[output, column] = iterate[output, column]
            shared_average[output, column] = average[output, column]
    return total


@threaded
def descend(
    threads: int,
    table: Table,
    visits: Visits,
    loss: Loss,
    columns: ColumnMap,
    penalties: Reals,
    bias_rate: float,
    schedule: Schedule,
    shards: Shards,
    losses: Reals,
) -> None:
    """Run SGD in each shard, on its own part of the standardised rows, and add to `losses` the sums that they met.

    Each column has its own factor in `penalties`, so shrinking touches every weight, as averaging does. Both are
    therefore done once for a block of rows, and `schedule` has an entry for each block of a shard.
    """
    for shard in prange(len(losses)):
        start, stop = block_bounds(shard, len(losses), len(visits.rows))
        own = Visits(visits.rows[start:stop], visits.examples[start:stop])
        iterate = shards.iterates[shard]
        average = shards.averages[shard]
        losses[shard] += _descend_shard(table, own, loss, columns, penalties, bias_rate, schedule, iterate, average)
