"""Telling the kind of each column of a frame from its cells, and fitting its labels or bins to the training rows."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._checks import check_choice
from ..frames import is_frame, listed
from . import suspicions
from .binning import FEW_VALUES, LEAST_ROWS, fit_bins
from .cells import GAPS_IN_TEXT, Cells, Label, Table
from .column import OTHER, Column
from .numbers import PLAIN
from .rule_search import find_rules, has_dependent_gaps
from .schema import Schema
from .spans import find_spans
from .times import DAY, MONTH_FORMATS, to_units

KINDS = ("binary", "categorical", "real", "ordered", "gaussian")
_MOST_INFERRED_CATEGORIES = 1000
_MOST_UNITS = 1_000_000
_MOST_DECIMALS = 6
_LARGEST_GAUSSIAN = 1e38  # Such units hold their values in float32.
_STEPS_OF_SECONDS = (DAY, 3600.0, 1800.0, 900.0, 300.0, 60.0, 1.0)
_ID_NAME = re.compile(r"(^|[\W_])(id|ID|Id)$|[a-z](Id|ID)$|^Unnamed|^[Ii]ndex$")
_LIKE_A_NUMBER = re.compile(r"\W{0,3}\d")
_ABBREVIATION = re.compile(r"[A-Z]{2,5}")


def infer_schema(
    frame: Any, kinds: Mapping[Any, str], drop: Iterable[Any], name: str, keep_rare: bool, rows: Any = None
) -> Schema:
    """How cells are spelled is told from the whole frame, and all that a model keeps from the training `rows` alone."""
    positions, kinds = chosen_columns(frame, kinds, drop, name)
    table = Table(frame, name)
    rows = np.arange(len(frame)) if rows is None else np.asarray(rows)
    headers = frame.columns.tolist()
    columns = []
    refusals = {}
    codes = np.full((len(rows), len(positions)), -1, np.int32)
    for place, position in enumerate(positions):
        header = headers[position]
        try:
            cells = table.cells(position)
            column, codes[:, place] = _column(header, cells, kinds.get(str(header)), rows, keep_rare)
            columns.append(column)
        except ValueError as error:
            refusals[header] = error
    if refusals:
        others = f". These columns are refused too: {listed(list(refusals)[1:])}" if len(refusals) > 1 else ""
        raise ValueError(f"{next(iter(refusals.values()))}{others}")
    if (units := sum(max(column._size, 1) for column in columns)) > _MOST_UNITS:
        raise ValueError(f"{name} needs {units:,} visible units, over the limit of {_MOST_UNITS:,}; drop some columns")
    suspicions.warn_of_last_row(frame, name)
    schema = _with_rules(columns, codes[(codes >= 0).any(1)])
    timed = [place for place, column in enumerate(columns) if column.times is not None]
    times = {place: columns[place]._values(table.cells(positions[place]))[rows] for place in timed if len(timed) > 1}
    return replace(schema, spans=find_spans(times, schema.columns, schema.rules), missing=table.options.missing)


def chosen_columns(
    frame: Any, kinds: Mapping[Any, str], drop: Iterable[Any], name: str
) -> tuple[list[int], dict[str, str]]:
    """Return the positions of the columns that are not dropped, and `kinds` by the text of their names."""
    if not is_frame(frame):
        raise ValueError(f"{name} must be a pandas.DataFrame, got {type(frame).__name__}")
    headers = frame.columns.tolist()
    if frame.columns.has_duplicates:
        repeated = headers[int(frame.columns.duplicated().argmax())]
        raise ValueError(f"{name} has several columns named {repeated!r}; give each its own name")
    if odd := [header for header in headers if type(header) not in (str, int, float, bool)]:
        raise ValueError(f"{name} has a column named {odd[0]!r}; name the columns with text or numbers")
    kinds = {str(header): kind for header, kind in kinds.items()}
    dropped = {drop} if isinstance(drop, str) else set(map(str, drop))
    if unknown := sorted((kinds.keys() | dropped) - set(map(str, headers))):
        raise ValueError(f"{name} has no column {unknown[0]!r}; its first ones are {headers[:8]}")
    if len(frame) == 0 or len(dropped) == len(headers):
        raise ValueError(f"{name} has no {'columns left' if len(frame) else 'rows'}")
    return [position for position, header in enumerate(headers) if str(header) not in dropped], kinds


def _with_rules(columns: list[Column], codes: NDArray[np.int32]) -> Schema:
    for place, is_dependent in enumerate(has_dependent_gaps(codes, [column._size for column in columns])):
        if is_dependent:
            column = columns[place]
            codes[codes[:, place] < 0, place] = column._size
            kind = "categorical" if column.kind == "binary" else column.kind
            columns[place] = replace(column, kind=kind, can_be_empty=True)
    return Schema(tuple(columns), rules=find_rules(codes, columns))


def _column(header: Label, cells: Cells, kind: str | None, rows: Any, keep_rare: bool) -> tuple[Column, Any]:
    """Return a column, and the codes of these rows, with −1 for gaps and for Gaussian values."""
    if kind is not None:
        check_choice(f"the kind of {cells.name}", kind, KINDS)
    labels = _labels(cells, kind)
    if not labels:
        raise ValueError(f"{cells.name} is empty; drop it (--drop)")
    if kind is None:
        kind = _infer_kind(header, cells, labels)
        if kind != "real":
            suspicions.warn_of_labels(cells, set(labels.values()))
    if kind in ("binary", "categorical"):
        return _column_of_labels(header, cells, kind, labels, rows, keep_rare)
    return _column_of_values(header, cells, kind, rows, keep_rare)


def _labels(cells: Cells, kind: str | None) -> dict[int, Label]:
    """Return by position the distinct cells that are not gaps, as numbers if all are numbers and none is a code."""
    is_plain = kind not in ("binary", "categorical") or all(map(PLAIN.fullmatch, cells.texts.values()))
    has_bools = any(isinstance(cell, bool) for cell in cells.present.values())
    if cells.are_numbers and is_plain and not (has_bools or cells.zero_padded or cells.twin_decimals):
        return cells.as_numbers
    words = {cell for cell in cells.distinct if cell is not None and cell not in GAPS_IN_TEXT}
    is_region = 2 * sum(bool(_ABBREVIATION.fullmatch(str(word))) for word in words - {"YES", "NO", "TRUE", "FALSE"})
    words |= {"NA"} if is_region > len(words) else set()  # Beside EU or ZA, it is North America or Namibia.
    return {position: cell for position, cell in enumerate(cells.distinct) if cell is not None and cell in words}


def _are_times(cells: Cells, distinct: int) -> bool:
    """Few cells such as 1.2.10, 2010-11 or 9:30 may be anything, and serve well as labels."""
    if cells.dtype.kind in "Mm":
        return True
    formats = cells.possible_formats
    is_sure = bool(formats) and "%Y" in formats[0] and formats[0] not in MONTH_FORMATS
    return bool(formats) and distinct > (2 if is_sure else FEW_VALUES)


def _are_mostly_times(cells: Cells) -> bool:
    return not cells.are_numbers and 2 * len(cells.non_times()) < len(cells.present)


def _infer_kind(header: Label, cells: Cells, labels: dict[int, Label]) -> str:
    values: set[Any] = set(labels.values())
    known = int(cells.counts()[list(labels)].sum())
    is_numeric = not any(isinstance(value, str | bool) for value in values)
    if _are_times(cells, len(values)):
        return "real"
    if len(values) == 2 or values in ({0}, {1}):
        return "binary"
    if len(values) == 1:
        return "categorical"
    if is_numeric:
        is_whole = all(isinstance(value, int) for value in values)
        counts_rows = len(values) == known and max(values) - min(values) < 2 * known
        are_ids = len(values) > FEW_VALUES and (counts_rows or _ID_NAME.search(str(header)))
        if is_whole and (are_ids or len(set(map(float, values))) < len(values)):  # As floats, long codes would merge.
            raise _ids_error(cells, len(values), known, "real or categorical")
        return "real"
    if len(values) > FEW_VALUES and not cells.zero_padded:
        if cells.are_numbers:
            suspicions.warn_of_twins(cells)
            return "real"
        # These name the cell that keeps the column from being one of dates or of numbers.
        if _are_mostly_times(cells):
            cells.seconds()
        if 2 * sum(bool(_LIKE_A_NUMBER.match(str(value))) for value in values) > len(values):
            cells.numbers()
    if len(values) > min(_MOST_INFERRED_CATEGORIES, max(FEW_VALUES, known / 2)):
        raise _ids_error(cells, len(values), known, "real or categorical" if cells.are_numbers else "categorical")
    return "categorical"


def _ids_error(cells: Cells, distinct: int, known: int, kinds: str) -> ValueError:
    return ValueError(
        f"{cells.name} has {distinct:,} different values in {known:,} rows, as ids or free text have; "
        f"drop it (--drop), or if it is data set its kind to {kinds}"
    )


def _too_rare(cells: Cells, count: int, rows: Any) -> ValueError:
    where = " in the rows that are not held out" * (len(rows) < len(cells.positions))
    remedy = ", or let the model keep rare values (--keep-rare)" * (count > 0)
    return ValueError(f"{cells.name} has {count} values{where}, which is too few; drop it (--drop){remedy}")


def _column_of_labels(
    header: Label, cells: Cells, kind: str, labels: dict[int, Label], rows: Any, keep_rare: bool
) -> tuple[Column, Any]:
    counts: Counter[Any] = Counter()
    for position, count in enumerate(cells.counts(rows).tolist()):
        if position in labels and count:
            counts[labels[position]] += count
    values = set(labels.values())
    kept: list[Any]
    if values <= {0, 1}:  # These tell nothing of any row.
        kept = [False, True] if isinstance(next(iter(values)), bool) else [0, 1]
    elif kind == "binary" and len(values) != 2:
        raise ValueError(f"{cells.name} has {len(values)} different values, so it is not binary; make it categorical")
    else:
        kept = [label for label, count in counts.items() if keep_rare or count >= LEAST_ROWS]
        kept.sort(key=str if any(isinstance(label, str) for label in kept) else None)
        suspicions.warn_of_pooling(cells, counts, kept)
        kept += [OTHER] * (len(kept) < len(counts) and OTHER not in kept)
    if not counts:
        raise _too_rare(cells, 0, rows)
    mark = cells.mark if labels is vars(cells).get("as_numbers") else "."
    column = Column(header, kind if len(kept) == 2 else "categorical", tuple(kept), decimal_mark=mark)
    code_of = {label: code for code, label in enumerate(kept)}
    codes = np.full(len(cells.distinct), -1)
    codes[list(labels)] = [code_of.get(label, code_of.get(OTHER, -1)) for label in labels.values()]
    return column, codes[cells.positions[rows]]


def _column_of_values(header: Label, cells: Cells, kind: str, rows: Any, keep_rare: bool) -> tuple[Column, Any]:
    if cells.dtype.kind in "Mm" or cells.possible_formats or _are_mostly_times(cells):
        seconds = cells.seconds()
        times = cells.time_spelling().kind(seconds)
        column = Column(header, "gaussian", times=times)
        values = to_units(seconds, times)
        suspicions.warn_of_times(cells, seconds)
    else:
        values = cells.numbers()
        column = Column(header, "gaussian", decimal_mark=cells.mark)
        suspicions.warn_of_gap_codes(cells, values[~np.isnan(values)])
    values = values[rows]
    known = values[~np.isnan(values)]
    if len(known) < (1 if keep_rare or kind == "gaussian" else LEAST_ROWS):
        raise _too_rare(cells, len(known), rows)
    if kind != "gaussian":
        steps = None if column.times is None else (1.0,) if column.times in ("dates", "months") else _STEPS_OF_SECONDS
        bins = fit_bins(known, steps)
        return replace(column, kind="ordered", bins=bins), np.nan_to_num(bins.codes(values), nan=-1)
    if abs(known).max() > _LARGEST_GAUSSIAN:
        raise ValueError(f"{cells.name} has {abs(known).max():g}, which Gaussian units cannot hold; make it real")
    fits = (decimals for decimals in range(_MOST_DECIMALS + 1) if (known.round(decimals) == known).all())
    return replace(column, decimals=next(fits, None), is_nonnegative=bool(known.min() >= 0)), -1
