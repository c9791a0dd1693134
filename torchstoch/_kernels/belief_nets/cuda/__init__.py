"""The back end for CUDA GPUs: Triton kernels, replayed as CUDA graphs."""

from typing import NamedTuple

from ...._units.binary import BinaryUnits
from ...._units.mixed import CategoricalUnits
from ...._units.spin import SpinUnits

KINDS = (BinaryUnits, SpinUnits, CategoricalUnits)
"""The kinds of visible unit that this back end has kernels for."""

LEAST_CAPABILITY = (8, 0)
"""On older cards Triton uses no tensor cores, and the kernels spill their registers."""

# A tile of a product is its rows, its columns, the depth of one pass, and its warps.
SMALL_TILES = ((16, 32, 128, 4), (16, 64, 64, 4), (32, 32, 64, 4))
LARGE_TILES = ((64, 64, 64, 4), (128, 64, 32, 8), (128, 128, 32, 8))


class Tuning(NamedTuple):
    """What `torchstoch check-gpu` chooses for a card, by timing. None of it changes the random numbers.

    Attributes:
        small_tile: For products that are too small to give each multiprocessor a large one.
        large_tile: For the others.
        most_looped_weights: An RBM with no more weights makes a block of sweeps in one kernel.
    """

    small_tile: tuple[int, ...] = SMALL_TILES[0]
    large_tile: tuple[int, ...] = LARGE_TILES[0]
    most_looped_weights: int = 0
