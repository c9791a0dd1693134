"""One row of a table, dense or sparse, and the loss of a linear model on it.

A few functions have a body for each layout, which Numba picks by type, and everything else is written once on top of
them. Indices are unsigned, which spares Numba's test for negative ones.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload

from ..simd.compiler import UNCOUNTED, inline
from ..simd.lanes import WIDTH, prefetch, prefetch_line
from .arguments import Loss, Reals, Table, Visits
from .losses import HINGE, SQUARED

_ROWS_AHEAD = 2

# Sums may be reordered into vectors, but NaN must still spread, for that is how bad data is noticed.
vectorised = numba.njit(**UNCOUNTED, fastmath={"reassoc", "contract"})


def by_layout(dense: Any, sparse: Any, allocates: bool = False) -> Callable[..., Any]:
    """Return a function for kernels that calls `dense` or `sparse`, as suits the table that is its first argument."""

    def either(table: Table, *rest: Any) -> Any:
        raise NotImplementedError("only compiled code can call this")

    @overload(either, jit_options={"forceinline": True, "_nrt": allocates})
    def choose(table, *rest):  # type: ignore[no-untyped-def]  # Numba wants this signature to match the lambda's.
        body = dense if isinstance(table, types.Array) else sparse
        return lambda table, *rest: body(table, *rest)

    return either


@inline
def _dense_span(table: Table, row: int) -> tuple[Any, Any]:
    return np.uint64(0), np.uint64(table.shape[1])


@inline
def _sparse_span(table: Table, row: int) -> tuple[Any, Any]:
    return np.uint64(table.starts[row]), np.uint64(table.starts[row + 1])


@inline
def _dense_entry(table: Table, row: int, at: int) -> tuple[Any, float]:
    return at, table[np.uint64(row), at]


@inline
def _sparse_entry(table: Table, row: int, at: int) -> tuple[Any, float]:
    return np.uint64(table.columns[at]), table.values[at]


@inline
def _locate_dense(table: Table, row: int) -> None:
    prefetch_line(table, (row, 0))  # Its pages must be looked up before they can be read.
    prefetch_line(table, (row, table.shape[1] - 1))


@inline
def _locate_sparse(table: Table, row: int) -> None:
    prefetch_line(table.starts, (row,))


@inline
def _offsets_of_part(length: int, part: int, parts: int) -> range:
    """Return where the prefetches of one part of a row begin. They go past its end, for it may begin inside a line."""
    count = (length + WIDTH // 2 + WIDTH - 1) // WIDTH
    return range(part * count // parts * WIDTH, (part + 1) * count // parts * WIDTH, WIDTH)


@inline
def _prefetch_dense(table: Table, row: int, part: int, parts: int) -> None:
    for offset in _offsets_of_part(table.shape[1], part, parts):
        prefetch(table, (row, offset))


@inline
def _prefetch_sparse(table: Table, row: int, part: int, parts: int) -> None:
    start = table.starts[row]
    for offset in _offsets_of_part(table.starts[row + 1] - start, part, parts):
        prefetch(table.columns, (start + offset,))
        prefetch(table.values, (start + offset,))


_span = by_layout(_dense_span, _sparse_span)
_locate = by_layout(_locate_dense, _locate_sparse)
_prefetch = by_layout(_prefetch_dense, _prefetch_sparse)
entry = by_layout(_dense_entry, _sparse_entry)
"""Returns the column and the value at one of the positions that `entries` lists."""


@inline
def entries(table: Table, row: int) -> range:
    """Return the positions of a row's entries."""
    start, stop = _span(table, row)
    return range(start, stop)


@inline
def prefetch_part(table: Table, visits: Visits, position: int, part: int, parts: int) -> None:
    """Start to fetch one of the `parts` of a row that comes after `position`.

    A core can wait for only so many cache lines at once, so it stalls less if it has work to do between the parts.
    """
    last = len(visits.rows) - 1
    if part == 0:
        _locate(table, visits.rows[min(position + 3 * _ROWS_AHEAD, last)])
    _prefetch(table, visits.rows[min(position + _ROWS_AHEAD, last)], part, parts)


@inline
def prefetch_rows(table: Table, visits: Visits, position: int) -> None:
    """Start to fetch the rows that come after `position`, unless they are in order, which the hardware foresees."""
    if visits.rows[min(position + _ROWS_AHEAD, len(visits.rows) - 1)] != visits.rows[position] + _ROWS_AHEAD:
        prefetch_part(table, visits, position, 0, 1)


