"""Where a table lies among the rows of a sheet: below any title, under its header, and without padding."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..._warn import warn
from ..columns.cells import Cells
from .formulas import unguarded
from .text import check_size

TOP = 200
"""The records from which the layout is told."""

_MOST_TITLES = 30
_MOST_SHARED_CELLS = 10**6


class Record(NamedTuple):
    """The cells of one row of a sheet, and the line at which it starts."""

    line: int
    cells: Sequence[Any]

    @property
    def filled(self) -> list[int]:
        return [place for place, cell in enumerate(self.cells) if str(cell).strip()]

    @property
    def is_blank(self) -> bool:
        """Whether it is an empty line, as opposed to a row of empty cells."""
        return len(self.cells) <= 1 and not self.filled


class Layout(NamedTuple):
    """A table as a frame, whose index holds the line of each row, and the place in the sheet of each of its columns."""

    frame: Any
    places: list[int]


def usual_width(records: Iterable[Record]) -> tuple[int, int]:
    """Return the commonest number of cells, and how many records have it."""
    widths = Counter(len(record.cells) for record in records if not record.is_blank)
    return max(widths.items(), key=lambda item: item[::-1], default=(0, 0))


def count_titles(top: Sequence[Record]) -> int:
    """Return how many records stand above the header: empty ones, and ones that fill only part of the table's width.

    Such a part is at most half, unless an empty record follows, and it does not reach the last column.
    """
    width, _ = usual_width(top)
    used = sorted({place for record in top if len(record.cells) == width for place in record.filled})
    for count, record in enumerate(top[:_MOST_TITLES]):
        filled = record.filled
        is_set_off = count + 1 < len(top) and not top[count + 1].filled
        if filled and not (used and filled[-1] < used[-1] and (2 * len(filled) <= len(used) or is_set_off)):
            return count
    return next((count for count, record in enumerate(top) if record.filled), len(top))


def lay_out(records: Iterable[Record], path: Path, header: bool | None) -> Layout:
    """Return the table in `records`. With `header` None, it has one unless that looks like data."""
    import pandas

    records = iter(records)
    top = list(islice(records, TOP))
    if not any(record.filled for record in top):
        raise ValueError(f"{path} is empty" if len(top) < TOP else f"the first {TOP} lines of {path} are empty")
    start = count_titles(top)
    if header is False:  # With no header to come, only a record of another width is surely no row.
        start = next(count for count, record in enumerate(top) if len(record.cells) == usual_width(top)[0])
    first = top[start]
    lines, table = _gather(chain(top[start:], records), first, path)
    is_filled = table != ""
    places = np.flatnonzero(is_filled.any(0) | (header is False)).tolist()
    frame = pandas.DataFrame(table[:, places], pandas.Index(lines, name="line"), places, dtype=object)
    if header is not False:
        frame = _with_header(frame, path, header is None)
    if titles := [record for record in top[:start] if record.filled]:
        title = titles[0].cells[titles[0].filled[0]]
        warn(f"{path} is read from line {first.line} on, as {title!r:.80} at line {titles[0].line} looks like a title")
    return Layout(frame, places)


def _gather(records: Iterable[Record], first: Record, path: Path) -> tuple[list[int], Any]:
    """Return the lines of the rows, and their cells as an array. In a lone column, an empty line is a gap."""
    width = len(first.cells)
    lines = []
    cells: list[Any] = []
    shared: dict[Any, Any] = {}  # Equal cells are one object, so that memory goes with the distinct ones.
    for record in records:
        row = record.cells
        if len(row) != width:
            if not record.is_blank:
                raise ValueError(
                    f"line {record.line} of {path} has {len(row)} cells, but line {first.line} has {width}; give each "
                    "row as many, put cells that hold the separator in quotes, and remove notes"
                )
            if width > 1:
                continue
            row = [""]
        lines.append(record.line)
        cells += map(shared.setdefault, row, row) if isinstance(row, list) else row
        check_size(len(cells), "cells", path)
        if len(shared) > _MOST_SHARED_CELLS:
            shared.clear()
    return lines, np.array(cells, object).reshape(-1, width)


def _with_header(frame: Any, path: Path, may_lack_one: bool) -> Any:
    first_row = frame.iloc[0]
    names = [unguarded(str(cell).strip()) or f"Unnamed: {place}" for place, cell in first_row.items()]
    body = frame.iloc[1:]
    # Numbers that count the columns are what pandas writes for no names. Any other number is probably data.
    counts_columns = names == [str(position) for position in range(len(names))] and len(names) > 2
    if may_lack_one and not counts_columns:
        for name, (_, column) in zip(names, body.head(1000).items(), strict=True):
            if Cells(type(column)([name]), name).are_numbers or (column == name).sum() > 1:
                raise ValueError(
                    f"line {frame.index[0]} of {path} has {name!r}, which looks like data and not a column's name; "
                    "add a header, say whether there is one (--header or --no-header), or check the --separator"
                )
    is_repeat = (body == first_row).all(axis=1)
    if is_repeat.any() and len(names) > 1:
        raise ValueError(f"line {is_repeat.idxmax()} of {path} repeats the header; remove it")
    return body.set_axis(names, axis=1)
