"""Exact draws of PG(1, ψ) in plain PyTorch, by rejection from one inverse Gaussian.

With z = |ψ| / 2, the density of x = 4 PG(1, ψ) is an alternating series (Devroye 2009; Polson, Scott and Windle
2013). Its first term is proportional to the inverse Gaussian of mean 1 / z and shape 1, and by Jacobi's triple
product it bounds the whole series for every x. So a proposal is accepted with the series over that term, which with
t = πx / 2 and r = exp(−2π max(t, 1/t)) is

    (1 − 3r + 5r³) · (1 if t ≤ 1 else t^(3/2) exp(−π (t − 1/t) / 4))

to within 3e-16. The share that is accepted is σ(|ψ|), so at least half. Unlike the usual two-piece proposal this has
no branches, which lets it run on vectors.
"""

import math

import torch
from torch import Tensor

_GPU_ROUNDS = 30


def polya_gamma(fields: Tensor, generator: torch.Generator | None) -> Tensor:
    halves = fields.abs() / 2
    draws, rejected = _propose(halves, generator)
    if not fields.is_cpu:  # Asking which are left would make a GPU wait. Under one in 10⁹ outlasts these rounds.
        for _ in range(_GPU_ROUNDS):
            again, still = _propose(halves, generator)
            draws = again.where(rejected, draws)
            rejected = rejected & still
        return draws.masked_fill(rejected, 0.25)
    if (rejected := rejected & fields.isfinite()).any():
        draws[rejected] = polya_gamma(fields[rejected], generator)
    return draws


def _propose(z: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
    """Proposals, by the two roots of Michael, Schucany and Haas (1976), and which of them are rejected."""
    half_square = torch.empty_like(z).normal_(generator=generator).square_().div_(2)
    side, test = z.new_empty(2, *z.shape).uniform_(generator=generator)
    smaller = 1 / (z + half_square + (half_square * (2 * z + half_square)).sqrt_())
    x = smaller.where(side * (1 + z * smaller) < 1, 1 / (z * z * smaller))
    t = x * (math.pi / 2)
    r = (-2 * math.pi * t.maximum(1 / t)).exp_()
    far = t.clamp(min=1)
    ratio = (1 - 3 * r + 5 * r**3) * (1.5 * far.log() - math.pi / 4 * (far - 1 / far)).exp_()
    return x / 4, ~(test < ratio)
