"""The means from which a new RBM starts as independent units that fit the data."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from .._processes import ProcessGroup


class Piece(NamedTuple):
    """Some rows of activities, and which of them are known if they have gaps. Both have shape (rows, width)."""

    activities: Tensor
    known: Tensor | None = None


def _unchanged(activities: Tensor) -> Tensor:
    return activities


class DataSummary:
    """A `Summary` of the rows that `pieces` yields in each of the processes. Each mean is a pass over them."""

    def __init__(self, pieces: Callable[[], Iterable[Piece]], processes: ProcessGroup) -> None:
        self.pieces = pieces
        self.processes = processes
        self.counts, self._mean = self._counts_and_mean(_unchanged)

    def mean(self, function: Callable[[Tensor], Tensor] = _unchanged) -> Tensor:
        return self._mean if function is _unchanged else self._counts_and_mean(function)[1]

    def _counts_and_mean(self, function: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        sums = []
        counts = []
        for activities, known in self.pieces():
            values = function(activities)
            sums.append((values if known is None else values.where(known, 0)).sum(0))
            counts.append(torch.full_like(sums[-1], len(values)) if known is None else known.sum(0).to(values))
        total = torch.stack(sums).sum(0)
        count = torch.stack(counts).sum(0)
        self.processes.add(total, count)
        return count, total / count.clamp(min=1)
