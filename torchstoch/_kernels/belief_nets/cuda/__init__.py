"""The back end for CUDA GPUs: Triton kernels, replayed as CUDA graphs."""

from ...._units.binary import BinaryUnits

KINDS = (BinaryUnits,)
"""The kinds of visible unit that this back end has kernels for."""
