"""Finding the sequences that are like each other."""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ..simd.compiler import threaded

_TILE = 2048  # Sequences whose counts of matches stay in cache.


@threaded
def find_neighbours(
    threads: int, queries: NDArray[np.int16], by_site: NDArray[np.int16], identity: float, alike: NDArray[np.bool_]
) -> None:
    """Mark in `alike` the sequences that match each query at this fraction of the sites that both know.

    `by_site` has shape (sites, sequences), and `alike` (queries, sequences). An unknown letter is −1.
    """
    sites, sequences = by_site.shape
    for query in prange(len(queries)):
        matches = np.empty(_TILE, np.uint16)
        compared = np.empty(_TILE, np.uint16)
        for start in range(0, sequences, _TILE):
            size = min(_TILE, sequences - start)
            matches[:] = 0
            compared[:] = 0
            for site in range(sites):
                letters = by_site[site, start : start + size]
                letter = queries[query, site]
                if letter >= 0:
                    for other in range(size):
                        matches[other] += np.uint16(letters[other] == letter)
                        compared[other] += np.uint16(letters[other] >= 0)
            for other in range(size):
                alike[query, start + other] = matches[other] >= max(1.0, identity * compared[other] - 1e-9)
