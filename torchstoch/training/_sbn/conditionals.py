"""The Gibbs steps for the weights of a sigmoid layer and for their prior, given the states on both its sides.

With h the inputs followed by a 1, and w an output's weights followed by its bias (Gan et al. 2015)::

    γ ~ PG(1, w · h)        w ~ N(S Σ (v − ½) h, S),    S⁻¹ = diag(1 / ζ) + Σ γ h hᵀ

    w_jk ~ N(0, ζ_jk)    ζ_jk ~ Gamma(½, ξ_jk)    ξ_jk ~ Gamma(½, φ_k)    φ_k ~ Gamma(½, ω)    ω ~ Gamma(½, 1)

Given φ, the precision 1 / ζ is also Gamma(½, ν) with ν ~ Gamma(½, 1 / φ). Drawing it through ν takes two
exponentials, in place of the paper's generalised inverse Gaussian.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._precision import precise

BIAS_SD = 3.0
# Where fields are large, γ holds a weight near where it was. Stepping to the far side of the conditional (Adler 1981)
# leaves the posterior as it is, and nearly doubles the pace.
_OVERRELAXATION = -0.9
_PRECISIONS = (1e-12, 1e12)
_CHUNK_ENTRIES = 2**20


@dataclass
class LayerDraw:
    """One state of a layer's chain, in float64. `values` has the bias as its last column."""

    values: Tensor
    precisions: Tensor
    unit_scales: Tensor
    layer_rate: Tensor

    @classmethod
    def at(cls, weight: Tensor, bias: Tensor) -> "LayerDraw":
        values = precise(torch.cat([weight, bias[:, None]], 1).detach())
        return cls(values, torch.ones_like(values[:, :-1]), torch.ones_like(values[0, :-1]), values.new_ones(()))

    @property
    def layer(self) -> tuple[Tensor, Tensor]:
        return self.values[:, :-1], self.values[:, -1]

    def redraw(self, squares: Tensor, shifts: Tensor, generator: torch.Generator) -> None:
        """From the sums of `Inference.moments`."""
        size = self.values.shape[1]
        places = torch.arange(size, device=squares.device)
        later = places.maximum(places[:, None])
        earlier = places.minimum(places[:, None])
        unpack = (later * (later + 1) // 2 + earlier).flatten()
        rows = max(1, _CHUNK_ENTRIES // size**2)
        priors = pad(self.precisions, (0, 1), value=BIAS_SD**-2)
        drawn = []
        noises = torch.empty_like(self.values).normal_(generator=generator)
        for square, shift, prior, old, noise in zip(
            *(each.split(rows) for each in (squares, shifts, priors, self.values, noises)), strict=True
        ):
            precision = square.gather(1, unpack.expand(len(square), -1)).double().view(-1, size, size)
            # The sums' own rounding could leave the matrix just short of positive where inputs are collinear.
            precision.diagonal(dim1=1, dim2=2).mul_(1 + 32 * torch.finfo(square.dtype).eps).add_(prior)
            factor = torch.linalg.cholesky_ex(precision.mT).L  # LAPACK wants columns, and this spares a transpose.
            whitened = torch.linalg.solve_triangular(factor, shift.double()[..., None], upper=False)
            whitened = (1 - _OVERRELAXATION) * whitened + (1 - _OVERRELAXATION**2) ** 0.5 * noise[..., None]
            drawn.append(torch.linalg.solve_triangular(factor.mT, whitened, upper=True)[..., 0] + _OVERRELAXATION * old)
        self.values = torch.cat(drawn)

    def redraw_prior(self, generator: torch.Generator) -> None:
        def exponential(rate: Tensor) -> Tensor:
            return torch.empty_like(rate).exponential_(generator=generator) / rate

        outputs, inputs = self.precisions.shape
        nu = exponential(self.precisions + 1 / self.unit_scales)
        self.precisions = exponential(nu + self.layer[0].square() / 2).clamp(*_PRECISIONS)
        xi = exponential(1 / self.precisions + self.unit_scales)
        self.unit_scales = _gamma((outputs + 1) / 2, self.layer_rate + xi.sum(0), generator)
        self.layer_rate = _gamma((inputs + 1) / 2, 1 + self.unit_scales.sum(), generator)


def _gamma(shape: Tensor | float, rate: Tensor, generator: torch.Generator) -> Tensor:
    return torch._standard_gamma(shape * torch.ones_like(rate), generator) / rate


def draw_top_bias(on: Tensor, rows: Tensor, generator: torch.Generator) -> Tensor:
    """The logit of a rate from its Beta posterior, given the rows in which each unit is on."""
    ones = torch.ones_like(on, dtype=torch.float64)
    return (_gamma(1 + on, ones, generator) / _gamma(1 + rows - on, ones, generator)).log()
