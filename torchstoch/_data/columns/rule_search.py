"""Finding the rules of a table in the codes of its training rows, which are −1 where they are unknown."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .binning import LEAST_ROWS
from .column import Column
from .rules import ANY, Codes, Rule

MOST_COLUMNS = 1000
"""The search takes time with the square of the columns, so wider tables get no rules."""

_LEAST_SURPRISE = 10.0  # Nats: the evidence against chance that a finding needs, beyond the log of the tries.
_PROBES = 200
_CLOSE_CORRELATION = 0.8
_LEAST_BAND_ROWS = 50
_BAND_MARGIN = 1.1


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


def find_rules(codes: Codes, columns: Sequence[Column]) -> tuple[Rule, ...]:
    """Return the rules of these rows, with those of the columns that have most codes first, as they settle others."""
    if len(columns) > MOST_COLUMNS:
        return ()
    sizes = [column._size for column in columns]
    empties = {place: code for place, column in enumerate(columns) if (code := column._empty_code) is not None}
    pooled = {place: code for place, column in enumerate(columns) if (code := column._pooled_code) is not None}
    scores = {
        place: column.bins.normal_scores()
        for place, column in enumerate(columns)
        if column.bins is not None and not (column.bins.is_discrete or column.can_be_empty)
    }
    surprise = _LEAST_SURPRISE + 2 * math.log(len(columns))
    functions = list(_functions(codes, sizes, pooled, surprise))
    related = {frozenset(rule.columns) for rule in functions}

    def others(rules: Iterator[Rule]) -> list[Rule]:
        return [rule for rule in rules if frozenset(rule.columns) not in related]

    return (
        *others(_one_hot_groups(codes, [place for place, size in enumerate(sizes) if size == 2], surprise)),
        *others(_bands(codes, scores) if scores else iter(())),
        *functions,
        *others(_planned_gaps(codes, sizes, empties, surprise)),
    )


def _functions(codes: Codes, sizes: Sequence[int], pooled: Mapping[int, int], surprise: float) -> Iterator[Rule]:
    """Yield a rule for each column whose code follows from that of another. Pooled labels may imply none."""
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
                yield Rule.of((source, target), list(enumerate(implied)), rows)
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
            combinations = np.eye(len(group) + (not is_whole), len(group), dtype=int)
            rows = [*is_on[:, group].sum(0).tolist(), is_off[:, group].all(1).sum()]
            columns = tuple(binary[each] for each in group)
            yield Rule.of(columns, combinations, rows[: len(combinations)])


def _planned_gaps(codes: Codes, sizes: Sequence[int], empties: Mapping[int, int], surprise: float) -> Iterator[Rule]:
    """Yield a rule for each column that is always empty at some codes of another."""
    for target, empty in empties.items():
        is_empty = (codes[:, target] == empty).astype(np.int32)
        for source in [column for column, size in enumerate(sizes) if size > 1 and column != target]:
            table = _table(codes[:, source], is_empty, (sizes[source], 2))
            is_always = (table[:, 0] == 0) & (table[:, 1] >= LEAST_ROWS)
            if (is_always & (-table[:, 1] * math.log(is_empty.mean()) > surprise)).any():
                implied = np.where(is_always, empty, ANY).tolist()
                yield Rule.of((source, target), list(enumerate(implied)), table.sum(1))


def _bands(codes: Codes, scores: Mapping[int, NDArray[np.float64]]) -> Iterator[Rule]:
    """Yield the joint range of pairs of closely related numbers: a band around the line through their normal scores.

    The likelihood hardly feels one row in 200 far off such a line, so training leaves that many there. The pairs are a
    maximum spanning forest by Prim's algorithm, so the repair of one never undoes that of another.
    """
    columns = list(scores)
    is_known = (codes[:, columns] >= 0).astype(np.float32)
    table = is_known * np.array([scores[each][codes[:, each]] for each in columns], np.float32).T
    squares = np.square(table).T @ is_known
    correlations = table.T @ table / np.sqrt(squares * squares.T).clip(min=1e-9)
    strengths = abs(correlations) * (is_known.T @ is_known >= _LEAST_BAND_ROWS)
    links = np.zeros(len(columns))
    parents = np.zeros(len(columns), int)
    is_left = np.ones(len(columns), bool)
    while is_left.any():
        child = int(np.where(is_left, links, -1).argmax())
        parent = parents[child]
        if links[child] >= _CLOSE_CORRELATION:
            source, target = columns[parent], columns[child]
            both = is_known[:, parent] * is_known[:, child] > 0
            slope = correlations[parent, child]
            residuals = table[both, child] - slope * table[both, parent]
            ends = slope * scores[source][:, None] + _BAND_MARGIN * np.array([residuals.min(), residuals.max()])
            # Each end goes to the nearest bin, so that no training row is left out and no band is empty.
            low, high = np.searchsorted((scores[target][1:] + scores[target][:-1]) / 2, ends).T
            bins = np.arange(len(low))
            rows = np.bincount(codes[codes[:, source] >= 0, source], minlength=len(bins))
            yield Rule.of((source, target), np.c_[bins, low], rows, np.c_[bins, high])
        is_left[child] = False
        parents[strengths[child] > links] = child
        links = np.maximum(links, strengths[child])
