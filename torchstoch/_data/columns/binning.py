"""Where to cut a column of numbers. What comes out holds no value that only a few rows have."""

import math
from itertools import pairwise
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .bins import Bins, Numbers, on_grid, slope_for

LEAST_ROWS = 5
"""A model keeps no value or label that fewer rows share, and no bin holds fewer."""

FEW_VALUES = 20
"""In a column with no more than this many, each value has a bin of its own."""

_MOST_COMMON_VALUES = 100  # So many also have, if none is rare.
_MOST_PILES = 32
_LEAST_PILE_SHARE = 0.001
_MOST_RANK_BINS = 64
_MOST_BINS = 128
_SPREAD = 1.5  # Edges at Φ(√3 Φ⁻¹(k / K)) least distort a normal column (Panter and Dite); less leaves more rows a bin.
_LEAST_GAIN = 8.0  # Nats. The best of a few hundred splits of an even bin seldom gains so much by chance.
_BLOCK_SHARE = 1 / 40  # Of the rows between a block and the nearest end of the column, or void within it.
_VOID_SHARE = 0.02  # Of the range.
_MOST_DIGITS = 13

Counts = NDArray[np.int64]


def fit_bins(values: Numbers, steps: tuple[float, ...] | None = None) -> Bins:
    """Return the bins for a column's known `values`, whose precision is one of `steps`, if any are given.

    The sorted values are first parted into blocks: a pile, or a few rows between two round numbers. Bins are runs of
    blocks. They are cut around each pile, then at fixed ranks, and then wherever an even spread within a bin would
    misplace its rows, as across a void between clusters or in a long tail.
    """
    distinct, counts = np.unique(values, return_counts=True)
    step = _precision(distinct, counts, steps)
    distinct, positions = np.unique(on_grid(distinct, step), return_inverse=True)
    counts = np.bincount(positions, counts).astype(np.int64)
    is_pile = _piles(distinct, counts, step)
    lowest = -_upper_edge(-distinct[::-1], counts[::-1], step)
    edges = np.array([lowest, *_block_edges(distinct, counts, is_pile, step), _upper_edge(distinct, counts, step)])

    blocks = np.searchsorted(edges[1:-1], distinct)
    rows = np.bincount(blocks, counts, len(edges) - 1)
    holds_pile = np.bincount(blocks, is_pile, len(rows)) > 0
    cuts = {0, len(rows), *np.flatnonzero(holds_pile), *np.flatnonzero(holds_pile) + 1}
    cuts |= _cuts_by_rank(rows * ~holds_pile)
    _cut_uneven_bins(cuts, edges, rows)
    edges = edges[sorted(cuts)]

    bounds = [0, *np.searchsorted(distinct, edges[1:-1], "right"), len(distinct)]
    parts = [slice(*each) for each in pairwise(bounds)]
    laws = [
        _law(distinct[part], counts[part], is_pile[part], *ends)
        for part, ends in zip(parts, pairwise(edges.tolist()), strict=True)
    ]
    bin_rows, piles, piled_rows, slopes = zip(*laws, strict=True)
    return Bins(tuple(edges.tolist()), bin_rows, piles, piled_rows, slopes, step)


