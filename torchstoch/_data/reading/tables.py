"""CSV, TSV and .npy files as pandas frames, and frames as CSV."""

import csv
import gzip
import math
import zlib
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from ..._storage.files import atomic_write
from ..columns.cells import Cells, guarded, unguarded
from .arrays import read_array

MOST_CELLS = 100_000_000
_MOST_BYTES = 2**31
_SEPARATORS = {";": "semicolons", "\t": "tabs", ",": "commas", "|": "bars"}


def bare_suffix(path: Path) -> str:
    """Return the suffix that names the format, in lower case and before any .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path, encoding: str) -> TextIO:
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} is over the limit of {_MOST_BYTES:,} bytes; split it, or give fit an array")
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=encoding, newline="")


DAMAGED_GZIP = (EOFError, gzip.BadGzipFile, zlib.error)


def read_npy(path: Path) -> Any:
    import pandas

    array, _ = read_array(path, as_float32=False, most_entries=MOST_CELLS)
    if array.ndim < 2 and array.dtype.names is None:
        raise ValueError(f"{path} has shape {array.shape}; save an array with one example a row")
    table = array if array.dtype.names else array.reshape(len(array), math.prod(array.shape[1:]))
    return pandas.DataFrame(table.astype("U") if table.dtype.kind == "S" else table)


def read_delimited(path: Path, separator: str | None, encoding: str, header: bool | None) -> Any:
    """Return every cell as text, with the file's line numbers as the index."""
    import pandas

    is_separator_given = separator is not None
    separator = separator or ("\t" if bare_suffix(path) in (".tsv", ".tab") else ",")
    if len(separator) != 1:
        raise ValueError(f"separator must be one character, got {separator!r}")
    try:
        lines, width = _check_rows(path, separator, encoding, is_separator_given)
        with open_text(path, encoding) as file:
            options: dict[str, Any] = {"na_filter": False, "skip_blank_lines": False, "skipinitialspace": True}
            frame = pandas.read_csv(file, sep=separator, names=range(width), dtype=object, **options)
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"{path} cannot be read as {encoding.removesuffix('-sig')} text ({error}); save it as CSV in UTF-8, "
            "or give its encoding, such as cp1252 or utf-16 (--encoding)"
        ) from None
    except DAMAGED_GZIP as error:
        raise ValueError(f"{path} is a cut-off or damaged gzip file ({error}); fetch it again") from None
    frame.index = pandas.Index(lines, name="line")
    # Spreadsheets pad a table with empty rows and columns.
    is_filled = frame != ""
    filled_rows = np.flatnonzero(is_filled.any(axis=1) & (frame.index > 0))
    if len(filled_rows) == 0:
        raise ValueError(f"{path} has only empty cells")
    frame = frame.iloc[filled_rows[0] : filled_rows[-1] + 1]
    frame = frame.loc[frame.index > 0, is_filled.any(axis=0) | (header is False)]
    return frame if header is False else _with_header(frame, path, header is None)


def _check_rows(path: Path, separator: str, encoding: str, is_separator_given: bool) -> tuple[list[int], int]:
    """Return the line of each record, or 0 for a blank one, and their width. pandas would pad short rows in silence."""
    lines = []
    width = 0
    line = 1
    with open_text(path, encoding) as file:
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            for cells in reader:
                is_blank = len(cells) <= 1 and not "".join(cells).strip()
                lines.append(0 if is_blank else line)
                if not (width or is_blank):
                    width = len(cells)
                    first_line = line
                    if width == 1 and not is_separator_given:
                        _check_lone_cell(cells[0], path, line)
                if len(cells) != width and not is_blank:
                    raise ValueError(
                        f"line {line} of {path} has {len(cells)} cells, but line {first_line} has {width}; give each "
                        f"row as many, put cells that hold {separator!r} in quotes, and remove titles and notes"
                    )
                if len(lines) * max(width, 1) > MOST_CELLS:
                    raise ValueError(
                        f"{path} is over the limit of {MOST_CELLS:,} cells; split it, or give fit an array"
                    )
                line = reader.line_num + 1
        except csv.Error as error:
            raise ValueError(
                f"line {line} of {path} is not CSV ({error}); close its quotes, or give the separator (--separator)"
            ) from None
    if not width:
        raise ValueError(f"{path} is empty")
    return lines, width


def _check_lone_cell(cell: str, path: Path, line: int) -> None:
    for separator, name in (_SEPARATORS | {" ": "spaces"}).items():
        if separator in cell.strip():
            raise ValueError(
                f"line {line} of {path} is a single cell with {name} in it; remove it if it is a title, "
                f"or else give the separator (--separator {separator!r})"
            )


def _with_header(frame: Any, path: Path, may_lack_one: bool) -> Any:
    first_row = frame.iloc[0]
    names = [unguarded(cell.strip()) or f"Unnamed: {position}" for position, cell in enumerate(first_row)]
    body = frame.iloc[1:]
    # Numbers that count the columns are what pandas writes for no names. Any other number is probably data.
    counts_columns = names == [str(position) for position in range(len(names))] and len(names) > 2
    if may_lack_one and not counts_columns:
        for name, (_, column) in zip(names, body.head(1000).items(), strict=True):
            if Cells(type(column)([name]), name).is_numeric or (column == name).sum() > 1:
                raise ValueError(
                    f"line {frame.index[0]} of {path} has {name!r}, which looks like data and not a column's name; "
                    "add a header, or say whether there is one (--header or --no-header)"
                )
    is_repeat = (body == first_row).all(axis=1)
    if is_repeat.any():
        raise ValueError(f"line {is_repeat.idxmax()} of {path} repeats the header; remove it")
    return body.set_axis(names, axis=1)


def write_csv(frame: Any, path: Path) -> None:
    def safe(cell: Any) -> Any:
        return guarded(cell) if isinstance(cell, str) else cell

    guarded_frame = frame.apply(lambda column: column.astype(object).map(safe) if column.dtype.kind == "O" else column)
    with atomic_write(path) as file:
        guarded_frame.to_csv(file, header=list(map(safe, frame.columns)), index=False, lineterminator="\n")
