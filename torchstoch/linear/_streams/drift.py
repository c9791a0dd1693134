"""Telling whether a stream's targets come in random order, without which SGD favours its latest rows."""

from dataclasses import dataclass, replace

import torch

from .._problems.moments import Moments
from .._problems.problem import Problem

_RECENCY = 4  # As in SGD's average, the first fraction f of the rows counts for f to this power.
_LEAST_ROWS = 500  # A shorter chunk, with which a stream may end, counts for less.
_MOST_DRIFT = 0.01
_MOST_CHANCE = 10  # The multiple of its mean under a random order that the drift must also pass.


@dataclass(frozen=True)
class Drift:
    """How far the mean targets of the chunks lie from that of all rows. A class counts as a target of 0 or 1.

    Attributes:
        targets: Their moments, over all rows.
        means: The moments of the chunks' means, weighted by their parts in SGD's average.
        chance: The mean, under those weights, of 1 over a chunk's rows.
    """

    targets: Moments
    means: Moments
    chance: float

    @classmethod
    def after(cls, earlier: "Drift | None", chunk: Problem) -> "Drift":
        """Return the drift of a stream that has had one more chunk."""
        rows = chunk.design.rows
        if chunk.classes is None:
            variance, mean = torch.var_mean(chunk.targets, 0, correction=0)
        else:
            counts = chunk.targets[:, 0].long().bincount(minlength=len(chunk.classes))
            mean = counts[-chunk.outputs :].double() / rows
            variance = mean * (1 - mean)
        earlier = earlier or cls(Moments.empty(mean), Moments.empty(mean), 0.0)
        own = Moments(rows, mean, variance, torch.ones_like(mean))
        targets = earlier.targets.merged(own)
        weight = (targets.mass**_RECENCY - earlier.targets.mass**_RECENCY) * min(1.0, rows / _LEAST_ROWS)
        means = earlier.means.merged(replace(own, mass=weight, variance=torch.zeros_like(mean)))
        return cls(targets, means, earlier.chance + (1 / rows - earlier.chance) * weight / means.mass)

    @property
    def is_large(self) -> bool:
        """Whether the chunks account for a part of the targets' variance that matters, and that chance cannot give."""
        squares = self.means.variance + (self.means.mean - self.targets.mean).square()
        varies = self.targets.variance > 1e-24 * self.targets.mean.square()  # By more than rounding.
        return float((squares / self.targets.variance - _MOST_CHANCE * self.chance)[varies].sum()) > _MOST_DRIFT
