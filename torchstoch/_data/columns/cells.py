"""The cells of one column of a frame, which may be text as a file had it.

A spelling is chosen for a whole column, never for one cell. Where a column has two readings, the table's other columns
may settle it; otherwise it is refused, with the option that does.
"""

import re
import unicodedata
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..frames import frame_numbers
from .numbers import MARKS, PLAIN, NumberSpelling, evident_mark, has_hundreds, parse_number, unit_of
from .times import FORMATS, TimeSpelling, Written, usual_spelling

Label = str | int | float | bool

ATTRIBUTE = "torchstoch"
"""The key in a frame's `attrs` under which `tables.read` leaves the `Options` of its file, as a dict."""

GAPS_IN_TEXT = frozenset(["NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL", "null", "\\N"])
"""What programs write for a missing value of any kind."""

GAPS_IN_NUMBERS = frozenset(
    [*map(str.lower, GAPS_IN_TEXT), "n.a.", "?", ".", "..", "-", "--", "–", "—", "#div/0!", "#value!", "#num!", "#ref!"]
)
"""The same among numbers or dates, in any case. "none" is not one, since it often means 0."""

_SAMPLE = 1000
_PROBES = 5
_IDLE_ENDING = re.compile(r"([.,]00?|[ T]00:00:00)$")  # Not .000, which may be thousands.


def composed(text: str) -> str:
    """Return text with each accent joined to its letter. macOS stores them apart."""
    return unicodedata.normalize("NFC", text)


class Options(NamedTuple):
    """What is known of a table's file, or was said of it: see `tables.read`."""

    separator: str | None = None
    decimal: str | None = None
    dates: str | None = None
    missing: tuple[str, ...] = ()

    def is_empty(self, cell: Label) -> bool:
        """Say whether a cell is empty or one of `missing`, where -999 also names -999.0, and a date its midnight."""
        if not self.missing:
            return cell == ""
        return str(cell) in ("", *self.missing) or _IDLE_ENDING.sub("", str(cell)) in self.missing


class Table:
    """A frame, with the conventions that its columns share."""

    def __init__(self, frame: Any, name: str, missing: tuple[str, ...] = ()) -> None:
        self.frame = frame
        self.name = name
        options = Options(**frame.attrs.get(ATTRIBUTE, {}))
        self.options = options._replace(missing=(*options.missing, *missing))

    def cells(self, position: int, usual_mark: str = ".") -> "Cells":
        name = f"column {self.frame.columns[position]!r} of {self.name}"
        return Cells(self.frame.iloc[:, position], name, self, usual_mark)

    @cached_property
    def _samples(self) -> list["Cells"]:
        top = self.frame.head(_SAMPLE)
        return [Cells(series, "", self) for _, series in top.items() if series.dtype.kind == "O"]

    @cached_property
    def decimal(self) -> str | None:
        """The decimal mark of all the columns that show one."""
        marks = {cells.possible_marks[0] for cells in self._samples if len(cells.possible_marks) == 1}
        return marks.pop() if len(marks) == 1 else None

    @cached_property
    def dates(self) -> str | None:
        """The order of day and month in all the columns that show one."""
        orders = {FORMATS[found[0]] for cells in self._samples if len(found := cells.possible_formats) == 1} - {None}
        return orders.pop() if len(orders) == 1 else None


