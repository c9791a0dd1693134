"""Telling modes apart by the valleys between them.

Two points are in one mode if the density has no valley on the line between them. A log-concave density has none
anywhere, however it is scaled, so it is never split.
"""

import torch
from torch import Tensor

from .._core.kernel import State
from .._core.positions import take
from .._core.space import Space

MOST_MODES = 16
_DEPTH = 3.0  # Nats, below the highest point on either side.
_CHECKS = 7  # Along each line.
_MOST_BORDER_POINTS = 256


def label_modes(state: State, free: Tensor, heights: Tensor) -> Tensor:
    """The mode of each of the points `free`, of shape (points, coordinates), counted from 0.

    The point with the greatest of the `heights` gathers all that no valley parts from it, and so on with the rest.
    Those that are left after `MOST_MODES` turns get -1. `state` gives the density, and a point at which it is sound.
    """
    labels = torch.full_like(heights, -1, dtype=torch.long)
    for label in range(MOST_MODES):
        left = (labels < 0).nonzero()[:, 0]
        if not len(left):
            break
        leader = free[left[heights[left].argmax()]]
        labels[left[~_has_valley(state, free[left], leader.expand(len(left), -1))]] = label
    return _joined(state, free, labels)


def _joined(state: State, free: Tensor, labels: Tensor) -> Tensor:
    """A line can leave a curved mode, so groups are joined if no valley parts some of their nearest points."""
    scaled = (free - free.mean(0)) / free.std(0).clamp(min=torch.finfo(free.dtype).tiny)
    waiting = labels.unique().tolist()
    while waiting:
        label = waiting.pop()
        members = (labels == label).nonzero()[:, 0]
        others = ((labels != label) & (labels >= 0)).nonzero()[:, 0]
        if not len(members) or not len(others):
            continue
        if label >= 0:
            members = members[:: -(-len(members) // _MOST_BORDER_POINTS)]
        nearest = others[
            torch.cat([torch.cdist(rows, scaled[others]).argmin(1) for rows in scaled[members].split(256)])
        ]
        is_linked = ~_has_valley(state, free[members], free[nearest])
        if label < 0:  # The points that were left over belong to no one group, and each goes its own way.
            labels[members[is_linked]] = labels[nearest[is_linked]]
        elif is_linked.float().mean() > 0.02:  # One point on a saddle joins nothing.
            host = int(labels[nearest[is_linked]].cpu().mode().values)
            labels[labels == label] = host
            waiting.append(host)
    kept = labels[labels >= 0].unique()
    return torch.searchsorted(kept, labels).where(labels >= 0, -1)


def _has_valley(state: State, starts: Tensor, ends: Tensor) -> Tensor:
    space = Space(state)
    fallback = take(state.position, torch.zeros(len(starts), dtype=torch.long, device=starts.device))
    heights = []
    way = space.difference(ends, starts)
    for point in range(_CHECKS + 2):
        position, log_jacobian = space.constrain(starts + way * point / (_CHECKS + 1))
        heights.append(state.target(position, fallback) + log_jacobian)
    profile = torch.stack(heights)
    rims = torch.minimum(profile.cummax(0).values, profile.flip(0).cummax(0).values.flip(0))
    return (rims - profile > _DEPTH + 16 * torch.finfo(rims.dtype).eps * rims.abs()).any(0)
