"""Where `torch.save(model)` of the first release expects the class of Gaussian units."""

from .._units.gaussian import GaussianUnits

__all__ = ["GaussianUnits"]
