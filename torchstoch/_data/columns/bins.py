"""A column of numbers, cut into the bins that an ordered unit chooses among, with a law for the value within each."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]

_SLOPES = np.arange(-400, 401) / 10
_LEAST_SLOPE = 1e-4  # It stands in for 0, where the formulas divide 0 by 0.


def mean_position(slopes: Numbers) -> Numbers:
    """Return the mean of the density ∝ exp(slope × u) on [0, 1]."""
    slopes = np.where(slopes == 0, _LEAST_SLOPE, slopes)
    return -1 / np.expm1(-slopes) - 1 / slopes


def slope_for(position: float) -> float:
    """Return the slope, to one decimal, whose `mean_position` is this."""
    return float(_SLOPES[abs(mean_position(_SLOPES) - position).argmin()])


def on_grid(values: Any, step: float) -> Any:
    """Return the nearest multiples of `step`, without the noise that binary fractions bring. A step of 0 has all."""
    if not step:
        return values
    decimals = 1 - math.floor(math.log10(step))
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.rint(values / step) * step
        rounded = np.round(rounded, decimals) if decimals > 0 else rounded
    return np.where(abs(values) < 2**52 * step, rounded, values) + 0.0


@dataclass(frozen=True)
class Bins:
    """Adjacent intervals. Within one, a value is its pile, or else has a density ∝ exp(slope × position in the bin).

    Attributes:
        edges: One more than there are bins. Values beyond the outer ones count to the outer bins.
        rows: How many rows each bin held.
        piles: A value that many of those had, or None.
        piled_rows: How many had it.
        slopes: Each gives the bin's other rows their mean.
        step: The precision: values are its multiples, and edges lie halfway between two. It is 0 if there is none.
    """

    edges: tuple[float, ...]
    rows: tuple[int, ...]
    piles: tuple[float | None, ...]
    piled_rows: tuple[int, ...]
    slopes: tuple[float, ...]
    step: float

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _table(self) -> Numbers:
        """The lower edge, the width, the pile, its share and the slope of each bin, of shape (5, bins)."""
        edges = np.array(self.edges)
        widths = np.diff(edges).clip(min=1e-290)  # A constant column may have none.
        shares = np.divide(self.piled_rows, self.rows)
        slopes = [slope or _LEAST_SLOPE for slope in self.slopes]
        return np.array([edges[:-1], widths, [pile or 0 for pile in self.piles], shares, slopes])

    @property
    def is_discrete(self) -> bool:
        """Whether each bin is one value, but for a few rare ones."""
        return None not in self.piles

    def normal_scores(self) -> Numbers:
        """Return Φ⁻¹ of the share of the rows below the middle of each bin."""
        ranks = (np.cumsum(self.rows) - np.divide(self.rows, 2)) / sum(self.rows)
        return np.array([NormalDist().inv_cdf(rank) for rank in ranks])

    def places(self) -> list[float | None]:
        """Return the score of each bin for an ordered unit. A pile among other values stands apart, and has None.

        It is the mean of the bin's normal score and its standard score. Ranks alone would hide a gap in the values,
        and values alone would crowd the bins beside a long tail.
        """
        ranked = self.normal_scores()
        values = self.means() / (abs(self.means()).max() or 1)  # Their squares could overflow.
        deviations = values - np.average(values, weights=self.rows)
        sd = math.sqrt(np.average(deviations**2, weights=self.rows)) or 1
        scores = (ranked + (deviations / sd).clip(ranked[0], ranked[-1])) / 2
        is_discrete = self.is_discrete
        pairs = zip(scores.round(3).tolist(), self.piles, strict=True)
        return [score if pile is None or is_discrete else None for score, pile in pairs]

    def codes(self, values: Numbers) -> Numbers:
        """Return the bin of each value, or NaN for NaN."""
        return np.where(np.isnan(values), np.nan, np.searchsorted(self.edges[1:-1], on_grid(values, self.step)))

    def means(self) -> Numbers:
        low, width, pile, share, slope = self._table
        return share * pile + (1 - share) * (low + width * mean_position(slope))

    def typical_values(self) -> Numbers:
        """Return the pile of each bin, or else its mean."""
        return np.where(self._table[3] > 0, self._table[2], self.rounded(self.means()))

    def rounded(self, values: Numbers) -> Numbers:
        """Return values at the column's precision and within its range."""
        return on_grid(values.clip(self.edges[0] + self.step / 2, self.edges[-1] - self.step / 2), self.step)

    def draw(self, codes: NDArray[np.int64], rng: np.random.Generator) -> Numbers:
        """Return a value within each of these bins."""
        low, width, pile, share, slope = self._table[:, codes]
        falling = -abs(slope)  # Drawn from the dense end, nothing cancels.
        positions = np.log1p(rng.random(len(codes)) * np.expm1(falling)) / falling
        values = low + width * np.where(slope > 0, 1 - positions, positions)
        return np.where(rng.random(len(codes)) < share, pile, self.rounded(values))

    def log_density(self, values: Numbers) -> Numbers:
        """Return log p(value | its bin), or 0 for NaN.

        With a step, the density is a value's probability over the step. Without one, a pile has its probability.
        So that no value is impossible, each bin gives the weight of one more row to an even spread over itself,
        and an outer bin gives as much to a tail ∝ 1 / (its width + the distance)².
        """
        is_known = ~np.isnan(values)
        values = on_grid(np.where(is_known, values, self.edges[0]), self.step)
        codes = self.codes(values).astype(np.int64)
        low, width, pile, share, slope = self._table[:, codes]
        rows = np.array(self.rows)[codes]
        log_total = np.log(rows + 1 + (codes == 0) + (codes == len(self) - 1))

        half_step = (abs(slope) * self.step / (2 * width)).clip(_LEAST_SLOPE, _SLOPES[-1])
        positions = (values.clip(low, low + width) - low) / width
        sloped = np.exp(slope * positions) * slope / np.expm1(slope) * np.sinh(half_step) / half_step
        inside = (rows * (1 - share) * sloped + 1) / width
        is_pile = (share > 0) & (values == pile)
        inside = np.where(is_pile, inside + rows * share / self.step if self.step else rows * share, inside)

        beyond = np.maximum(self.edges[0] - values, values - self.edges[-1])
        reach = width + beyond.clip(min=0)
        log_tail = np.log(width) - np.log(reach - self.step / 2) - np.log(reach + self.step / 2)
        return np.where(is_known, np.where(beyond > 0, log_tail, np.log(inside)) - log_total, 0)
