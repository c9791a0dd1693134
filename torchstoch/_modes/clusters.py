"""Whether data falls into clusters with gaps between them, and the summary of it that a model keeps."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from .._units import Units
from .mixture import Mixture, partition, renumber

LEAST_ROWS = 10
"""Every mean in a summary is over at least so many rows, so that it gives none of them away."""

_MOST_COMPONENTS = 32
_MOST_ENTRIES = 2**23
# In standard deviations along the line between two means. The halves of a normal law are 2.7 apart and those of a
# uniform one 3.5, and no part of MNIST is 5 from the rest.
_GAP = 6.0
# One bit divides rows perfectly, yet Gibbs sampling flips it with ease. With this much noise a gap takes four bits.
_BIT_NOISE = 0.3
_REAL_NOISE = 0.05
_SOFTENING = 0.2  # Annealing from a component that is narrower than the model has weights of a wider spread.


class Clustering(NamedTuple):
    """What some rows look like.

    Attributes:
        summary: A mixture of many components that covers them.
        cluster_of: The cluster to which each of those components belongs.
        clusters: The mixture with one component for each cluster. Rows with no gap among them are one cluster.
        gap: The median, over the clusters, of the separation from the nearest other one; 0 if there is none.
    """

    summary: Mixture
    cluster_of: Tensor
    clusters: Mixture
    gap: float

    @property
    def is_multimodal(self) -> bool:
        return self.gap > 0

    def state_dict(self) -> dict[str, Any]:
        return self._asdict() | {"summary": self.summary._asdict(), "clusters": self.clusters._asdict()}

    @classmethod
    def read(cls, state: dict[str, Any]) -> "Clustering":
        return cls(Mixture.read(state["summary"]), state["cluster_of"], Mixture.read(state["clusters"]), state["gap"])


def pick_rows(rows: int, width: int, generator: torch.Generator, most: int = 4096) -> Tensor:
    """Return the indices of as many of the `rows` as are worth clustering, at random."""
    count = min(most, max(_MOST_ENTRIES // width, 2 * LEAST_ROWS))
    return torch.randperm(rows, generator=generator, device="cpu")[:count]


@torch.autocast("cpu", enabled=False)
def find_clusters(
    activities: Tensor, units: Units, generator: torch.Generator, repeats: Tensor | None = None, are_codes: bool = False
) -> Clustering:
    """Cut the rows of `activities` into small components, and join those that touch. This runs on the CPU.

    A row's `repeats` add to the counts but not to the means, where a heavy row would show through.
    If the rows `are_codes` that a layer below has given to clusters, one bit may stand for a gap.
    """
    activities = activities.cpu()
    units = units.frozen(lambda tensor: tensor.detach().to(activities))
    most = max(1, min(_MOST_COMPONENTS, len(activities) // (2 * LEAST_ROWS)))
    labels = partition(activities, units, most, LEAST_ROWS, generator)
    noise = torch.where(_are_bits(units, activities.shape[1]) & (not are_codes), _BIT_NOISE, _REAL_NOISE)
    cluster_of, gap = _join(units.statistic(activities), labels, noise)
    clusters, components = (
        Mixture(Mixture.of(activities, each).means, each.bincount(repeats).to(activities))
        for each in (cluster_of[labels], labels)
    )
    return Clustering(soften(components, clusters.means[cluster_of]), cluster_of, clusters, gap)


def _are_bits(units: Units, width: int) -> Tensor:
    kinds = units.kinds_of(units.columns(width))
    are_bits = [units.holds_bits or kind in ("binary", "categorical") for kind in kinds]
    return units.for_each_unit(torch.tensor(are_bits, device="cpu"))


def soften(mixture: Mixture, targets: Tensor) -> Mixture:
    """Move each component a little toward the mean of a wider population."""
    return Mixture(mixture.means.lerp(targets, _SOFTENING), mixture.counts)


def _join(points: Tensor, labels: Tensor, noise: Tensor) -> tuple[Tensor, float]:
    """Merge the least separated pair of clusters until all have gaps. Returns `cluster_of` and `gap`."""
    points = points - points.mean(0)
    lengths = points.square().sum(1).double()
    products = (points @ (points.T @ one_hot(labels).to(points))).double()  # Of each row with each component's sum.
    components = Mixture.of(points, labels)
    means = components.means.double()
    grams = [each @ each.T for each in (means * noise, means)]
    cluster_of = torch.arange(products.shape[1], device="cpu")
    while cluster_of.max() > 0:
        members = one_hot(cluster_of).double()
        fractions = members.T * components.counts
        noisy, plain = (_distances(fractions / fractions.sum(1, keepdim=True), gram) for gram in grams)
        noise_between = noisy / plain.clamp(min=1e-12)
        separations = _separations(products @ members, lengths, cluster_of[labels], noise_between)
        if separations.min() > _GAP:
            return cluster_of, float(separations.amin(1).median())
        kept, merged = divmod(int(separations.argmin()), len(separations))
        cluster_of = renumber(cluster_of.where(cluster_of != merged, kept))
    return cluster_of, 0.0


def _distances(mixtures: Tensor, gram: Tensor) -> Tensor:
    """Return the distance between each two weighted means of some points, whose inner products are `gram`."""
    products = mixtures @ gram @ mixtures.T
    lengths = products.diagonal()
    return (lengths[:, None] + lengths - 2 * products).clamp(min=0).sqrt()


def _separations(products: Tensor, lengths: Tensor, labels: Tensor, noise: Tensor) -> Tensor:
    """Return the distance between each two clusters' means, over their sd along the line between them, or `noise`.

    A row is left out of its own cluster's mean. Otherwise any split of a few long rows would show a gap.
    """
    members = one_hot(labels).double()
    counts = members.sum(0)
    with_own_mean = (products.gather(1, labels[:, None])[:, 0] - lengths) / (counts[labels] - 1).clamp(min=1)
    positions = with_own_mean[:, None] - products / counts
    means = members.T @ positions / counts[:, None]
    sds = (members.T @ positions.square() / counts[:, None] - means.square()).clamp(min=0).sqrt()
    squared_distances = (means + means.T).clamp(min=1e-12)
    spreads = ((sds + sds.T) / 2).maximum(noise.clamp(min=_REAL_NOISE) * squared_distances.sqrt())
    return (squared_distances / spreads).fill_diagonal_(math.inf)
