"""Training of belief nets, and of the classifiers that are made from them."""

from ._fine_tune import fine_tune
from ._fit import fit

__all__ = ["fine_tune", "fit"]
