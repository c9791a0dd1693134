"""The cells of one column of a frame, which may be text as a file had it."""

import math
import re
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..frames import frame_numbers

Label = str | int | float | bool

GAP_WORDS = frozenset(["na", "n/a", "#n/a", "<na>", "nan", "null", "none", "?", ".", "-"])
"""What tools write for a missing number. Among other text these are labels, as "NA" and "none" may well be."""

_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][+-]?\d+)?|[+-]?inf(inity)?", re.ASCII | re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"[+-]?\d+")
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d.*)?")
_FORMULA = re.compile(r"[=@\t\r]|[+-].", re.DOTALL)


def guarded(text: str) -> str:
    """Return `text` so that a spreadsheet shows it, and does not run it as a formula."""
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def unguarded(text: str) -> str:
    return text[1:] if guarded(text[1:]) == text else text


def _as_number(cell: Any) -> int | float | None:
    """Return the number that a cell is or spells. One with a leading zero, as a postal code has, is text."""
    if isinstance(cell, str):
        if not _NUMBER.fullmatch(cell):
            return None
        cell = int(cell) if _WHOLE_NUMBER.fullmatch(cell) else float(cell)
    if not isinstance(cell, int | float):
        return None
    return int(cell) if math.isfinite(cell) and cell == int(cell) else cell


def _as_time(cell: Any) -> datetime | None:
    try:
        return datetime.fromisoformat(cell) if isinstance(cell, str) and _ISO_DATE.fullmatch(cell) else None
    except ValueError:
        return None


class Cells:
    """A series, as its distinct cells and each row's position among them. Empty cells are gaps.

    Attributes:
        name: The column and its table, for messages.
        distinct: Plain Python values, with text stripped of surrounding spaces.
        positions: For each row, with -1 where pandas has a missing value.
    """

    def __init__(self, series: Any, name: str) -> None:
        self.name = name
        self.index = series.index
        self._dtype = series.dtype
        if series.dtype.kind in "Mm":
            series = type(series)(frame_numbers(series, name))
        self.positions, distinct = series.factorize()
        cells = (cell.item() if isinstance(cell, np.generic) else cell for cell in distinct.tolist())
        self.distinct = [cell if isinstance(cell, int | float) else str(cell).strip() for cell in cells]

    def place(self, position: int) -> str:
        """Return where a distinct cell first stands."""
        return f"{self.index.name or 'row'} {self.index[int(np.argmax(self.positions == position))]}, {self.name},"

    def spread(self, by_distinct_cell: NDArray[np.float64]) -> NDArray[np.float64]:
        """Return a value for each row, from one for each distinct cell."""
        return np.append(by_distinct_cell, np.nan)[self.positions]

    @cached_property
    def _as_numbers(self) -> list[Label | None]:
        return [
            None
            if isinstance(cell, str) and (not cell or cell.lower() in GAP_WORDS)
            else cell
            if number is None
            else number
            for cell, number in zip(self.distinct, map(_as_number, self.distinct), strict=True)
        ]

    def labels(self, as_numbers: bool) -> list[Label | None]:
        """Return each distinct cell as a label, or None for a gap. With `as_numbers`, "1.0" and 1 are the same."""
        return self._as_numbers if as_numbers else [None if cell == "" else cell for cell in self.distinct]

    @cached_property
    def words(self) -> list[int]:
        """The positions of the distinct cells that are neither numbers nor gaps."""
        return [position for position, label in enumerate(self._as_numbers) if isinstance(label, str)]

    @property
    def is_numeric(self) -> bool:
        return not self.words and any(label is not None for label in self._as_numbers)

    @property
    def has_time_dtype(self) -> bool:
        return self._dtype.kind == "M"

    @cached_property
    def _as_times(self) -> list[datetime | None]:
        return list(map(_as_time, self.distinct))

    @property
    def are_times(self) -> bool:
        """Whether most of the distinct cells are dates or times, by their type or in the form of ISO 8601."""
        return self.has_time_dtype or 2 * self._as_times.count(None) < len(self.distinct)

    @property
    def has_time_zone(self) -> bool:
        return getattr(self._dtype, "tz", None) is not None or any(time and time.tzinfo for time in self._as_times)

    def seconds(self) -> NDArray[np.float64]:
        """Return each distinct cell as the seconds since 1970, or NaN for a gap. A time with no zone counts as UTC."""
        if self.has_time_dtype:
            return self.numbers()
        for position, (label, time) in enumerate(zip(self._as_numbers, self._as_times, strict=True)):
            if time is None and label is not None:
                raise ValueError(
                    f"{self.place(position)} has {label!r}, which is not a date; write dates as 2021-12-31 or "
                    "2021-12-31 23:59:00, and leave gaps empty"
                )
        zoned = (time and time.replace(tzinfo=time.tzinfo or UTC) for time in self._as_times)
        return np.array([np.nan if time is None else time.timestamp() for time in zoned], np.float64)

    def sorted_labels(self) -> list[Label]:
        as_numbers = self.is_numeric and not any(isinstance(cell, bool) for cell in self.distinct)
        labels = {label for label in self.labels(as_numbers) if label is not None}
        return sorted(labels) if as_numbers else sorted(labels, key=str)

    def numbers(self) -> NDArray[np.float64]:
        """Return each distinct cell as a finite number, or NaN for a gap."""
        for position, label in enumerate(self._as_numbers):
            if isinstance(label, str) or (label is not None and not abs(label) < 1e38):
                raise ValueError(
                    f"{self.place(position)} has {label!r}, which is not a finite number; write numbers with a "
                    "decimal point and no units or commas, and leave gaps empty"
                )
        return np.array([np.nan if label is None else label for label in self._as_numbers], np.float64)
