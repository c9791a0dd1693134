"""Times that always follow others, as a delivery does its order. Bins are too coarse to keep that, so values do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .binning import fit_bins
from .bins import Bins, Numbers
from .column import Column
from .rules import Rule

_LEAST_ROWS = 50


@dataclass(frozen=True)
class Span:
    """The places of two columns of times, and the `lengths` from the first to the second, which are never negative."""

    start: int
    end: int
    lengths: Bins

    def _draw(self, count: int, rng: np.random.Generator | None) -> Numbers:
        """Return random lengths, or without `rng` the median."""
        ranks = np.full(count, 0.5) if rng is None else rng.random(count)
        codes = np.searchsorted(np.cumsum(self.lengths.rows), ranks * sum(self.lengths.rows))
        return self.lengths.typical_values()[codes] if rng is None else self.lengths.draw(codes, rng)


def find_spans(values: Mapping[int, Numbers], columns: Sequence[Column], rules: Sequence[Rule]) -> tuple[Span, ...]:
    """Return for each column of times the span from the nearest that is never later, with the earliest spans first.

    Args:
        values: By place, the training rows of the columns of times, with NaN in their gaps.
        columns: All of the table's.
        rules: A column gets no span if one of these ties its bin to a label, as moving its values would break that.
    """
    bins = {place: each.bins for place, each in enumerate(columns) if each.bins and not each.bins.is_discrete}
    ties = [rule.columns for rule in rules if not bins.keys() >= set(rule.columns)]
    pinned = {place for tie in ties for place in tie if place == tie[0] or not columns[place].can_be_empty}
    places = sorted((values.keys() & bins.keys()) - pinned, key=lambda place: (np.nanmedian(values[place]), place))
    spans = []
    for rank, end in enumerate(places):
        for start in reversed(places[:rank]):
            lengths = values[end] - values[start]
            lengths = lengths[~np.isnan(lengths)]
            if columns[start].times == columns[end].times and len(lengths) >= _LEAST_ROWS and lengths.min() >= 0:
                spans.append(Span(start, end, fit_bins(lengths, (min(bins[start].step, bins[end].step) or 1.0,))))
                break
    return tuple(spans)


def places_of(spans: Sequence[Span]) -> list[int]:
    """Return the columns of these spans, with each start before its end."""
    return list(dict.fromkeys(place for span in spans for place in (span.start, span.end)))


def keep_spans(
    spans: Sequence[Span],
    columns: Sequence[Column],
    values: Mapping[int, Numbers],
    is_fixed: Mapping[int, NDArray[np.bool_]],
    rng: np.random.Generator | None,
) -> None:
    """Give a new length to each span that has one beyond those of the data, by changing the `values` in place.

    The spans form trees. One pass goes from the fixed cells back to the roots, and another on from those to the rest.
    """
    places = places_of(spans)
    is_settled = {place: is_fixed[place].copy() for place in places}
    for place, is_last_pass in [*((each, False) for each in reversed(places)), *((each, True) for each in places)]:
        own, bins = values[place], columns[place].bins
        assert bins is not None
        low, high, new = np.full((3, len(own)), np.nan)
        for span in [span for span in spans if place in (span.start, span.end)]:
            other, sign = (span.start, 1) if place == span.end else (span.end, -1)
            anchors = np.where(is_settled[other], values[other], np.nan)
            least, most = np.sort(sign * span.lengths.rounded(np.array([-np.inf, np.inf])))
            low, high = np.fmax(low, anchors + least), np.fmin(high, anchors + most)
            new = np.where(np.isnan(anchors), new, anchors + sign * span._draw(len(own), rng))
        is_broken = ~is_settled[place] & ((own < low) | (own > high))
        own[is_broken] = bins.rounded(new).clip(low, high)[is_broken]
        is_settled[place] |= is_last_pass | ~np.isnan(new)
