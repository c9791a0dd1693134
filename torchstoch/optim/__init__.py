"""Optimizers, averaging wrappers and step-size tools for any PyTorch training loop."""

from ._averaging.averages import ExponentialAveraging, PolyakAveraging, WeightedAveraging
from ._averaging.post_hoc import PostHocAveraging
from ._diagnosis import GradientVariance, gradient_variance
from ._rules.auto_sgd import AutoSGD
from ._rules.centered_adam import CenteredAdam
from ._rules.damped_adam import DampedAdam
from ._rules.saga import SAGA
from ._rules.sgd import DecayingSGD, Pegasos
from ._rules.sgld import SGLD
from ._rules.svrg import SVRG
from ._scheduler import InversePowerLR
from ._search import search_step_size

__all__ = [
    "SAGA",
    "SGLD",
    "SVRG",
    "AutoSGD",
    "CenteredAdam",
    "DampedAdam",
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
