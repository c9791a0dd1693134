"""Numba kernels for float32 models on a CPU."""

from ...._units.binary import BinaryUnits

KINDS = (BinaryUnits,)
"""The kinds of visible unit that this back end has kernels for."""
