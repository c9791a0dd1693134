"""Rows that are copies of each other, or nearly, and held-out sets that keep such rows together."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._progress import Bar

Indices = NDArray[np.int64]

_PIECE_COMPARISONS = 2**31
_LEAST_SITES = 64  # Shorter sequences count as so long, which bounds the memory of a piece.
_CHANCE = 1e-3


class Neighbours(NamedTuple):
    """For each sequence, how many are like it, itself included, and the group that chains of likeness put it in."""

    counts: Indices
    groups: Indices


def neighbours(letters: NDArray[np.int16], identity: float, progress: bool, with_groups: bool = True) -> Neighbours:
    """Compare all pairs of sequences, over the sites that both know. An unknown letter is −1."""
    from .._kernels.sequences.identity import find_neighbours

    rows, sites = letters.shape
    by_site = np.ascontiguousarray(letters.T)
    counts = np.zeros(rows, np.int64)
    groups = np.arange(rows)
    size = max(16, _PIECE_COMPARISONS // max(rows * max(sites, _LEAST_SITES), 1))
    with Bar(desc="sequence weights", total=rows, delay=1, leave=False, disable=not progress) as bar:
        for start in range(0, rows, size):
            queries = letters[start : start + size]
            alike = np.empty((len(queries), rows), bool)
            find_neighbours(queries, by_site, float(identity), alike)
            counts[start : start + size] = found = np.count_nonzero(alike, 1).clip(min=1)
            for row in np.flatnonzero(found > 1) if with_groups else ():
                joined = groups[alike[row]]
                if joined.min() < joined.max():
                    groups[np.isin(groups, joined)] = joined.min()
            bar.update(len(queries))
    return Neighbours(counts, groups)


def copies(codes: NDArray[np.int32]) -> Indices:
    """Return a group for each row of a table. Equal rows share one, unless independent rows might well be equal."""
    chances = [np.square(np.bincount(column + 1) / len(column)).sum() for column in codes.T]
    if len(codes) * np.prod(chances) > _CHANCE:
        return np.arange(len(codes))
    rows = np.ascontiguousarray(codes).view(f"V{codes.shape[1] * codes.itemsize}")[:, 0]
    _, first, positions = np.unique(rows, return_index=True, return_inverse=True)
    return first[positions]


def hold_out(groups: Indices, count: int) -> NDArray[np.bool_]:
    """Return which rows to hold out: whole groups, taken at random while they fit in `count`. It is always the same."""
    _, positions, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    is_taken = np.zeros(len(sizes), bool)
    for group in np.random.default_rng(0).permutation(len(sizes)).tolist():
        if sizes[group] <= count:
            is_taken[group] = True
            if not (count := count - sizes[group]):
                break
    return is_taken[positions]
