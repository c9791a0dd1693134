"""Belief nets with binary units, and the loss that trains them in your own loop."""

from ._contrastive_divergence import ContrastiveDivergence
from ._dbn import DBN
from ._rbm import RBM

__all__ = ["DBN", "RBM", "ContrastiveDivergence"]
