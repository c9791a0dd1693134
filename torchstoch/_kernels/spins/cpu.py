"""Single-flip kernels for sparse quadratic models, with the couplings in CSR form. Each thread takes whole chains."""

import numpy as np
from numba import prange
from numpy.typing import NDArray

from ..simd.compiler import inline, serial, threaded
from ..simd.lanes import WIDTH, store
from ..simd.logistic import log
from ..simd.rng import uniform

Starts = NDArray[np.uint64]
Columns = NDArray[np.uint32]
Reals = NDArray[np.float64]
Spins = NDArray[np.int8]

# Drawing noise costs more than the rest of a cold sweep. Annealing need not be exact, so it uses each draw this
# many times, shifted along the spins.
_REUSE = 8


@inline
def _field(starts: Starts, columns: Columns, bonds: Reals, spins: Spins, node: int) -> float:
    total = 0.0
    for entry in range(starts[node], starts[node + 1]):
        total += bonds[entry] * spins[columns[entry]]
    return total


@threaded
def heat_bath(
    threads: int, starts: Starts, columns: Columns, bonds: Reals, fields: Reals, spins: Spins, beta: float, seed: int
) -> None:
    for chain in prange(len(spins)):
        own = spins[chain]
        noise = np.empty(WIDTH, np.float32)
        for node in range(len(own)):
            if node % WIDTH == 0:
                chance = uniform(seed, 0, chain, node // WIDTH)
                store(noise, (0,), log(chance / (1 - chance)))
            field = fields[node] + _field(starts, columns, bonds, own, node)
            own[node] = 1 if 2 * beta * field > noise[node % WIDTH] else -1


@threaded
def cool(
    threads: int,
    starts: Starts,
    columns: Columns,
    bonds: Reals,
    fields: Reals,
    spins: Spins,
    best: Spins,
    values: Reals,
    best_values: Reals,
    temperatures: Reals,
    history: Reals,
    seed: int,
) -> None:
    """Each spin's field is kept up to date, so a rejected flip, as most are, costs one comparison."""
    size = len(fields)
    for chain in prange(len(spins)):
        own = spins[chain]
        local = np.empty(size)
        value = values[chain]
        noise = np.empty(size + (_REUSE + 1) * WIDTH, np.float32)
        for node in range(size):
            local[node] = fields[node] + _field(starts, columns, bonds, own, node)
        for sweep in range(len(temperatures)):
            if sweep % _REUSE == 0:
                for tile in range(len(noise) // WIDTH):
                    store(noise, (tile * WIDTH,), -0.5 * log(uniform(seed, sweep, chain, tile)))
            shifted = noise[sweep % _REUSE * (WIDTH - 1) :]
            temperature = temperatures[sweep]
            for spin in range(np.uint64(size)):
                if own[spin] * local[spin] < temperature * shifted[spin]:
                    change = -2.0 * own[spin]
                    own[spin] = -own[spin]
                    value = value + change * local[spin]
                    for entry in range(starts[spin], starts[spin + np.uint64(1)]):
                        local[columns[entry]] += change * bonds[entry]
            history[chain, sweep] = value
            if value > best_values[chain]:
                best_values[chain] = value
                for node in range(size):
                    best[chain, node] = own[node]


@serial
def colour(starts: Starts, columns: Columns) -> NDArray[np.int64]:
    """Give each node, in order, the lowest colour that none of its neighbours has."""
    size = len(starts) - 1
    colours = np.full(size, size)
    last_seen_by = np.full(size + 1, -1)
    for node in range(size):
        for entry in range(starts[node], starts[node + 1]):
            last_seen_by[colours[columns[entry]]] = node
        colours[node] = 0
        while last_seen_by[colours[node]] == node:
            colours[node] += 1
    return colours
