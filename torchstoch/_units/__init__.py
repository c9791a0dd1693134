"""Kinds of unit. Each owns what is particular to it: its checks, its law, its start, its parameters and its monitor."""

from .base import Summary, Units, Weights, softplus
from .binary import BINARY
from .gaussian import GaussianUnits
from .mixed import build_units
from .spin import SpinUnits

__all__ = ["BINARY", "GaussianUnits", "SpinUnits", "Summary", "Units", "Weights", "build_units", "softplus"]
