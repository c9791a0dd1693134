"""Training of RBMs and deep belief nets."""

from ._fit import fit

__all__ = ["fit"]
