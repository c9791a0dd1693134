"""Telling whether a stream's rows come in random order, without which SGD favours its latest rows."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._problems.moments import Moments
from .._problems.problem import Problem

_RECENCY = 4  # As in SGD's average, the first fraction f of the rows counts for f to this power.
_LEAST_ROWS = 500  # A shorter chunk, with which a stream may end, counts for less.
_MOST_TARGET_DRIFT = 0.01  # For all targets together.
_MOST_COLUMN_DRIFT = 0.05  # For any one column of X.
_MOST_CHANCE = 10  # The multiple of its mean under a random order that the drift must also pass.


@dataclass(frozen=True)
class Drift:
    """How far the means of the chunks lie from that of all rows, for some columns.

    Attributes:
        rows: The columns' moments, over all rows.
        means: The moments of the chunks' means, weighted by their parts in SGD's average.
        chance: The mean, under those weights, of 1 over a chunk's rows.
    """

    rows: Moments
    means: Moments
    chance: float

    @classmethod
    def after(cls, earlier: "Drift | None", chunk: Moments) -> "Drift":
        """Return the drift of a stream that has had one more chunk, given its moments with each row counted once."""
        earlier = earlier or cls(Moments.empty(chunk.mean), Moments.empty(chunk.mean), 0.0)
        rows = earlier.rows.merged(chunk)
        weight = (rows.mass**_RECENCY - earlier.rows.mass**_RECENCY) * min(1.0, chunk.mass / _LEAST_ROWS)
        means = earlier.means.merged(replace(chunk, mass=weight, variance=torch.zeros_like(chunk.mean)))
        return cls(rows, means, earlier.chance + (1 / chunk.mass - earlier.chance) * weight / means.mass)

    def explained(self) -> Tensor:
        """Return the fraction of each column's variance that lies between the chunks, less what chance could give."""
        squares = self.means.variance + (self.means.mean - self.rows.mean).square()
        varies = self.rows.variance > 1e-24 * self.rows.mean.square()  # By more than rounding.
        return (squares / self.rows.variance - _MOST_CHANCE * self.chance).where(varies, 0)


def target_moments(chunk: Problem) -> Moments:
    """Return those of the targets, with each row counted once. A class counts as a target of 0 or 1."""
    rows = chunk.design.rows
    if chunk.classes is None:
        variance, mean = torch.var_mean(chunk.targets, 0, correction=0)
    else:
        counts = chunk.targets[:, 0].long().bincount(minlength=len(chunk.classes))
        mean = counts[-chunk.outputs :].double() / rows
        variance = mean * (1 - mean)
    return Moments(rows, mean, variance, torch.ones_like(mean))


def sorted_by(targets: Drift | None, columns: Drift | None, names: Sequence[Hashable] | None) -> str | None:
    """Name what the stream is sorted by, even in part, or return None if its order could be random."""
    if targets is not None and targets.explained().sum() > _MOST_TARGET_DRIFT:
        return "their targets"
    if columns is not None and columns.explained().max() > _MOST_COLUMN_DRIFT:
        column = int(columns.explained().argmax())
        return f"column {names[column] if names else column!r}"
    return None
