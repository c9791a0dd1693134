"""Units that are 0 or 1. Data between the two is read as probabilities."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear, logsigmoid

from .._resampling import systematic
from .._transfers import send
from .base import Units, Weights, check_reals, softplus

_FLIPS = 8  # The units of each row from which the pseudo-likelihood is estimated.
_LEAST_ROUGH_SCORE = -5.0  # A series in large weights can say anything.


def check_probabilities(values: Tensor, name: str, slack: float = 0.0) -> None:
    """Refuse values outside [0, 1], with the remedy that their range suggests."""
    if values.numel() == 0:
        return
    extremes = values.detach().aminmax()
    low, high = map(float, extremes if values.is_cpu else torch.stack(extremes).tolist())  # A GPU is waited for once.
    if not (math.isfinite(low) and math.isfinite(high)):
        check_reals(values, name)
    if low < -slack or high > 1 + slack:
        if (values.abs() == 1).all():
            remedy = "for values of -1 and 1, build the model with visible='spin'"
        elif low < -slack:
            remedy = "undo any standardisation, rescale it to [0, 1], or build the model with visible='gaussian'"
        else:
            remedy = "divide 8-bit pixels by 255, or turn counts into 0 and 1 with (x > 0)"
        raise ValueError(f"{name} must lie in [0, 1] for binary units, but runs from {low:.7g} to {high:.7g}; {remedy}")


def _softplus_sums(fields: Tensor) -> Tensor:
    """Sum `softplus` over the last dimension, and spoil `fields`. This allocates little, but tiny terms round to 0."""
    signed = fields.sum(-1)
    sizes = fields.abs_()
    return (signed + sizes.sum(-1)) / 2 - sizes.sigmoid_().log_().sum(-1)


class BinaryUnits(Units):
    """Each unit is on with probability σ(field)."""

    kind = "binary"
    holds_bits = True
    is_bounded = True

    @property
    def options(self) -> dict[str, Any]:
        return {}

    def check(self, values: Tensor, name: str, slack: float = 0.0) -> None:
        check_probabilities(values, name, slack)

    def check_observed(self, values: Tensor, name: str) -> None:
        if not ((values == 0) | (values == 1)).all():
            raise ValueError(
                f"{name} has values strictly between 0 and 1, and only binary rows have a likelihood; "
                f"draw them once with torchstoch.datasets.binarize({name}, seed=0)"
            )

    def realize(self, activities: Tensor, generator: torch.Generator | None) -> Tensor:
        # This takes a quarter of the time of torch.bernoulli on a CPU.
        noise = torch.rand(activities.shape, generator=generator, device=activities.device, dtype=activities.dtype)
        return noise.lt_(activities)

    def log_normalizer(self, fields: Tensor) -> Tensor:
        return softplus(fields)

    def expected_statistic(self, fields: Tensor) -> Tensor:
        return fields.sigmoid()

    def moments(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        probabilities = fields.sigmoid()
        return probabilities, probabilities * (1 - probabilities)

    def draw(self, fields: Tensor, generator: torch.Generator | None) -> Tensor:
        return self.realize(fields.sigmoid(), generator)

    def fields_at(self, means: Tensor, counts: Tensor | float) -> Tensor:
        return (means * counts + 0.5).log() - ((1 - means) * counts + 0.5).log()

    def log_prob(self, fields: Tensor, activities: Tensor) -> Tensor:
        return logsigmoid(fields * (2 * activities - 1))

    def binary_digits(self, width: int) -> float:
        return width

    def pseudo_likelihood(self, activities: Tensor, rbm: Weights, generator: torch.Generator) -> float:
        assert rbm.input_bias is not None
        rows, width = activities.shape
        # In sparse data the few units that are on carry most of the sum, so half the picks go to them.
        on = activities.sum(1, keepdim=True)
        pick_weights = activities / on.clamp(min=1) + (1 - activities) / (width - on).clamp(min=1)
        totals = pick_weights.sum(1, keepdim=True)
        offsets = torch.rand(rows, 1, generator=generator, device="cpu")
        picks = systematic(pick_weights, _FLIPS, send(offsets, totals.device, totals.dtype))

        fields = linear(activities, rbm.weight, rbm.bias)[:, None]
        signs = 1 - 2 * activities.gather(1, picks)
        flipped = embedding(picks, rbm.weight.T.contiguous()).mul_(signs[..., None]).add_(fields)
        gains = signs * rbm.input_bias[picks] + _softplus_sums(flipped) - softplus(fields).sum(-1)

        # Every unit is scored to second order in the weights, so the picks need only estimate that score's error.
        on_hidden = fields[:, 0].sigmoid()
        curvatures = (on_hidden * (1 - on_hidden)) @ rbm.weight.square()
        rough_gains = (1 - 2 * activities) * torch.addmm(rbm.input_bias, on_hidden, rbm.weight) + curvatures / 2
        rough_scores = logsigmoid(-rough_gains).clamp(min=_LEAST_ROUGH_SCORE)
        errors = logsigmoid(-gains) - rough_scores.gather(1, picks)
        return float(rough_scores.sum(1).mean() + (errors * totals / pick_weights.gather(1, picks)).mean())

    def input_layers(self) -> list[nn.Module]:
        return []


BINARY = BinaryUnits()
