"""Training of belief nets, and of the classifiers that are made from them."""

from ._fine_tune import fine_tune
from ._fit import fit
from ._pcd import PCD

__all__ = ["PCD", "fine_tune", "fit"]
