"""Setting the shares of an RBM's modes to those of its data, by Newton's method on weighted draws.

A mode's log-weight is a sum over hundreds of weights, so the noise that is left at the end of training, which is
harmless to each of them, moves it by whole nats. It can be put right at almost no cost within the modes, by tilting the
biases along the few directions that tell the modes apart.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._units import Units, Weights
from .._units.base import softplus
from .mixture import Mixture

# These are added to the variances within components. A saturated hidden unit moves a mode and changes nothing in it.
_VISIBLE_VARIANCE = 1e-2
_HIDDEN_VARIANCE = 1e-3
_LEAST_RATIO = 1.0  # Of the variance between components to that within them, along a direction that is used.
_PENALTY = 0.25  # On the squared length of a tilt, in standard deviations within the components.
# Likewise. If the draws do not surround the data's mean, the best tilt for them is so long that it wrecks every mode.
_LONGEST = 1.0
_NEWTON_STEPS = 60
_STEP_SIZES = [0.0, *(2.0**-halvings for halvings in range(30))]


class Tilt(NamedTuple):
    """A change of the biases.

    Attributes:
        visible_bias: What to add to that bias.
        hidden_bias: Likewise.
        log_weights: Those of the draws under the tilted model, up to a constant.
        gain: The rise in the data's mean log-likelihood, as each half of the draws sees it for the other half's tilt
            at its best length. It is the geometric mean of the two, so it is 0 if either half sees none.
    """

    visible_bias: Tensor
    hidden_bias: Tensor
    log_weights: Tensor
    gain: float


@torch.autocast("cpu", enabled=False)
def find_tilt(weights: Weights, units: Units, data: Tensor, labels: Tensor, draws: Tensor, log_weights: Tensor) -> Tilt:
    """Return the tilt that makes `data` likeliest, given `draws` from the RBM and their `log_weights`.

    `data` and `draws` are activities, and `labels` holds the component of each row of data. All is on the CPU.
    """
    hidden_units, width = weights.weight.shape

    def features(activities: Tensor) -> Tensor:
        """These are the derivatives of −F by the visible and the hidden biases."""
        statistics = units.statistic(activities)
        return torch.cat([statistics, torch.addmm(weights.bias, statistics, weights.weight.T).sigmoid()], 1)

    data_features = features(data)
    floors = torch.cat([data.new_full((width,), _VISIBLE_VARIANCE), data.new_full((hidden_units,), _HIDDEN_VARIANCE)])
    directions = _discriminants(data_features, labels, floors)
    positions = (features(draws) - data_features.mean(0)).double() @ directions
    # Few draws overfit a tilt along many directions. So each half of them finds the length at which the other half's
    # tilt does best, and the tilt of all the draws is no longer than the geometric mean of the two.
    halves = [(positions[half::2], log_weights[half::2]) for half in (0, 1)]
    lengths = _LONGEST * positions.new_tensor(_STEP_SIZES)[:, None]
    trials = [_gain(*one, _shortened(_maximise(*other), lengths)) for one, other in (halves, halves[::-1])]
    gains, best = torch.stack(trials).max(1)
    coefficients = _shortened(_maximise(positions, log_weights), lengths[best].prod().sqrt())
    visible_bias, hidden_bias = (directions @ coefficients).split([width, hidden_units])
    assert weights.input_bias is not None
    tilted = Weights(weights.weight, weights.bias + hidden_bias.to(data), weights.input_bias + visible_bias.to(data))
    after, before = (_log_weights(each, units.statistic(draws)) for each in (tilted, weights))
    return Tilt(visible_bias, hidden_bias, log_weights + after - before, float(gains.clamp(min=0).prod().sqrt()))


@torch.autocast("cpu", enabled=False)
def mean_log_weight(weights: Weights, units: Units, data: Tensor) -> float:
    """Return the mean of −F over these activities, without the terms that do not depend on the biases."""
    return float(_log_weights(weights, units.statistic(data)).mean())


def _log_weights(weights: Weights, statistics: Tensor) -> Tensor:
    """Return −F of each row, without the terms that do not depend on the biases."""
    assert weights.input_bias is not None
    hidden_terms = softplus(torch.addmm(weights.bias, statistics, weights.weight.T)).sum(1)
    return (statistics @ weights.input_bias + hidden_terms).double()


def _discriminants(features: Tensor, labels: Tensor, floors: Tensor) -> Tensor:
    """Return Fisher's directions as columns, scaled so that the variance within components is 1 along each."""
    components = Mixture.of(features, labels)
    residuals = features - components.means[labels]
    deviations = (components.means - features.mean(0)).double()
    directions = deviations.T / (residuals.square().mean(0) + floors).double()[:, None]
    projected = (residuals @ directions.to(residuals)).double()
    within = projected.T @ projected / len(projected) + directions.T @ (floors[:, None] * directions)
    variances, axes = torch.linalg.eigh(within)
    is_independent = variances > 1e-6 * variances[-1].clamp(min=1)
    directions = directions @ (axes[:, is_independent] / variances[is_independent].sqrt())
    centers = deviations @ directions
    ratios, axes = torch.linalg.eigh(centers.T @ (components.shares[:, None] * centers))
    return directions @ axes[:, ratios > _LEAST_RATIO]


def _gain(positions: Tensor, log_weights: Tensor, coefficients: Tensor) -> Tensor:
    """Return the rise in mean log-likelihood. The data's mean position is 0, so it is the fall in log Z."""
    return -(log_weights.log_softmax(0) + coefficients @ positions.T).logsumexp(-1)


def _shortened(coefficients: Tensor, length: Tensor | float) -> Tensor:
    return coefficients * (length / coefficients.norm(dim=-1, keepdim=True)).nan_to_num(1.0).clamp(max=1)


def _maximise(positions: Tensor, log_weights: Tensor) -> Tensor:
    coefficients = positions.new_zeros(positions.shape[1])
    step_sizes = positions.new_tensor(_STEP_SIZES)[:, None]
    for _ in range(_NEWTON_STEPS):
        weights = (log_weights + positions @ coefficients).softmax(0)
        mean = weights @ positions
        curvature = (positions - mean).T @ (weights[:, None] * (positions - mean))
        curvature.diagonal().add_(_PENALTY)
        trials = coefficients - step_sizes * torch.linalg.solve(curvature, mean + _PENALTY * coefficients)
        trials = _shortened(trials, _LONGEST)
        best = (_gain(positions, log_weights, trials) - _PENALTY / 2 * trials.square().sum(1)).argmax()
        if best == 0:
            break
        coefficients = trials[best]
    return coefficients
