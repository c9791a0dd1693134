"""Optimizers, averaging wrappers and step-size tools for any PyTorch training loop."""

from ._auto_sgd import AutoSGD
from ._averages import ExponentialAveraging, PolyakAveraging, WeightedAveraging
from ._centered_adam import CenteredAdam
from ._diagnosis import GradientVariance, gradient_variance
from ._post_hoc import PostHocAveraging
from ._saga import SAGA
from ._scheduler import InversePowerLR
from ._search import search_step_size
from ._sgd import DecayingSGD, Pegasos
from ._sgld import SGLD
from ._svrg import SVRG

__all__ = [
    "SAGA",
    "SGLD",
    "SVRG",
    "AutoSGD",
    "CenteredAdam",
    "DecayingSGD",
    "ExponentialAveraging",
    "GradientVariance",
    "InversePowerLR",
    "Pegasos",
    "PolyakAveraging",
    "PostHocAveraging",
    "WeightedAveraging",
    "gradient_variance",
    "search_step_size",
]
