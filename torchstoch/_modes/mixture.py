"""Mixtures of independent units, which say roughly where the mass of some rows lies."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._units import Units

_CANDIDATES = 6  # Rows that are tried for each new center.
_SEEDING_ROWS = 1024
_EUCLIDEAN_PASSES = 3
_PASSES = 6


class Mixture(NamedTuple):
    """Each component is a product over columns.

    Attributes:
        means: The mean activities of each component, of shape (components, width).
        counts: The number of rows behind each, of shape (components,).
    """

    means: Tensor
    counts: Tensor

    @classmethod
    def of(cls, activities: Tensor, labels: Tensor) -> "Mixture":
        """Return the mixture with a component for each label. Every whole number up to the largest must occur."""
        members = one_hot(labels).to(activities)
        counts = members.sum(0)
        return cls(members.T @ activities / counts[:, None], counts)

    @classmethod
    def read(cls, saved: dict[str, Tensor]) -> "Mixture":
        """Return, on the CPU, the mixture whose `_asdict` was saved."""
        means = saved["means"].cpu()
        counts = saved["counts"].cpu()
        if means.ndim != 2 or counts.shape != means.shape[:1] or not (means.isfinite().all() and counts.min() > 0):
            raise ValueError("its summary of the data is damaged")
        return cls(means, counts)

    @property
    def shares(self) -> Tensor:
        return self.counts / self.counts.sum()

    def fields(self, units: Units) -> Tensor:
        """Return the fields of each component, of shape (components, width)."""
        return units.fields_at(self.means, self.counts[:, None])

    def nearest(self, activities: Tensor, units: Units) -> Tensor:
        """Return, for each row, the component under which it is likeliest."""
        return affinities(units.statistic(activities), self.fields(units), units).argmax(1)


def affinities(statistics: Tensor, fields: Tensor, units: Units) -> Tensor:
    """Return log P(row | component), of shape (rows, components), without the `log_base` that all share."""
    return torch.addmm(-units.log_normalizer(fields).sum(1), statistics, fields.T)


def renumber(labels: Tensor) -> Tensor:
    """Return labels of the same groups that count from 0 with no gaps."""
    return labels.unique(return_inverse=True)[1]


def partition(activities: Tensor, units: Units, most: int, least_rows: int, generator: torch.Generator) -> Tensor:
    """Label each row with one of at most `most` components, each of `least_rows` or more if there are so many rows.

    This is k-means, which goes on in the units' own divergence. That one separates tight components better, but would
    hold on to a poor start.
    """
    statistics = units.statistic(activities)
    centers = _spread_centers(statistics, most, generator)
    labels = _assign(_closeness(statistics, centers), 1)
    for index in range(_PASSES):
        mixture = Mixture.of(activities, labels)
        if index < _EUCLIDEAN_PASSES:
            scores = _closeness(statistics, units.statistic(mixture.means))
        else:
            scores = affinities(statistics, mixture.fields(units), units)
        labels = _assign(scores, least_rows)
    return labels


def _closeness(points: Tensor, centers: Tensor) -> Tensor:
    """Return half of each point's squared length less half of its squared distance to each center."""
    return torch.addmm(-centers.square().sum(1) / 2, points, centers.T)


def _spread_centers(points: Tensor, most: int, generator: torch.Generator) -> Tensor:
    """Choose rows that are far apart, by greedy k-means++ (Arthur and Vassilvitskii 2007)."""
    points = points[torch.randperm(len(points), generator=generator, device="cpu")[:_SEEDING_ROWS]]
    lengths = points.square().sum(1)
    distances = (points - points[0]).square().sum(1)
    chosen = [0]
    while len(chosen) < most and distances.max() > 0:
        candidates = torch.multinomial(distances, _CANDIDATES, replacement=True, generator=generator)
        shortened = (
            (lengths - 2 * points[candidates] @ points.T + lengths[candidates, None]).clamp(min=0).minimum(distances)
        )
        best = shortened.sum(1).argmin()
        distances = shortened[best]
        chosen.append(int(candidates[best]))
    return points[chosen]


def _assign(scores: Tensor, least_rows: int) -> Tensor:
    """Give each row its best component. Small ones are dissolved one at a time, so that two can make a whole."""
    labels = renumber(best := scores.argmax(1))
    scores = scores[:, best.unique()]
    while scores.shape[1] > 1 and (counts := labels.bincount(minlength=scores.shape[1])).min() < least_rows:
        scores = scores[:, torch.arange(len(counts), device="cpu") != counts.argmin()]
        labels = scores.argmax(1)
    return labels
