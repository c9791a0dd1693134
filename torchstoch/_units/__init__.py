"""Kinds of unit. Each owns what is particular to it: its checks, its law, its start, its parameters and its monitor."""

from .base import Summary, Units, Weights, softplus, units_of_kind
from .binary import BINARY
from .gaussian import GaussianUnits

__all__ = ["BINARY", "GaussianUnits", "Summary", "Units", "Weights", "softplus", "units_of_kind"]
