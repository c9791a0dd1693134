"""Stochastic methods for PyTorch. The parts are in `optim`, `nn`, `training`, `likelihood`, `datasets`, `plots`."""

from .serialization import load, save

__all__ = ["load", "save"]
