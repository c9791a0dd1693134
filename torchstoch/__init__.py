"""Stochastic methods for PyTorch. The parts are `optim`, `mcmc`, `linear`, `nn`, `training` and `likelihood`."""

from ._storage.migrations import pickles as _pickles  # noqa: F401  Its import hook must come before all else.
from .serialization import load, save

__all__ = ["load", "save"]
