"""Variational Bayes for a low-rank model, with a Gaussian of its own for each bias and factor."""

import numpy as np
from numba import prange

from ..simd.compiler import serial, threaded
from ..simd.lanes import prefetch
from .arguments import Indices, Posterior, Reals, Runs
from .examples import vectorised

_PASSES = 3  # Of coordinate descent, for each reading of a row's entries.
_TASKS = 64
_ENTRIES_AHEAD = 8
_LEAST_MEAN = 1e-12  # An unused factor decays geometrically, and arithmetic on subnormal numbers is very slow.


@serial
def sort_into_runs(rows: Indices, columns: Indices, values: Reals, counts: Indices) -> Runs:
    """Return the entries by row, given how many each row has."""
    starts = np.zeros(len(counts) + 1, np.int64)
    starts[1:] = np.cumsum(counts)
    ends = starts.copy()
    partners = np.empty(len(values), np.uint32)
    ordered = np.empty_like(values)
    for at in range(len(values)):
        partners[ends[rows[at]]] = columns[at]
        ordered[ends[rows[at]]] = values[at]
        ends[rows[at]] += 1
    return Runs(starts, partners, ordered)


@vectorised
def _dot(table: Reals, one: int, other: int, count: int) -> float:
    total = table.dtype.type(0)
    for at in range(count):
        total += table[one, at] * table[other, at]
    return total


@vectorised
def _subtract(table: Reals, target: int, source: int, multiple: float, count: int) -> None:
    rounded = table.dtype.type(multiple)
    for at in range(count):
        table[target, at] -= rounded * table[source, at]


@serial
def _update_task(task: int, runs: Runs, own: Posterior, other: Posterior, noise: float, errors: Reals) -> None:
    """Each row is a ridge regression on its partners' means, and their variances add to its penalty."""
    rows, width = own.means.shape
    longest = 0
    for row in range(task, rows, _TASKS):
        longest = max(longest, runs.starts[row + 1] - runs.starts[row])
    table = np.empty((width + 1, longest), own.means.dtype)  # A line for each coefficient, then the residuals.
    table[0] = 1
    doubts = np.empty(width)
    squares = np.empty(width)
    for row in range(task, rows, _TASKS):
        start = runs.starts[row]
        count = runs.starts[row + 1] - start
        doubts[:] = 0
        for at in range(count):
            ahead = runs.partners[min(start + at + _ENTRIES_AHEAD, len(runs.partners) - 1)]
            prefetch(other.means, (ahead,))
            prefetch(other.variances, (ahead,))
            partner = runs.partners[start + at]
            table[width, at] = runs.values[start + at] - other.means[partner, 0]
            for part in range(width - 1):
                table[part + 1, at] = other.means[partner, part + 1]
            for part in range(width):
                doubts[part] += other.variances[partner, part]
        uncertainty = doubts[0]
        doubts[0] = 0  # A bias multiplies 1, not its partner's bias.
        for part in range(width):
            squares[part] = _dot(table, part, part, count)
            prior = own.priors[part]
            own.variances[row, part] = noise * prior / (noise + prior * (squares[part] + doubts[part]))
            _subtract(table, width, part, own.means[row, part], count)
        for _ in range(_PASSES):
            for part in range(width):
                before = own.means[row, part]
                mean = (_dot(table, part, width, count) + squares[part] * before) * own.variances[row, part] / noise
                own.means[row, part] = mean if abs(mean) > _LEAST_MEAN else 0
                _subtract(table, width, part, own.means[row, part] - before, count)
        for part in range(width):
            uncertainty += own.variances[row, part] * (squares[part] + doubts[part])
            uncertainty += own.means[row, part] ** 2 * doubts[part]
        errors[0, row] = _dot(table, width, width, count)
        errors[1, row] = uncertainty


@threaded
def update_rows(threads: int, runs: Runs, own: Posterior, other: Posterior, noise: float, errors: Reals) -> None:
    """Improve the posterior of every row, given that of the columns and the variance of the `noise`.

    `errors`, of shape (2, rows), receives the squared errors of the means, and what the variances add to them.
    """
    for task in prange(_TASKS):
        _update_task(np.int64(task), runs, own, other, noise, errors)