def _precision(distinct: Numbers, counts: Counts, steps: tuple[float, ...] | None) -> float:
    """Return the largest round number of which all the values, but for a rare few, are multiples."""
    sizes = abs(distinct[distinct != 0])
    top = math.floor(math.log10(np.median(sizes))) if len(sizes) else 0
    if steps is None:
        steps = tuple(float(f"{lead}e{power}") for power in range(top, top - _MOST_DIGITS, -1) for lead in (5, 2.5, 1))
        if len(distinct) < 2 * LEAST_ROWS:  # So few may share a factor by chance, and it could be one of them.
            steps = tuple(step for step in steps if step <= 1 and f"{step:e}"[0] == "1") or steps
    exceptions = min(LEAST_ROWS - 1, counts.sum() // 100)

    def fits(step: float, part: slice) -> bool:
        is_off = ~np.isclose(on_grid(distinct[part], step), distinct[part], rtol=1e-15, atol=0)
        return counts[part][is_off].sum() <= exceptions

    some = slice(None, None, 1 + len(distinct) // 100)
    return next((step for step in steps if step > 1e-290 and fits(step, some) and fits(step, slice(None))), 0.0)


def _piles(distinct: Numbers, counts: Counts, step: float) -> NDArray[np.bool_]:
    """Return which values have far more rows than those next to them would suggest."""
    are_all_common = counts[counts < LEAST_ROWS].sum() < LEAST_ROWS and len(distinct) <= _MOST_COMMON_VALUES
    if len(distinct) <= FEW_VALUES or are_all_common:
        return counts >= LEAST_ROWS
    nearness = step / np.diff(distinct)
    around = (np.append(0, counts[:-1] * nearness) + np.append(counts[1:] * nearness, 0)) / 2
    around[[0, -1]] *= 2
    least = np.maximum(2 * around + 3 * np.sqrt(around), max(LEAST_ROWS, _LEAST_PILE_SHARE * counts.sum()))
    is_pile = counts >= least
    is_pile[np.argsort(-counts * is_pile, kind="stable")[_MOST_PILES:]] = False
    return is_pile


def _rounded(target: float, low: float, high: float, step: float) -> float:
    """Return `target` with as few digits as leave it at least `low` and below `high`."""
    for digits in range(17):
        candidate = float(on_grid(np.float64(f"{target:.{digits}e}"), step))
        if (low <= candidate if step else low < candidate) and candidate < high:
            return candidate
    return low


def _upper_edge(distinct: Numbers, counts: Counts, step: float) -> float:
    """Return the greatest value, if enough rows share it, and otherwise a round number among the few below it."""
    if counts[-1] >= LEAST_ROWS or len(distinct) == 1:
        return float(distinct[-1]) + step / 2
    from_top = np.cumsum(counts[::-1])
    depth = min(LEAST_ROWS, (from_top[-1] + 1) // 2)
    low, target = (distinct[-1 - max(1, np.searchsorted(from_top, rank))] for rank in (depth, (depth + 1) // 2))
    return _rounded(target, low, distinct[-1], step) + step / 2


def _block_edges(distinct: Numbers, counts: Counts, is_pile: NDArray[np.bool_], step: float) -> list[float]:
    """Return edges that part each pile from the rest, and the rest into blocks of enough rows.

    Rows that are too few for a block of their own join the pile before them, or at the start the one after.
    """
    before = np.append(0, np.cumsum(counts))
    voids = np.flatnonzero(np.diff(distinct) > _VOID_SHARE * (distinct[-1] - distinct[0])) + 1
    shores = before[[0, *voids, -1]]
    edges: list[float] = []

    def cut(first: int, last: int) -> int:
        """Add an edge before one of the values from `first` to `last`, and return which."""
        low, high = distinct[first - 1], distinct[last]
        middle = (first + last) // 2
        target = distinct[middle - 1] / 2 + (distinct[middle] - step) / 2
        edges.append(_rounded(target, low, high, step) + step / 2)
        return int(np.searchsorted(distinct, edges[-1], "right").clip(first, last))

    for pile, stop in pairwise([-1, *np.flatnonzero(is_pile).tolist(), len(distinct)]):
        start = pile + 1
        if before[stop] - before[start] >= LEAST_ROWS:
            if start:
                cut(start, start)
            last_start = np.searchsorted(before, before[stop] - LEAST_ROWS, "right") - 1
            while True:
                size = max(LEAST_ROWS, _BLOCK_SHARE * abs(shores - before[start]).min())
                first, last = np.searchsorted(before, [before[start] + size, before[start] + 2 * size]).tolist()
                if first > last_start:
                    break
                start = cut(first, min(max(first, last - 1), last_start))
        elif pile < 0:
            continue
        if stop < len(distinct):
            cut(stop, stop)
    return edges


def _cuts_by_rank(rows: Counts) -> set[int]:
    """Return the edges of blocks that are nearest to fixed ranks, of which more rows get more."""
    count = min(_MOST_RANK_BINS, math.ceil(1.5 * math.sqrt(rows.sum())))
    normal = NormalDist()
    ranks = [rows.sum() * normal.cdf(_SPREAD * normal.inv_cdf(cut / count)) for cut in range(1, count)]
    before = np.append(0, np.cumsum(rows))
    return {int(abs(before - rank).argmin()) for rank in ranks}


def _cut_uneven_bins(cuts: set[int], edges: Numbers, rows: Counts) -> None:
    """Add the cuts that most raise the likelihood of the histogram, Σ rows × log(rows / width)."""
    before = np.append(0, np.cumsum(rows))

    def score(starts: Any, stops: Any) -> Numbers:
        held = before[stops] - before[starts]
        return held * (np.log(held) - np.log(edges[stops] - edges[starts]))

    def best_cut(start: int, stop: int) -> tuple[float, int]:
        inner = np.arange(start + 1, stop)
        gains = score(start, inner) + score(inner, stop) - score(start, stop) if len(inner) else [0.0]
        return float(np.max(gains)), start + 1 + int(np.argmax(gains))

    while len(cuts) <= _MOST_BINS:
        gain, cut = max(best_cut(*each) for each in pairwise(sorted(cuts)))
        if gain < _LEAST_GAIN:
            return
        cuts.add(cut)


def _law(
    distinct: Numbers, counts: Counts, is_pile: NDArray[np.bool_], low: float, high: float
) -> tuple[int, float | None, int, float]:
    """Return the rows of one bin, its pile, the rows of that, and its slope."""
    others = counts * ~is_pile
    slope = 0.0
    if others.sum() >= LEAST_ROWS and high > low:
        positions = (distinct.clip(low, high) - low) / (high - low)
        slope = slope_for((others @ positions + 0.5) / (others.sum() + 1))
    pile = float(distinct[is_pile][0]) if is_pile.any() else None
    return int(counts.sum()), pile, int(counts[is_pile].sum()), slope
