"""Telling the kind of each column of a frame from its cells."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..._checks import check_choice
from ..._warn import warn
from ..frames import is_frame, listed
from .cells import GAP_WORDS, Cells, Label
from .scales import choose_scale
from .schema import DAY, Column, Schema

KINDS = {"binary": "binary", "categorical": "categorical", "real": "gaussian", "gaussian": "gaussian"}
_MOST_NUMERIC_CATEGORIES = 20
_MOST_INFERRED_CATEGORIES = 1000
_MOST_UNITS = 1_000_000
_MOST_DECIMALS = 6
_TOTAL_WORDS = {"total", "totals", "grand total", "sum"}
_WITH_SEPARATORS = re.compile(r"[+-]?[\d.\s']+,[\d,.]+|[+-]?\d{1,3}([\s']\d{3})+(\.\d+)?")
_OTHER_DATE = re.compile(r"(\d\d?[-/. ](\d\d?|[A-Za-z]{3})[-/. ]\d\d(\d\d)?|\d{4}/\d\d?/\d\d?)( .*)?")
_GAP_CODE = re.compile(r"-1|-9+|99+")
_GAP_CODE_DISTANCE = 3  # From the nearest other value, in the sds of the others.
_ID_NAME = re.compile(r"(^|[\W_])(id|ID|Id|index)$|[a-z](Id|ID)$|^Unnamed")


def infer_schema(frame: Any, kinds: Mapping[Any, str], drop: Iterable[Any], name: str) -> Schema:
    if not is_frame(frame):
        raise ValueError(f"{name} must be a pandas.DataFrame, got {type(frame).__name__}")
    headers = frame.columns.tolist()
    if frame.columns.has_duplicates:
        repeated = headers[int(frame.columns.duplicated().argmax())]
        raise ValueError(f"{name} has several columns named {repeated!r}; give each its own name")
    kinds = {str(header): kind for header, kind in kinds.items()}
    dropped = {drop} if isinstance(drop, str) else set(map(str, drop))
    if unknown := sorted((kinds.keys() | dropped) - set(map(str, headers))):
        raise ValueError(f"{name} has no column {unknown[0]!r}; its first ones are {headers[:8]}")
    if len(frame) == 0 or len(dropped) == len(headers):
        raise ValueError(f"{name} has no {'columns left' if len(frame) else 'rows'}")
    columns = []
    refusals = {}
    for header, series in frame.items():
        if type(header) not in (str, int, float, bool):
            raise ValueError(f"{name} has a column named {header!r}; name the columns with text or numbers")
        if str(header) not in dropped:
            try:
                columns.append(_column(header, Cells(series, f"column {header!r} of {name}"), kinds.get(str(header))))
            except ValueError as error:
                refusals[header] = error
    if refusals:
        others = f". These columns are refused too: {listed(list(refusals)[1:])}" if len(refusals) > 1 else ""
        raise ValueError(f"{next(iter(refusals.values()))}{others}")
    if (units := sum(max(len(column.labels), 1) for column in columns)) > _MOST_UNITS:
        raise ValueError(f"{name} needs {units:,} visible units, over the limit of {_MOST_UNITS:,}; drop some columns")
    first_cells = frame.iloc[:, 0]
    if _plain(last := first_cells.iloc[-1]) in _TOTAL_WORDS and first_cells.isin([last]).sum() == 1:
        warn(f"the last row of {name} begins with {last!r}, and is read as data; if it adds up the others, remove it")
    return Schema(tuple(columns))


def _plain(label: Any) -> str:
    """Return a label without the differences that typing and exports bring in."""
    text = unicodedata.normalize("NFKC", str(label)).casefold()
    return " ".join(text.split()).strip(".:\0")


def _warn_of_look_alikes(cells: Cells, labels: list[Label]) -> None:
    seen: dict[str, Label] = {}
    for label in labels:
        # Single letters and pairs, such as the genotypes Aa and aa, differ in case on purpose.
        if len(plain := _plain(label)) > 2 and seen.setdefault(plain, label) != label:
            warn(
                f"{cells.name} has {seen[plain]!a} and {label!a}, which are read as two categories; "
                "if they are one, spell them alike"
            )
            return


def _column(header: Label, cells: Cells, given_kind: str | None) -> Column:
    labels = cells.sorted_labels()
    if not labels:
        raise ValueError(f"{cells.name} is empty; drop it (--drop)")
    if given_kind is not None:
        check_choice(f"the kind of {cells.name}", given_kind, tuple(KINDS))
    kind = _infer_kind(header, cells, labels) if given_kind is None else KINDS[given_kind]
    if kind == "gaussian":
        return _time_column(header, cells) if cells.are_times else _real_column(header, cells)
    if kind == "binary" and labels in ([0], [1]):
        labels = [False, True] if isinstance(labels[0], bool) else [0, 1]
    if kind == "binary" and len(labels) != 2:
        raise ValueError(f"{cells.name} has {len(labels)} different values, so it is not binary; make it categorical")
    suspects = [label for label in labels if str(label).lower() in GAP_WORDS - {"none", "-"}]
    if suspects and given_kind is None:
        warn(f"{cells.name} has {suspects[0]!r}, which is read as a category; if it marks a gap, empty those cells")
    if given_kind is None:
        _warn_of_look_alikes(cells, labels)
    return Column(header, kind, tuple(labels))


def _real_column(header: Label, cells: Cells) -> Column:
    values = cells.spread(cells.numbers())
    values = values[~np.isnan(values)]
    _warn_of_gap_codes(cells, values)
    fits = (decimals for decimals in range(_MOST_DECIMALS + 1) if (values.round(decimals) == values).all())
    return Column(header, "gaussian", (), next(fits, None), bool(values.min() >= 0), choose_scale(values))


def _time_column(header: Label, cells: Cells) -> Column:
    seconds = cells.spread(cells.seconds())
    seconds = seconds[~np.isnan(seconds)]
    times = "times in UTC" if cells.has_time_zone else "times" if (seconds % DAY).any() else "dates"
    scale = choose_scale(seconds / (DAY if times == "dates" else 1), has_zero=False)
    return Column(header, "gaussian", scale=scale, times=times)


def _warn_of_gap_codes(cells: Cells, values: NDArray[np.float64]) -> None:
    for end in {values.min(), values.max()}:
        others = values[values != end]
        if _GAP_CODE.fullmatch(f"{end:.15g}") and len(others) > _MOST_NUMERIC_CATEGORIES:
            is_lone_negative = end < 0 <= others.min()
            if is_lone_negative or abs(others - end).min() > _GAP_CODE_DISTANCE * others.std():
                warn(f"{cells.name} has {end:.15g}, which is read as a value; if it marks a gap, empty those cells")


def _infer_kind(header: Label, cells: Cells, labels: list[Label]) -> str:
    if cells.has_time_dtype or (len(labels) > _MOST_NUMERIC_CATEGORIES and cells.are_times):
        return "gaussian"
    if len(labels) == 2 or labels in ([0], [1]):
        return "binary"
    present = np.array([label is not None for label in cells.labels(cells.is_numeric)], float)
    known = int(np.nansum(cells.spread(present)))
    if cells.is_numeric:
        numbers: list[Any] = labels
        is_whole = all(isinstance(label, int) for label in labels)
        if len(labels) == 1 or len(labels) <= min(_MOST_NUMERIC_CATEGORIES, known / (2 if is_whole else 10)):
            return "categorical"
        counts_rows = len(labels) == known > _MOST_NUMERIC_CATEGORIES and numbers[-1] - numbers[0] < 2 * known
        if is_whole and (counts_rows or _ID_NAME.search(str(header))):
            raise _ids_error(cells, len(labels), known, "real or categorical")
        return "gaussian"
    if len(labels) > _MOST_NUMERIC_CATEGORIES and (len(cells.words) < len(labels) / 2 or _has_separators(cells)):
        cells.numbers()  # It is a column of numbers with a flaw, and this names the place.
    if len(labels) > _MOST_NUMERIC_CATEGORIES and all(_OTHER_DATE.fullmatch(str(each)) for each in labels[1:-1]):
        cells.seconds()  # The order of day and month would be a guess, and this says how to write them.
    if len(labels) > min(_MOST_INFERRED_CATEGORIES, max(_MOST_NUMERIC_CATEGORIES, known / 2)):
        raise _ids_error(cells, len(labels), known, "categorical")
    return "categorical"


def _has_separators(cells: Cells) -> bool:
    return all(_WITH_SEPARATORS.fullmatch(str(cells.distinct[position])) for position in cells.words)


def _ids_error(cells: Cells, distinct: int, known: int, kinds: str) -> ValueError:
    return ValueError(
        f"{cells.name} has {distinct:,} different values in {known:,} rows, as ids or free text have; "
        f"drop it (--drop), or if it is data set its kind to {kinds}"
    )
