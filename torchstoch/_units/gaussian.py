"""Units that take real values, each with a learned standard deviation."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .base import Summary, Units, Weights, softplus

_LEAST_SD_FRACTION = 0.05  # Of the data's sd. A column with few distinct values would drive its own to 0.
_CONSTANT_SD_FRACTION = 0.01  # A constant column starts at this fraction of the other columns' sd.
_FLIPS = 8  # Hidden units that `stir` redraws.
_GRID_SPACING = 0.5  # In conditional standard deviations.
_GRID_REACH = 12.0
_DIVERGED = -10.0  # Nats a unit, in units of its sd. A good fit has -1.4.


class GaussianUnits(Units):
    """x = (v − center) / sd is N(field, 1), so the weights do not depend on the data's units, nor Z on `sd`."""

    kind = "gaussian"
    center: Tensor

    def __init__(self, center: Tensor, log_sd: Tensor) -> None:
        super().__init__()
        self.register_buffer("center", center)
        self.log_sd = nn.Parameter(log_sd)

    @classmethod
    def build(cls, columns: int, like: Tensor, **options: Any) -> Units:
        cls.refuse_options(options)
        return cls(like.new_zeros(columns), like.new_zeros(columns))

    @property
    def sd(self) -> Tensor:
        """The standard deviation of each unit, given the layer above."""
        return self.log_sd.exp()

    def first_guess(self, means: Tensor) -> Tensor:
        return self.center.to(means)  # The rows to be filled in may say nothing of a column's scale.

    def statistic(self, activities: Tensor) -> Tensor:
        return (activities - self.center) / self.sd

    def log_base(self, activities: Tensor) -> Tensor:
        return -self.statistic(activities).square() / 2 - self.log_sd - math.log(2 * math.pi) / 2

    def log_normalizer(self, fields: Tensor) -> Tensor:
        return fields.square() / 2

    def expected_statistic(self, fields: Tensor) -> Tensor:
        return fields

    def moments(self, fields: Tensor) -> tuple[Tensor, Tensor]:
        return self.center + self.sd * fields, self.sd.square().expand_as(fields)

    def draw(self, fields: Tensor, generator: torch.Generator | None) -> Tensor:
        noise = torch.randn(fields.shape, generator=generator, device=fields.device, dtype=fields.dtype)
        return self.center + self.sd * (fields + noise)

    def fields_at(self, means: Tensor, counts: Tensor | float) -> Tensor:
        return self.statistic(means)

    def tempered(self, temperature: float) -> tuple[Units, float]:
        return GaussianUnits(self.center, self.log_sd + math.log(temperature) / 2), temperature**-0.5

    @torch.no_grad()
    def start(self, data: Summary) -> Tensor:
        mean, sd = _mean_and_sd(data)
        if not self.center.any():
            self.center.copy_(mean)
        if not self.log_sd.any():
            self.log_sd.copy_(sd.log())
        return self.statistic(mean)

    def lower_limits(self, data: Summary) -> dict[str, Tensor]:
        return {"log_sd": _mean_and_sd(data)[1].log() + math.log(_LEAST_SD_FRACTION)}

    def gradients(self, activities: Tensor, fields: Tensor) -> dict[str, Tensor]:
        statistics = self.statistic(activities)
        return {"log_sd": 1 - (statistics * (statistics - fields)).mean(0)}

    def stir(self, hidden: Tensor, rbm: Weights, generator: torch.Generator | None) -> Tensor:
        """Redraw random hidden units with the Gaussian ones integrated out: P(h) ∝ exp(bᵀh + ½ ‖a + Wᵀh‖²).

        Given v, a flip must climb ½ ‖w‖², so once the sd is small block Gibbs alone would stay in one mode.
        """
        assert rbm.input_bias is not None
        weight = rbm.weight
        hidden = hidden.clone()
        couplings = torch.mm(weight, weight.T, out=weight.new_empty(len(weight), len(weight)))
        couplings.diagonal().zero_()
        own_terms = rbm.bias + (weight * (rbm.input_bias + weight / 2)).sum(1)
        picks, noise = draw_flips(hidden, generator)
        picked_terms = own_terms.expand(_FLIPS, *hidden.shape).gather(2, picks)
        for units, margins in zip(picks, picked_terms + noise, strict=True):
            pulls = couplings[units[:, 0]].mul_(hidden).sum(1, keepdim=True)
            hidden.scatter_(1, units, pulls.add_(margins).gt_(0))
        return hidden

    def pseudo_likelihood(self, activities: Tensor, rbm: Weights, generator: torch.Generator) -> float:
        """One unit of each row is used, and its conditional is summed on a grid around its value."""
        assert rbm.input_bias is not None
        rows, width = activities.shape
        statistics = self.statistic(activities)
        picks = torch.arange(rows, device=activities.device) * (1 + width // rows) % width
        moves = torch.arange(-_GRID_REACH, _GRID_REACH + _GRID_SPACING, _GRID_SPACING).to(activities)
        fields = linear(statistics, rbm.weight, rbm.bias)[:, None]
        moved_fields = fields + moves[:, None] * rbm.weight.T[picks, None]
        pulls = rbm.input_bias[picks, None] - statistics.gather(1, picks[:, None])
        gains = (softplus(moved_fields) - softplus(fields)).sum(-1) + moves * pulls - moves.square() / 2
        return -width * (float(gains.logsumexp(1).mean()) + math.log(_GRID_SPACING)) - float(self.log_sd.sum())

    def least_pseudo_likelihood(self, width: int) -> float:
        return float((_DIVERGED - self.log_sd).sum())

    def input_layers(self) -> list[nn.Module]:
        return [_Standardise(self.center.clone(), self.sd.detach())]


def draw_flips(hidden: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Return the hidden units that `stir` redraws, and logistic noise for them, both of shape (flips, rows, 1)."""
    shape = (_FLIPS, len(hidden), 1)
    picks = torch.randint(hidden.shape[1], shape, generator=generator, device=hidden.device)
    return picks, hidden.new_empty(shape).uniform_(generator=generator).logit_()


def _mean_and_sd(data: Summary) -> tuple[Tensor, Tensor]:
    """Return each column's mean and sd. That of a constant column is replaced by a small positive one."""
    mean = data.mean()
    sd = data.mean(lambda activities: (activities - mean).square()).sqrt()
    varies = sd > 1e-6 * mean.abs()
    typical_sd = (sd * varies).sum() / varies.sum().clamp(min=1)
    return mean, sd.where(varies, sd.maximum(_CONSTANT_SD_FRACTION * typical_sd.where(typical_sd > 0, 1)))


class _Standardise(nn.Module):
    center: Tensor
    sd: Tensor

    def __init__(self, center: Tensor, sd: Tensor) -> None:
        super().__init__()
        self.register_buffer("center", center)
        self.register_buffer("sd", sd)

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.center) / self.sd