class Cells:
    """A series, as its distinct cells and each row's position among them.

    Attributes:
        name: The column and its table, for messages.
        distinct: Plain Python values, with text stripped of surrounding spaces, and None for an empty cell.
        positions: For each row.
        usual_mark: The decimal mark that this column is known to have had in another file.
    """

    def __init__(self, series: Any, name: str, table: Table | None = None, usual_mark: str = ".") -> None:
        self.name = name
        self.index = series.index
        self.dtype = series.dtype
        self.table = table
        self.options = Options(**series.attrs.get(ATTRIBUTE, {})) if table is None else table.options
        self.usual_mark = usual_mark
        if self.dtype.kind in "Mm":
            series = type(series)(frame_numbers(series, name))
        positions, distinct = series.factorize()
        cells = (cell.item() if isinstance(cell, np.generic) else cell for cell in distinct.tolist())
        cells = (cell if isinstance(cell, int | float) else composed(str(cell).strip()) for cell in cells)
        self.distinct: list[Label | None] = [None if self.options.is_empty(cell) else cell for cell in cells]
        self.distinct.append(None)
        self.positions = positions % len(self.distinct)

    def place(self, position: int) -> str:
        """Return where a distinct cell first stands, and what it holds."""
        row = self.index[int(np.argmax(self.positions == position))]
        return f"{self.index.name or 'row'} {row}, {self.name}, has {self.distinct[position]!r:.80}"

    def counts(self, rows: Any = slice(None)) -> NDArray[np.int64]:
        """Return how often each distinct cell stands in these rows."""
        return np.bincount(self.positions[rows], minlength=len(self.distinct))

    @cached_property
    def present(self) -> dict[int, Label]:
        """By position, the distinct cells that would not be gaps among numbers or dates."""
        return {
            position: cell
            for position, cell in enumerate(self.distinct)
            if cell is not None and not (isinstance(cell, str) and cell.lower() in GAPS_IN_NUMBERS)
        }

    @cached_property
    def texts(self) -> dict[int, str]:
        """Those of `present` that are text."""
        return {position: cell for position, cell in self.present.items() if isinstance(cell, str)}

    def identities(self) -> NDArray[np.int32]:
        """Return for each row a number that it shares with the rows that have the same cell, or −1 for a gap."""
        is_gap = np.array([cell is None or cell in GAPS_IN_TEXT for cell in self.distinct])
        return np.where(is_gap[self.positions], -1, self.positions).astype(np.int32)

    def _spread(self, by_position: dict[int, Any]) -> NDArray[np.float64]:
        values = np.full(len(self.distinct), np.nan)
        values[list(by_position)] = list(by_position.values())
        return values[self.positions]

    # As numbers.

    @cached_property
    def possible_marks(self) -> list[str]:
        """The decimal marks under which all the cells are numbers."""
        return [mark for mark in MARKS if all(parse_number(text, mark) is not None for text in self.texts.values())]

    @property
    def are_numbers(self) -> bool:
        return bool(self.present and self.possible_marks)

    @cached_property
    def mark(self) -> str:
        """The decimal mark. If some cells are no numbers, it is the one under which most are."""
        texts = list(self.texts.values())
        if len(self.possible_marks) < len(MARKS):
            return self.possible_marks[0] if self.possible_marks else min(MARKS, key=lambda mark: len(self.words(mark)))
        marked = [position for position, text in self.texts.items() if "." in text or "," in text]
        if found := self.options.decimal or evident_mark(texts):
            return found
        elsewhere = self.table.decimal if texts and self.table is not None else None
        if not marked:
            return elsewhere or "."
        symbol = "." if "." in self.texts[marked[0]] else ","
        if elsewhere is not None and elsewhere != symbol:
            return elsewhere
        may_be_thousands = has_hundreds(texts) or (symbol == "." and self.usual_mark == ",")
        is_usual = elsewhere == symbol or (symbol == "." and self.options.separator != ";")
        if is_usual and not may_be_thousands:
            return symbol
        raise ValueError(
            f"{self.place(marked[0])}, whose {MARKS[symbol]} may stand before decimals or part thousands; "
            "give the decimal mark (--decimal . or --decimal ,)"
        )

    def words(self, mark: str) -> list[int]:
        """Return the positions of the cells that are no numbers under this decimal mark."""
        return [position for position, text in self.texts.items() if parse_number(text, mark) is None]

    @cached_property
    def as_numbers(self) -> dict[int, Any]:
        """`present`, with each cell that spells a number as that number, and a whole one as an int."""
        numbers: dict[int, Any] = dict(self.present)
        for position, text in self.texts.items():
            number = parse_number(text, self.mark)
            numbers[position] = text if number is None else number
        for position, number in numbers.items():
            if isinstance(number, float) and number.is_integer() and abs(number) < 2**53:
                numbers[position] = int(number)
        return numbers

    def numbers(self) -> NDArray[np.float64]:
        """Return each row as a finite number, or NaN for a gap."""
        units: dict[str, int] = {}
        for position, number in self.as_numbers.items():
            if isinstance(number, str) or not abs(number) < 1e307:
                raise ValueError(
                    f"{self.place(position)}, which is not a finite number; correct it, name it as a gap (--missing), "
                    "or make the column categorical"
                )
            if position in self.texts:
                units.setdefault(unit_of(self.texts[position], self.mark), position)
        if len(units.keys() - ({""} if "%" not in units else set())) > 1:  # Beside 51%, 0.4 may mean 40% or 0.4%.
            first, *_, last = units.values()
            raise ValueError(f"{self.place(last)}, and another has {self.distinct[first]!r}; write all in one unit")
        return self._spread(self.as_numbers)

    def number_spelling(self) -> NumberSpelling:
        elsewhere = self.options.decimal or (self.table and self.table.decimal) or "."
        return NumberSpelling.of(list(self.texts.values())[:_SAMPLE], self.mark if self.texts else elsewhere)

    @cached_property
    def zero_padded(self) -> list[int]:
        """The positions of the numbers that begin with a 0, as postal codes do."""
        return [position for position, text in self.texts.items() if re.match(r"0\d+$", text)]

    @cached_property
    def twin_decimals(self) -> tuple[str, str] | None:
        """Two common cells that differ only in zeros after the point, as the diagnoses 250.0 and 250.00 do."""
        counts = self.counts()
        seen: dict[float, str] = {}
        for position, text in self.texts.items():
            is_common = "." in text and counts[position] >= _PROBES and PLAIN.fullmatch(text)
            if is_common and seen.setdefault(float(text), text) != text:
                return seen[float(text)], text
        return None

    # As times.

    @cached_property
    def _written(self) -> dict[int, Written]:
        return {
            position: Written.of(f"{cell:.15g}" if isinstance(cell, float) else str(cell))
            for position, cell in self.present.items()
        }

    @cached_property
    def _plausible_formats(self) -> list[str]:
        """The formats that fit any of a few cells."""
        probes = [f"{cell:.15g}" if isinstance(cell, float) else str(cell) for cell in self.present.values()][:_PROBES]
        written = [Written.of(text) for text in probes if len(text) > 3 and re.search(r"\d\d", text)]
        return [each for each in FORMATS if any(cell.seconds(each) is not None for cell in written)]

    @cached_property
    def possible_formats(self) -> list[str]:
        """The formats of date that fit all the cells, but for those that nobody means if another fits."""
        formats = [
            each
            for each in self._plausible_formats
            if all(cell.seconds(each) is not None for cell in self._written.values())
        ]
        if given := [each for each in formats if FORMATS[each] == self.options.dates]:
            return given[:1]
        return [each for each in formats if FORMATS[each] != "ymd" and not each.startswith("%m.")] or formats

    def non_times(self) -> list[int]:
        """Return the positions of the cells that are not in the format that fits most."""
        misfits = (
            [position for position, cell in self._written.items() if cell.seconds(each) is None]
            for each in self._plausible_formats
        )
        return min(misfits, key=len, default=list(self.present))

    @cached_property
    def date_format(self) -> str:
        formats = self.possible_formats
        if not formats:
            raise ValueError(
                f"{self.place(self.non_times()[0])}, which is not a date or time like the others; correct it, as to "
                "2021-12-31 or 2021-12-31 23:59:00, name it as a gap (--missing), or make the column categorical"
            )
        differing = [at for at, cell in self._written.items() if len({cell.seconds(each) for each in formats}) > 1]
        order = self.table.dates if differing and self.table is not None else None
        if differing and order not in [FORMATS[each] for each in formats if FORMATS[each]]:
            raise ValueError(
                f"{self.place(differing[0])}, which may have the day or the month first, and no other date settles it; "
                "give the order (--dates dmy or --dates mdy)"
            )
        return next(each for each in formats if not differing or FORMATS[each] == order)

    def seconds(self) -> NDArray[np.float64]:
        """Return each row as seconds, or NaN for a gap. A time with no zone counts as UTC."""
        if self.dtype.kind in "Mm" or not self.present:
            return self._spread(self.present)
        return self._spread({position: cell.seconds(self.date_format) for position, cell in self._written.items()})

    def time_spelling(self) -> TimeSpelling:
        if self.dtype.kind in "Mm":
            has_zone = getattr(self.dtype, "tz", None) is not None
            return usual_spelling("durations" if self.dtype.kind == "m" else "times in UTC" if has_zone else "dates")
        clocks = [cell.clock for cell in self._written.values() if cell.clock is not None]
        return TimeSpelling(self.date_format, max(clocks, key=lambda clock: bool(clock["zone"]), default=None))
