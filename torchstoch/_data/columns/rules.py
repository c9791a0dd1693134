"""Rules that every row of a table keeps, and the repair of rows that break one.

An RBM gives no combination of codes a probability of 0, so drawn rows are moved to the nearest that the rules allow.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Codes = NDArray[np.int32]

ANY = -1
_ALL_CODES = 2**30
_PIECE_ENTRIES = 2**22
_SETTLED = 100  # What it costs to change a cell that an earlier rule has set, where a free one costs 1.
_FIXED = 10**6


@dataclass(frozen=True)
class Rule:
    """Some `columns`, whose codes lie in one of a few boxes.

    Attributes:
        lows: For each box, the least code of each column.
        highs: The greatest.
        rows: How many training rows lay in each box.
    """

    columns: tuple[int, ...]
    lows: tuple[tuple[int, ...], ...]
    highs: tuple[tuple[int, ...], ...]
    rows: tuple[int, ...]

    @classmethod
    def of(cls, columns: Iterable[int], combinations: Any, rows: Any, highs: Any = None) -> Self:
        """Return the rule that allows these combinations of codes, in which `ANY` matches all, or up to `highs`."""
        lows = np.array(combinations)
        highs = np.where(lows == ANY, _ALL_CODES, lows) if highs is None else highs
        corners = (tuple(map(tuple, each.tolist())) for each in (lows.clip(min=0), highs))
        return cls(tuple(columns), next(corners), next(corners), tuple(np.clip(rows, 1, None).tolist()))

    @cached_property
    def _corners(self) -> NDArray[np.int32]:
        return np.array([self.lows, self.highs], np.int32)

    def _pieces(self, rows: int) -> list[NDArray[np.intp]]:
        size = max(1, _PIECE_ENTRIES // self._corners[0].size)
        return [np.arange(start, min(start + size, rows)) for start in range(0, rows, size)]

    def _misses(self, codes: Codes, rows: Any) -> Any:
        """Return where some rows lie outside each box, of shape (rows, boxes, the rule's columns)."""
        own = codes[np.ix_(rows, self.columns)][:, None]
        return (own < self._corners[0]) | (own > self._corners[1])

    def allows(self, row: Codes, is_known: NDArray[np.bool_]) -> bool:
        """Say whether any box holds the known codes of one row."""
        return not (self._misses(row[None], [0]) & is_known[list(self.columns)]).any(2).all()

    def forces(self, codes: Codes, column: int, code: int) -> NDArray[np.bool_]:
        """Return the rows whose other columns leave this one no other code."""
        place = self.columns.index(column)
        has_others = (self._corners[..., place] != code).any(0)
        forced = np.zeros(len(codes), bool)
        for rows in self._pieces(len(codes)):
            fits = ~np.delete(self._misses(codes, rows), place, 2).any(2)
            forced[rows] = fits.any(1) & ~(fits & has_others).any(1)
        return forced

    def _drawn(self, own: Codes, is_nearest: Any, rng: np.random.Generator) -> Codes:
        """Return rows within one of their nearest boxes, which is drawn by its share of the data."""
        merits = np.log(self.rows) + rng.gumbel(size=is_nearest.shape)
        low, high = self._corners[:, np.where(is_nearest, merits, -np.inf).argmax(1)]
        inside = low + (high - low + 1) * rng.triangular(0, 0.5, 1, own.shape)
        return np.where((own < low) | (own > high), inside.astype(np.int32), own)

    def _likeliest(self, own: Codes, is_nearest: Any, probabilities: Sequence[NDArray[np.floating]]) -> Codes:
        """Return the rows as they would be in the likeliest of their nearest boxes."""
        moved = own[:, None].clip(*self._corners)
        chances = (np.take_along_axis(each, moved[..., place], 1) for place, each in enumerate(probabilities))
        merits = sum(np.log(each + 1e-30) for each in chances)
        return moved[np.arange(len(own)), np.where(is_nearest, merits, -np.inf).argmax(1)]


def repair(
    rules: Sequence[Rule],
    codes: Codes,
    is_fixed: NDArray[np.bool_],
    rng: np.random.Generator,
    probabilities: Mapping[int, NDArray[np.floating]] | None = None,
) -> None:
    """Change as few `codes` as make the rows keep the rules, in place, and none that `is_fixed`.

    Of two columns the second gives way, so that the first keeps its shares. The change is a random one, or given each
    column's `probabilities`, the likeliest.
    """
    costs = np.where(is_fixed, _FIXED, 1).astype(np.int32)
    for rule in rules:
        for rows in rule._pieces(len(codes)):
            own_costs = costs[rows][:, rule.columns] + ((1, 0) if len(rule.columns) == 2 else 0)
            distances = (rule._misses(codes, rows) * own_costs[:, None]).sum(2)
            least = distances.min(1)
            is_broken = (least > 0) & (least < _FIXED)
            is_nearest = (distances == least[:, None])[is_broken]
            cells = np.ix_(rows[is_broken], np.array(rule.columns))
            if probabilities is None:
                codes[cells] = rule._drawn(codes[cells], is_nearest, rng)
            else:
                chances = [probabilities[column][rows[is_broken]] for column in rule.columns]
                codes[cells] = rule._likeliest(codes[cells], is_nearest, chances)
        costs[:, rule.columns] = costs[:, rule.columns].clip(min=_SETTLED)
