"""Activities with a known covariance, and what `DampedAdam` should make of it, as dense matrices in float64."""

from typing import NamedTuple

import torch

ROWS = 40


class Spectrum(NamedTuple):
    """At most 32 orthonormal axes, as rows, with falling variances. The first twelve are over 1."""

    axes: torch.Tensor
    variances: torch.Tensor

    @classmethod
    def random(cls, units):
        count = min(units, 32)
        axes = torch.linalg.qr(torch.randn(units, count, dtype=torch.float64)).Q.T
        return cls(axes, 60 * 0.7 ** torch.arange(count, dtype=torch.float64))

    def rows(self):
        """Their covariance is exactly this one."""
        noise = torch.randn(ROWS, len(self.axes), dtype=torch.float64)
        white = torch.linalg.qr(noise - noise.mean(0)).Q * ROWS**0.5
        return 0.5 + white * self.variances.sqrt() @ self.axes

    def damping(self):
        factors = self.variances.clamp(min=1).rsqrt()
        rest = factors[8] if len(factors) > 8 else 1.0
        return rest * torch.eye(self.axes.shape[1]).double() + self.axes[:8].T * (factors[:8] - rest) @ self.axes[:8]

    def spared(self, weight):
        along = weight @ self.axes.T
        return along * (1 - (5 / along.norm(dim=1, keepdim=True)).clamp(max=1) ** 4) @ self.axes


def observe_fully(optimizer, weight, *sides):
    """Each observation takes two steps of a power iteration."""
    rows = [side.rows() for side in sides]
    for _ in range(150):
        optimizer.observe(weight, *rows, spared_axes=32)
