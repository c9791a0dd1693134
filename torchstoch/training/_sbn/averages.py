"""The means and error bars of the kept draws, and the test of whether the chain that gave them has settled."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

MOST_RHAT = 1.02  # Pooled, it is about 1.01 for a settled chain. At 1.04, means later move by about one error bar.
_FEWEST_DRAWS = 2  # In each part of the split.


@dataclass
class Averages:
    """Running sums over the kept draws.

    Attributes:
        sums: For each quantity, the sum of its draws and that of their squares, stacked.
        count: The number of draws.
        early_sums: The sum of the first `early_count` draws of each of the quantities that R-hat is taken of.
    """

    sums: list[Tensor] = field(default_factory=list)
    count: int = 0
    early_sums: list[Tensor] = field(default_factory=list)
    early_count: int = 0

    def add(self, draws: list[Tensor]) -> None:
        powers = [torch.stack([draw, draw.square()]) for draw in draws]
        self.sums = [old + new for old, new in zip(self.sums, powers, strict=True)] if self.count else powers
        self.count += 1

    def split(self, quantities: int) -> None:
        """End the early part of the draws, for so many of the first quantities."""
        self.early_sums = [each[0] for each in self.sums[:quantities]]
        self.early_count = self.count

    def means(self) -> list[Tensor]:
        return [each[0] / self.count for each in self.sums]

    def sds(self) -> list[Tensor]:
        return [(self._squares(each) / max(self.count - 1, 1)).sqrt() for each in self.sums]

    def _squares(self, sums: Tensor) -> Tensor:
        return (sums[1] - sums[0].square() / self.count).clamp(min=0)

    def rhat(self) -> float | None:
        """Return split R-hat, pooled over all entries, or None if either part has too few draws (Gelman et al. 2013).

        It is √((1 + f) / (1 − f)), where f is the mean fraction of an entry's variance that lies between the parts.
        """
        late_count = self.count - self.early_count
        if min(self.early_count, late_count) < _FEWEST_DRAWS:
            return None
        fractions = []
        for early, sums in zip(self.early_sums, self.sums, strict=False):
            shift = early / self.early_count - (sums[0] - early) / late_count
            between = shift.square() * self.early_count * late_count / self.count
            fractions.append((between / self._squares(sums)).nan_to_num(0, 0).flatten())
        fraction = float(torch.cat(fractions).mean())
        return math.sqrt((1 + fraction) / (1 - fraction))

    def state_dict(self) -> dict[str, Any]:
        sums, early_sums = ([each.cpu() for each in part] for part in (self.sums, self.early_sums))
        return {"sums": sums, "early_sums": early_sums, "early_count": self.early_count}

    @classmethod
    def restore(cls, state: dict[str, Any], count: int, device: torch.device) -> "Averages":
        """A checkpoint may be from before the draws were split."""
        sums, early_sums = ([each.to(device) for each in state.get(name, [])] for name in ("sums", "early_sums"))
        return cls(sums, count if sums else 0, early_sums, state.get("early_count", 0))