@inline
def prefetch_example(per_example: Reals, visits: Visits, position: int) -> None:
    """Do as `prefetch_rows` does, for an array with a row for each example."""
    prefetch_line(per_example, (visits.examples[min(position + _ROWS_AHEAD, len(visits.rows) - 1)],))


@inline
def look_ahead(table: Table, visits: Visits, per_example: Reals, position: int) -> None:
    """Call `prefetch_rows` and `prefetch_example`."""
    prefetch_rows(table, visits, position)
    prefetch_example(per_example, visits, position)


@vectorised
def dot(table: Table, row: int, vectors: Reals, which: int) -> float:
    """Return the product of a row and `vectors[which]`, in the precision of the vectors."""
    total = vectors.dtype.type(0)
    for at in entries(table, row):
        column, value = entry(table, row, at)
        total += value * vectors[np.uint64(which), column]
    return total


@vectorised
def dot_both(table: Table, row: int, vectors: Reals, which: int, other: int) -> tuple[float, float]:
    """Make two calls of `dot` in one reading of the row."""
    total = vectors.dtype.type(0)
    other_total = vectors.dtype.type(0)
    for at in entries(table, row):
        column, value = entry(table, row, at)
        total += value * vectors[np.uint64(which), column]
        other_total += value * vectors[np.uint64(other), column]
    return total, other_total


@vectorised
def add(table: Table, row: int, factor: float, vectors: Reals, which: int) -> None:
    """Add `factor` times a row to `vectors[which]`."""
    scale = vectors.dtype.type(factor)
    for at in entries(table, row):
        column, value = entry(table, row, at)
        vectors[np.uint64(which), column] += scale * value


@vectorised
def add_to_both(table: Table, row: int, factor: float, other_factor: float, vectors: Reals, which: int) -> None:
    """Call `add` for `which`, and for its twin in the second half of `vectors`, in one reading of the row."""
    scale = vectors.dtype.type(factor)
    other_scale = vectors.dtype.type(other_factor)
    other = len(vectors) // 2 + which
    for at in entries(table, row):
        column, value = entry(table, row, at)
        vectors[np.uint64(which), column] += scale * value
        vectors[np.uint64(other), column] += other_scale * value


@vectorised
def squared_length(table: Table, row: int) -> float:
    total = 0.0
    for at in entries(table, row):
        total += np.float64(entry(table, row, at)[1]) ** 2
    return total


@inline
def weight_of(loss: Loss, example: int) -> float:
    return loss.sample_weight[example] if len(loss.sample_weight) else 1.0


@inline
def sign_of(loss: Loss, example: int, output: int, outputs: int) -> float:
    """Return 1 if the example is in the class of `output`, and otherwise −1. A lone output is of the second class."""
    return 1.0 if loss.targets[example, 0] == (output if outputs > 1 else 1) else -1.0


@inline
def differentiate(loss: Loss, example: int, scores: Reals, at: int, active: range) -> float:
    """Return an example's loss, and replace `scores[at]` with its derivatives, both times the example's weight.

    Only the outputs in `active` count. For the logistic loss, which ties them together, that must be all of them.
    """
    outputs = scores.shape[1]
    weight = weight_of(loss, example)
    total = 0.0
    if loss.kind == SQUARED:
        for output in active:
            residual = scores[at, output] - loss.targets[example, output]
            total += residual * residual / 2
            scores[at, output] = weight * residual
    elif loss.kind == HINGE:
        for output in active:
            sign = sign_of(loss, example, output, outputs)
            shortfall = 1 - sign * scores[at, output]
            total += shortfall * (shortfall > 0)
            scores[at, output] = -sign * weight * (shortfall > 0)
    elif outputs == 1:
        sign = sign_of(loss, example, 0, 1)
        margin = sign * scores[at, 0]
        odds = math.exp(-abs(margin))
        total = math.log1p(odds) - margin * (margin < 0)
        scores[at, 0] = -sign * weight * (1 if margin < 0 else odds) / (1 + odds)
    else:
        label = int(loss.targets[example, 0])
        peak = scores[at, 0]
        for output in range(outputs):
            peak = max(peak, scores[at, output])
        total = peak - scores[at, label]
        mass = 0.0
        for output in range(outputs):
            scores[at, output] = math.exp(scores[at, output] - peak)
            mass += scores[at, output]
        for output in range(outputs):
            scores[at, output] = weight * (scores[at, output] / mass - (output == label))
        total += math.log(mass)
    return weight * total
