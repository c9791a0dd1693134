"""Rules that every row of a table keeps: columns that determine each other, one-hot columns, and planned gaps.

An RBM gives no combination a probability of 0, so these are found in the codes of the training rows, and drawn rows
that break one are moved to the nearest combination that keeps it. Codes are −1 where they are unknown.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .binning import LEAST_ROWS

Codes = NDArray[np.int32]

ANY = -1
MOST_COLUMNS = 1000
"""The search takes time with the square of the columns, so wider tables get no rules."""

_LEAST_SURPRISE = 10.0  # Nats: the evidence against chance that a finding needs, beyond the log of the tries.
_PROBES = 200
_PIECE_ENTRIES = 2**22
_SETTLED = 100  # What it costs to change a cell that an earlier rule has set, where a free one costs 1.


@dataclass(frozen=True)
class Rule:
    """The only `combinations` of codes that some `columns` take, and how many `rows` had each. `ANY` matches all."""

    columns: tuple[int, ...]
    combinations: tuple[tuple[int, ...], ...]
    rows: tuple[int, ...]

    def _pieces(self, rows: int) -> list[slice]:
        size = max(1, _PIECE_ENTRIES // (len(self.combinations) * len(self.columns)))
        return [slice(start, start + size) for start in range(0, rows, size)]

    def _mismatches(self, codes: Codes) -> NDArray[np.bool_]:
        """Return where rows differ from each combination, of shape (rows, combinations, the rule's columns)."""
        allowed = np.array(self.combinations)
        return (codes[:, None, self.columns] != allowed) & (allowed != ANY)

    def forces(self, codes: Codes, column: int, code: int) -> NDArray[np.bool_]:
        """Return the rows whose other columns leave this one no other code."""
        place = self.columns.index(column)
        is_other = np.array(self.combinations)[:, place] != code
        forced = np.zeros(len(codes), bool)
        for piece in self._pieces(len(codes)):
            fits: Any = ~np.delete(self._mismatches(codes[piece]), place, 2).any(2)
            forced[piece] = fits.any(1) & ~(fits & is_other).any(1)
        return forced


def repair(
    rules: Sequence[Rule],
    codes: Codes,
    is_fixed: NDArray[np.bool_],
    rng: np.random.Generator,
    probabilities: Mapping[int, NDArray[np.floating]] | None = None,
) -> None:
    """Change as few `codes` as make the rows keep the rules, in place, and none that `is_fixed`.

    Of two columns, the second gives way, so that the first keeps its shares. Among equally near combinations, one is
    drawn by its share of the data. Given each column's `probabilities`, the likeliest is taken.
    """
    costs = np.where(is_fixed, _SETTLED**3, 1).astype(np.int32)
    for rule in rules:
        allowed = np.array(rule.combinations)
        for piece in rule._pieces(len(codes)):
            rows = np.arange(len(codes))[piece]
            own_costs = costs[piece, None, rule.columns] + ((1, 0) if len(rule.columns) == 2 else 0)
            distances = (rule._mismatches(codes[rows]) * own_costs).sum(2)
            least = distances.min(1)
            is_broken = (least > 0) & (least < _SETTLED**3)
            rows, distances, least = rows[is_broken], distances[is_broken], least[is_broken]
            if probabilities is None:
                merits = np.log(rule.rows) + rng.gumbel(size=distances.shape)
            else:
                picks = (
                    np.where(allowed[:, place] == ANY, codes[rows, column][:, None], allowed[:, place])
                    for place, column in enumerate(rule.columns)
                )
                merits = sum(
                    np.log(probabilities[column][rows[:, None], picked] + 1e-30)
                    for column, picked in zip(rule.columns, picks, strict=True)
                )
            chosen = allowed[np.where(distances == least[:, None], merits, -np.inf).argmax(1)]
            places = np.ix_(rows, rule.columns)
            codes[places] = np.where(chosen == ANY, codes[places], chosen)
        costs[:, rule.columns] = costs[:, rule.columns].clip(min=_SETTLED)


def _table(first: Codes, second: Codes, sizes: tuple[int, int]) -> NDArray[np.int64]:
    """Return how many rows have each pair of codes."""
    are_known = (first >= 0) & (second >= 0)
    pairs = first[are_known].astype(np.int64) * sizes[1] + second[are_known]
    return np.bincount(pairs, minlength=sizes[0] * sizes[1]).reshape(sizes)


def has_dependent_gaps(codes: Codes, sizes: Sequence[int]) -> list[bool]:
    """Say for each column whether its being empty depends on the values of another, by a G-test of each pair."""
    found = [False] * len(sizes)
    if len(sizes) > MOST_COLUMNS:
        return found
    starts = np.append(0, np.cumsum(sizes))
    units = np.where(codes >= 0, codes + starts[:-1], starts[-1]).astype(np.int32)
    totals = np.bincount(units.ravel(), minlength=starts[-1] + 1)[:-1]
    owners = np.repeat(np.arange(len(sizes)), sizes)
    freedom = (np.bincount(owners, totals > 0, len(sizes)) - 1).clip(min=0)
    surprise = _LEAST_SURPRISE + 2 * math.log(len(sizes))
    limits = freedom + 2 * np.sqrt(freedom * surprise) + 2 * surprise  # Laurent and Massart's bound on χ².

    def entropy(some: NDArray[np.number], rows: NDArray[np.number]) -> Any:
        return sum(each * np.log(rows.clip(min=1) / each.clip(min=1)) for each in (some, rows - some))

    for column, size in enumerate(sizes):
        if size and (is_empty := codes[:, column] < 0).sum() >= LEAST_ROWS:
            empties = np.bincount(units[is_empty].ravel(), minlength=starts[-1] + 1)[:-1]
            whole = entropy(*(np.bincount(owners, each, len(sizes)) for each in (empties, totals)))
            within = np.bincount(owners, entropy(empties, totals), len(sizes))
            found[column] = bool((2 * (whole - within) > limits).any())
    return found


def find_rules(
    codes: Codes, sizes: Sequence[int], empty_codes: Mapping[int, int], pooled_codes: Mapping[int, int]
) -> tuple[Rule, ...]:
    """Return the rules of these rows, with those of the columns that have most codes first, since they settle others.

    Args:
        codes: Of shape (rows, columns).
        sizes: How many codes each column has, or 0 if it is to be left out.
        empty_codes: By column, the code for being empty.
        pooled_codes: By column, the code for all rare labels, which need determine nothing.
    """
    if len(sizes) > MOST_COLUMNS:
        return ()
    surprise = _LEAST_SURPRISE + 2 * math.log(len(sizes))
    groups = list(_one_hot_groups(codes, [column for column, size in enumerate(sizes) if size == 2], surprise))
    functions = list(_functions(codes, sizes, pooled_codes, surprise))
    related = {frozenset(rule.columns) for rule in functions}
    groups = [rule for rule in groups if frozenset(rule.columns) not in related]
    gaps = [rule for rule in _planned_gaps(codes, sizes, empty_codes, surprise) if set(rule.columns) not in related]
    return (*groups, *functions, *gaps)


def _functions(codes: Codes, sizes: Sequence[int], pooled: Mapping[int, int], surprise: float) -> Iterator[Rule]:
    """Yield a rule for each column whose code follows from that of another."""
    twins: set[int] = set()  # Columns that are another's with other labels, and so need no rules of their own.
    varied = [column for column, size in enumerate(sizes) if size > 1]
    for source in sorted(varied, key=lambda column: -sizes[column]):
        if source in twins:
            continue
        keys = np.where(codes[:, source] == pooled.get(source, ANY), ANY, codes[:, source])
        order = np.flatnonzero(keys >= 0)
        order = order[np.argsort(keys[order], kind="stable")]
        alike = np.flatnonzero(np.diff(keys[order]) == 0)
        alike = alike[:: 1 + len(alike) // _PROBES]
        first, second = codes[order[alike]], codes[order[alike + 1]]
        differs = ((first != second) & (first >= 0) & (second >= 0)).any(0)
        for target in [each for each in varied if not differs[each] and each != source and each not in twins]:
            table = _table(codes[:, source], codes[:, target], (sizes[source], sizes[target]))
            rows = table.sum(1)
            choices = (table > 0).sum(1)
            is_sure = (choices == 1) & (np.arange(len(rows)) != pooled.get(source, ANY))
            is_sure |= (choices == 1) & (rows >= LEAST_ROWS)
            implied = np.where(is_sure, table.argmax(1), ANY)
            chances = table.sum(0)[implied[is_sure]] / max(table.sum(), 1)
            is_function = set(np.flatnonzero(choices > 1)) <= {pooled.get(source)}
            if is_function and -(rows[is_sure] - 1) @ np.log(chances) > surprise:
                yield Rule((source, target), tuple(enumerate(implied.tolist())), tuple(rows.clip(min=1).tolist()))
                if is_sure.all() and len(set(implied)) == len(implied):
                    twins.add(target)


def _one_hot_groups(codes: Codes, binary: list[int], surprise: float) -> Iterator[Rule]:
    """Yield a rule for each group of binary columns of which just one is on, or at most one."""
    is_on, is_off = (codes[:, binary] == code for code in (1, 0))
    together = is_on.T.astype(np.float32) @ is_on.astype(np.float32)
    shares = is_on.sum(0) / (is_on | is_off).sum(0).clip(min=1)
    is_free = shares > 0
    for first in range(len(binary)):
        if not is_free[first]:
            continue
        group = [first]
        for other in np.flatnonzero(is_free & (together[first] == 0)).tolist():
            if other > first and not together[other, group].any():
                group.append(other)
        is_whole = not is_off[:, group].all(1).any() and shares[group].sum() > 0.9
        if not is_whole:  # Rare columns may miss each other by chance.
            total = shares[group].sum()
            group = [each for each in group if together[each, each] * (total - shares[each]) > surprise / 2]
        if len(group) > 1 and len(codes) > 2 * surprise:
            is_free[group] = False
            combinations = np.eye(len(group) + (not is_whole), len(group), dtype=int).tolist()
            rows = [*is_on[:, group].sum(0).tolist(), max(1, int(is_off[:, group].all(1).sum()))]
            columns = tuple(binary[each] for each in group)
            yield Rule(columns, tuple(map(tuple, combinations)), tuple(rows[: len(combinations)]))


def _planned_gaps(codes: Codes, sizes: Sequence[int], empties: Mapping[int, int], surprise: float) -> Iterator[Rule]:
    """Yield a rule for each column that is always empty at some codes of another."""
    for target, empty in empties.items():
        is_empty = (codes[:, target] == empty).astype(np.int32)
        for source in [column for column, size in enumerate(sizes) if size > 1 and column != target]:
            table = _table(codes[:, source], is_empty, (sizes[source], 2))
            is_always = (table[:, 0] == 0) & (table[:, 1] >= LEAST_ROWS)
            if (is_always & (-table[:, 1] * math.log(is_empty.mean()) > surprise)).any():
                implied = np.where(is_always, empty, ANY).tolist()
                yield Rule((source, target), tuple(enumerate(implied)), tuple(table.sum(1).clip(min=1).tolist()))
