"""One row of a table, dense or sparse, and the loss of a linear model on it.

A table is a contiguous matrix, or the three arrays of CSR form. The first four functions have a body for each,
which Numba picks by type, and everything else is written once on top of them. Indices are unsigned, which
spares Numba's test for negative ones.
"""

import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.extending import overload
from numpy.typing import NDArray

from ..simd.compiler import UNCOUNTED, inline
from ..simd.lanes import WIDTH, prefetch, prefetch_line
from .losses import HINGE, SQUARED

Table = Any
Reals = NDArray[Any]

# Sums may be reordered into vectors, but NaN must still spread, for that is how bad data is noticed.
_vectorised = numba.njit(**UNCOUNTED, fastmath={"reassoc", "contract"})


def _or_sparse(sparse: Callable[..., Any]) -> Callable[[Any], Any]:
    def register(dense: Any) -> Any:
        def choose(table, row, at):  # type: ignore[no-untyped-def]  # Numba wants all three signatures alike.
            body = dense if isinstance(table, types.Array) else sparse
            compiled = inline(body)
            return lambda table, row, at: compiled(table, row, at)

        overload(dense, jit_options={"forceinline": True, "_nrt": False})(choose)
        return dense

    return register


@_or_sparse(lambda table, row, end: np.uint64(table[0][row + end]))
def _edge(table: Table, row: int, end: int) -> Any:
    """Where a row's entries start, or with `end` = 1 where they stop."""
    return np.uint64(end * table.shape[1])


@_or_sparse(lambda table, row, at: (np.uint64(table[1][at]), table[2][at]))
def entry(table: Table, row: int, at: int) -> tuple[int, float]:
    """A column and the value in it."""
    return at, table[np.uint64(row), at]


@_or_sparse(lambda table, row, at: (prefetch(table[1], (at,)), prefetch(table[2], (at,)))[0])
def _fetch(table: Table, row: int, at: int) -> Any:
    return prefetch(table, (row, at))


@_or_sparse(lambda table, row, at: prefetch_line(table[0], (row,)))
def fetch_edges(table: Table, row: int, at: int) -> Any:
    """Start to bring in what `fetch_row` will need: where a sparse row lies, or a dense one's pages."""
    prefetch_line(table, (row, 0))
    prefetch_line(table, (row, table.shape[1] - 1))


@inline
def entries(table: Table, row: int) -> range:
    return range(_edge(table, row, 0), _edge(table, row, 1))


@inline
def fetch_row(table: Table, row: int) -> None:
    """Rows come in random order, which the hardware cannot foresee."""
    for at in range(np.int64(_edge(table, row, 0)), np.int64(_edge(table, row, 1)) + WIDTH // 2, WIDTH):
        _fetch(table, row, at)


@_vectorised
def dot(table: Table, row: int, vectors: Reals, which: int) -> float:
    total = vectors.dtype.type(0)
    for at in entries(table, row):
        column, value = entry(table, row, at)
        total += value * vectors[np.uint64(which), column]
    return total


@_vectorised
def dot_both(table: Table, row: int, vectors: Reals, which: int, other: int) -> tuple[float, float]:
    """Two calls of `dot` in one reading of the row."""
    total = other_total = vectors.dtype.type(0)
    for at in entries(table, row):
        column, value = entry(table, row, at)
        total += value * vectors[np.uint64(which), column]
        other_total += value * vectors[np.uint64(other), column]
    return total, other_total


@_vectorised
def add(table: Table, row: int, factor: float, vectors: Reals, which: int) -> None:
    """Add `factor` times a row to `vectors[which]`."""
    scale = vectors.dtype.type(factor)
    for at in entries(table, row):
        column, value = entry(table, row, at)
        vectors[np.uint64(which), column] += scale * value


@_vectorised
def add_to_both(table: Table, row: int, factor: float, second: float, vectors: Reals, which: int, other: int) -> None:
    """Two calls of `add` in one reading of the row."""
    scale = vectors.dtype.type(factor)
    other_scale = vectors.dtype.type(second)
    for at in entries(table, row):
        column, value = entry(table, row, at)
        vectors[np.uint64(which), column] += scale * value
        vectors[np.uint64(other), column] += other_scale * value


@_vectorised
def squared_length(table: Table, row: int) -> float:
    total = 0.0
    for at in entries(table, row):
        total += np.float64(entry(table, row, at)[1]) ** 2
    return total


@inline
def differentiate(loss: int, scores: Reals, at: int, own: range, targets: Reals, shares: Reals, example: int) -> float:
    """Return an example's loss, and replace `scores[at]` with its derivatives, both times the example's share.

    Only the outputs in `own` count. For the logistic loss, which ties them together, that must be all of them.
    """
    outputs = scores.shape[1]
    share = shares[example] if len(shares) else 1.0
    label = targets[example, 0]
    total = 0.0
    if loss == SQUARED:
        for output in own:
            miss = scores[at, output] - targets[example, output]
            total = total + miss * miss / 2
            scores[at, output] = share * miss
    elif loss == HINGE:
        for output in own:
            sign = 1.0 if label == (output if outputs > 1 else 1) else -1.0
            shortfall = 1 - sign * scores[at, output]
            total = total + shortfall * (shortfall > 0)
            scores[at, output] = -sign * share * (shortfall > 0)
    elif outputs == 1:
        sign = 2.0 * label - 1
        against = -sign * scores[at, 0]
        decay = math.exp(-abs(against))
        total = against * (against > 0) + math.log1p(decay)
        scores[at, 0] = -sign * share * (1 if against > 0 else decay) / (1 + decay)
    else:
        peak = scores[at, 0]
        mass = 0.0
        for output in range(outputs):
            peak = max(peak, scores[at, output])
        total = peak - scores[at, int(label)]
        for output in range(outputs):
            scores[at, output] = math.exp(scores[at, output] - peak)
            mass += scores[at, output]
        for output in range(outputs):
            scores[at, output] = share * (scores[at, output] / mass - (output == label))
        total += math.log(mass)
    return share * total
