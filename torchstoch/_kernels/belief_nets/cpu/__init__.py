"""Numba kernels for float32 models on a CPU."""

from ...._units.binary import BinaryUnits
from ...._units.mixed import CategoricalUnits, MixedUnits
from ...._units.spin import SpinUnits

KINDS = (BinaryUnits, SpinUnits, CategoricalUnits, MixedUnits)
"""The kinds of visible unit that this back end has kernels for, as long as their states are bits."""
