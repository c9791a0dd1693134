"""Stochastic methods for PyTorch. The parts are `optim`, `mcmc`, `linear`, `nn`, `training` and `likelihood`."""

from .serialization import load, save

__all__ = ["load", "save"]
