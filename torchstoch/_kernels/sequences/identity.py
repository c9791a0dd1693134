"""Counting the sequences that are like each other."""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ..simd.compiler import threaded

_TILE = 2048  # Sequences whose counts of matches stay in cache.


@threaded
def count_neighbours(
    threads: int, queries: NDArray[np.int16], by_site: NDArray[np.int16], least_matches: int, counts: NDArray[np.int64]
) -> None:
    """Add to `counts` the sequences that match each query at enough sites. `by_site` has shape (sites, sequences)."""
    sites, sequences = by_site.shape
    for query in prange(len(queries)):
        matches = np.empty(_TILE, np.uint16)
        for start in range(0, sequences, _TILE):
            size = min(_TILE, sequences - start)
            matches[:] = 0
            for site in range(sites):
                letters = by_site[site, start : start + size]
                letter = queries[query, site]
                for other in range(size):
                    matches[other] += np.uint16(letters[other] == letter)
            for other in range(size):
                counts[query] += matches[other] >= least_matches
