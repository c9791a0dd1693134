"""A start for data with distant clusters: the RBM that has a hidden unit for each and equals their mixture.

From small random weights all hidden units learn the largest split and saturate, and small clusters get none.
"""

import math

import torch
from torch import Tensor

from .._units import Units, Weights
from .mixture import Mixture

_UNIT_STEPS = 12
_UNIT_STEP_SIZE = 0.5  # For the log of a standard deviation, this is Newton's.


def fit_units(units: Units, clusters: Mixture, activities: Tensor, lower_limits: dict[str, Tensor]) -> None:
    """Fit the units' own parameters, such as a standard deviation, to the spread within the clusters."""
    labels = clusters.nearest(activities, units)
    for _ in range(_UNIT_STEPS):
        for name, slope in units.gradients(activities, clusters.fields(units)[labels]).items():
            parameter = units.get_parameter(name).sub_(_UNIT_STEP_SIZE * slope.clamp(-1, 1))
            if name in lower_limits:
                parameter.clamp_(min=lower_limits[name])


def embed_clusters(weights: Weights, units: Units, clusters: Mixture) -> None:
    """Set the first hidden units so that, with one of them on, the visible ones are those of its cluster."""
    assert weights.input_bias is not None
    largest = clusters.counts.argsort(descending=True, stable=True)[: len(weights.bias)]
    fields = clusters.fields(units)[largest]
    origin = fields.mean(0)

    def log_normalizer(each: Tensor) -> Tensor:
        return units.log_normalizer(each).sum(-1)

    # States with no unit on and with two on are both unwanted, and a common bias trades one against the other.
    own = log_normalizer(fields) - log_normalizer(origin)
    pairs = torch.stack([log_normalizer(fields + each - origin) for each in fields]) - log_normalizer(origin)
    strongest_coupling = (pairs - own - own[:, None]).fill_diagonal_(-math.inf).max()
    common_bias = -strongest_coupling.clamp(max=0) / 2 if len(fields) > 1 else 0
    weights.weight[: len(fields)] = fields - origin
    weights.bias[: len(fields)] = clusters.shares[largest].log() - own + common_bias
    weights.input_bias.copy_(origin)
