"""CSV and its kin. One parser reads a file and rewrites it, so a copy differs in just the cells that are changed."""

import csv
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

from ..._storage.files import atomic_write
from .formulas import guarded
from .layout import TOP, Record, count_titles, usual_width
from .text import BYTE_ORDER_MARK, bare_suffix, open_text

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_EXCELS_HINT = re.compile(r'"?sep=(.)"?\s*', re.DOTALL)
_OTHER_ENCODING = ", or give its encoding, such as cp1252 or utf-16 (--encoding)"


def separator_for(path: Path) -> str:
    return "\t" if bare_suffix(path) in (".tsv", ".tab") else ","


@dataclass(frozen=True)
class DelimitedFile:
    """A text file, and how its cells are told apart."""

    path: Path
    encoding: str
    separator: str
    has_quotes: bool = True

    @classmethod
    def open(cls, path: Path, encoding: str, separator: str | None) -> "DelimitedFile":
        """Unless it is given, the separator is the one that parts most of the first lines into equally many cells."""
        if separator is not None and (len(separator) != 1 or separator in '"\r\n'):
            raise ValueError(f"separator must be one character, and no quote or line break, got {separator!r}")
        with open_text(path, encoding, _OTHER_ENCODING) as file:
            lines = list(islice(file, 5 * TOP))
        first = lines[0].removeprefix(BYTE_ORDER_MARK) if lines else ""
        if "\0" in first:
            raise ValueError(f"{path} is not {encoding} text, as it has NUL bytes; save it in UTF-8{_OTHER_ENCODING}")
        if separator is None:
            hint = _EXCELS_HINT.fullmatch(first)
            separator = hint[1] if hint and hint[1] not in '"\r\n' else cls(path, encoding, ",")._separator_of(lines)
        found = cls(path, encoding, separator)
        return replace(found, has_quotes=separator != "\t" or found._quotes_keep_rows())

    def _separator_of(self, lines: list[str]) -> str:
        tops = {each: replace(self, separator=each)._top(lines) for each in _SEPARATORS}
        shapes = {each: usual_width(top) for each, top in tops.items()}
        counts = {each: count for each, (width, count) in shapes.items() if width > 1}
        best = [each for each, count in counts.items() if count == max(counts.values())]
        if len(best) > 1 and "\t" not in best and any(tops[each] != tops[best[0]] for each in best):
            raise ValueError(
                f"the lines of {self.path} could be parted at {' or at '.join(_SEPARATORS[each] for each in best)}; "
                "give the separator (--separator)"
            )
        if best:
            return "\t" if "\t" in best else best[0]
        self._check_lone_column(tops[","])
        return separator_for(self.path)

    def _top(self, lines: list[str]) -> list[Record]:
        """Return the first records, whatever their quotes."""
        reader = csv.reader(_unmarked(lines), delimiter=self.separator, skipinitialspace=True)
        try:
            return [Record(reader.line_num, cells) for cells in islice(reader, TOP)]
        except csv.Error:
            return []

    def _check_lone_column(self, top: list[Record]) -> None:
        rows = [" ".join(record.cells).split() for record in top[count_titles(top) :] if record.filled]
        if len(rows) > 1 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1:
            columns = zip(*rows[1:], strict=True)
            if any(all(re.fullmatch(r"[-+.\deE]*\d", word) for word in column) for column in columns):
                raise ValueError(
                    f"the lines of {self.path} may be one column or be parted at spaces; give the separator "
                    "(--separator ' ' or --separator ,)"
                )

    def _quotes_keep_rows(self) -> bool:
        """Most programs write tabs with no quoting, so that a lone " is an inch or a ditto and opens no cell."""
        with open_text(self.path, self.encoding, _OTHER_ENCODING) as file:
            try:
                for cells in csv.reader(_unmarked(file), delimiter="\t", strict=True):
                    if any("\t" in cell and ("\n" in cell or "\r" in cell) for cell in cells):
                        return False
            except csv.Error:
                return False
        return True

    def _with_text(self) -> Iterator[tuple[Record, str]]:
        """Yield each record with the text that it came from."""
        held: list[str] = []

        def holding(lines: Iterable[str]) -> Iterator[str]:
            for line in lines:
                held.append(line)
                yield line

        with open_text(self.path, self.encoding, _OTHER_ENCODING) as file:
            quoting: Any = csv.QUOTE_MINIMAL if self.has_quotes else csv.QUOTE_NONE
            lines = _unmarked(holding(file))
            reader = csv.reader(lines, delimiter=self.separator, quoting=quoting, skipinitialspace=True, strict=True)
            line = 1
            try:
                for cells in reader:
                    text = "".join(held)
                    is_hint = line == 1 and _EXCELS_HINT.fullmatch(text.removeprefix(BYTE_ORDER_MARK))
                    yield Record(line, [] if is_hint else cells), text
                    line += len(held)
                    held.clear()
            except csv.Error as error:
                raise ValueError(
                    f"line {line} of {self.path} is not CSV ({error}); close its quotes, or give the separator "
                    "(--separator)"
                ) from None

    def records(self) -> Iterator[Record]:
        return (record for record, _ in self._with_text())

    def copy(self, target: Path, changes: Mapping[int, Mapping[int, str]]) -> int:
        """Write the file with `changes` to its cells, by line and place. Return how many formulas were made text."""
        formulas = 0
        with atomic_write(target) as file:
            pieces = []
            for record, text in self._with_text():
                cells = dict(enumerate(record.cells)) | dict(changes.get(record.line, {}))
                safe = {place: guarded(cell) for place, cell in cells.items() if guarded(cell) != cell}
                formulas += len(safe)
                new = dict(changes.get(record.line, {})) | safe
                pieces.append(self._changed(text, new, record.line == 1) if new else text)
            file.write("".join(pieces).encode(self.encoding))
        return formulas

    def _changed(self, text: str, new: Mapping[int, str], is_first: bool) -> str:
        mark = BYTE_ORDER_MARK if is_first and text.startswith(BYTE_ORDER_MARK) else ""
        body = text[len(mark) :].rstrip("\r\n")
        separator = re.escape(self.separator)
        quoted = r'"[^"]*(?:""[^"]*)*"|' if self.has_quotes else ""
        cells = re.findall(rf"( *(?:{quoted}[^{separator}]*)){separator}", body + self.separator)
        for place, cell in new.items():
            if self.has_quotes and re.search(rf'["\r\n{separator}]', cell):
                cell = '"' + cell.replace('"', '""') + '"'
            elif re.search(rf"[\r\n{separator}]", cell):
                raise ValueError(f"{cell!r} cannot be written among the unquoted cells of {self.path}; save it as CSV")
            cells[place] = cell
        return mark + self.separator.join(cells) + text[len(mark) + len(body) :]


def _unmarked(lines: Iterable[str]) -> Iterator[str]:
    for number, line in enumerate(lines):
        yield line if number else line.removeprefix(BYTE_ORDER_MARK)
