"""Files of tables as pandas frames, frames as files, and copies of a file with some cells changed."""

import math
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from ..._checks import check_choice
from ..._storage.files import atomic_write
from ..._warn import warn
from ..columns.cells import ATTRIBUTE, Options
from ..columns.numbers import MARKS
from ..columns.times import ORDERS
from .arrays import read_array
from .delimited import DelimitedFile, separator_for
from .formulas import guarded
from .layout import Record, lay_out
from .text import MOST_CELLS, bare_suffix, check_size, is_gzipped

_PACKAGES = {".xlsx": ("openpyxl", "excel"), ".parquet": ("pyarrow", "parquet")}
_UNREAD_SUFFIXES = (".xls", ".ods", ".npz")


@dataclass
class TableFile:
    """A table as it was read.

    Attributes:
        places: Where each column of the frame is in a text file or a workbook.
        text: How the cells of a text file are parted.
    """

    path: Path
    frame: Any
    places: list[int] = field(default_factory=list)
    text: DelimitedFile | None = None

    @classmethod
    def read(cls, path: Path, options: Options, encoding: str | None, header: bool | None) -> "TableFile":
        for name, choices in {"decimal": tuple(MARKS), "dates": ORDERS}.items():
            if getattr(options, name) is not None:
                check_choice(name, getattr(options, name), choices)
        suffix = bare_suffix(path)
        if suffix in _UNREAD_SUFFIXES:
            raise ValueError(f"{path} is of a kind that is not read; save it as CSV, .xlsx, .parquet or .npy")
        if suffix == ".npy":
            file = cls(path, _read_array(path))
        elif suffix == ".parquet":
            file = cls(path, _read_parquet(path))
        elif suffix == ".xlsx":
            file = cls(path, *lay_out(_read_workbook(path), path, header))
        else:
            text = DelimitedFile.open(path, encoding or "utf-8", options.separator)
            file = cls(path, *lay_out(text.records(), path, header), text)
            options = options._replace(separator=text.separator)
        file.frame.attrs[ATTRIBUTE] = options._asdict()
        return file

    def copy(self, target: Path, changes: Mapping[int, Any]) -> int:
        """Write a text file or a workbook again with some cells changed, and return how many formulas were made text.

        Args:
            target: It has the `suffix_of_copy` of this file.
            changes: By the position of a column, a series of new cells whose index is the positions of their rows.
        """
        by_line: dict[int, dict[int, Any]] = {}
        for position, cells in changes.items():
            for line, cell in zip(self.frame.index[cells.index].tolist(), cells.tolist(), strict=True):
                by_line.setdefault(line, {})[self.places[position]] = cell if self.text is None else str(cell)
        if self.text is not None:
            return self.text.copy(target, by_line)
        _copy_workbook(self.path, target, by_line)
        return 0


def suffix_of_copy(path: Path) -> str:
    suffix = bare_suffix(path)
    return suffix if suffix in (*_PACKAGES, ".tsv", ".tab") else ".csv"


def _read_array(path: Path) -> Any:
    import pandas

    array, _ = read_array(path, as_float32=False, most_entries=MOST_CELLS)
    if array.ndim < 2 and array.dtype.names is None:
        raise ValueError(f"{path} has shape {array.shape}; save an array with one example a row")
    table = array if array.dtype.names else array.reshape(len(array), math.prod(array.shape[1:]))
    return pandas.DataFrame(table.astype("U") if table.dtype.kind == "S" else table)


def _require_package(path: Path) -> None:
    package, extra = _PACKAGES[bare_suffix(path)]
    if find_spec(package) is None:
        raise ValueError(f"{path} needs {package}; install the extra torchstoch[{extra}], or use CSV")


@contextmanager
def _through_pandas(path: Path) -> Iterator[Any]:
    import pandas

    _require_package(path)
    path.stat()  # A missing file is reported as that.
    try:
        yield pandas
    except MemoryError:
        raise
    except Exception as error:  # Each engine has errors of its own for foreign bytes.
        cause = " ".join(str(error).split())[:200]
        raise ValueError(f"{path} is not a whole {bare_suffix(path)} file ({cause}); save it again") from None


def _read_parquet(path: Path) -> Any:
    with _through_pandas(path) as pandas:
        frame = pandas.read_parquet(path)
    check_size(frame.size, "cells", path)
    return frame.reset_index(drop=frame.index.names == [None])


def _read_workbook(path: Path) -> Iterator[Record]:
    with _through_pandas(path) as pandas, pandas.ExcelFile(path, engine="openpyxl") as book:
        sheet = pandas.read_excel(book, header=None, dtype=object, keep_default_na=False)
        names = book.sheet_names
        formulas = _formula_cells(path)[0] if (sheet == "").any(axis=None) else []
    if len(names) > 1:
        warn(f"{path} has {len(names)} sheets, and only the first, {names[0]!r}, is read")
    rows = np.where(sheet.isna(), "", sheet.to_numpy(object))
    blanks = {(row + 1, place + 1) for row, place in np.argwhere((sheet == "").to_numpy()).tolist()} if formulas else ()
    if blank := next((cell for cell in formulas if (cell.row, cell.column) in blanks), None):
        warn(
            f"cell {blank.coordinate} of {path} has a formula with no stored result, which is read as a gap; "
            "if it should have one, open the file in a spreadsheet and save it"
        )
    return (Record(line, row) for line, row in enumerate(map(tuple, rows), 1))


def _formula_cells(path: Path) -> list[list[Any]]:
    """Return the cells of each sheet that hold a formula."""
    import openpyxl

    with closing(openpyxl.load_workbook(path, read_only=True)) as book:
        return [[cell for row in sheet for cell in row if cell.data_type == "f"] for sheet in book.worksheets]


def _copy_workbook(path: Path, target: Path, changes: Mapping[int, Mapping[int, Any]]) -> None:
    """Formulas become their values, which would otherwise be lost until a spreadsheet worked them out again."""
    import openpyxl

    if formulas := sum(map(len, _formula_cells(path))):
        warn(f"{target} has the results of the {formulas:,} formulas in {path}, from before its gaps were filled")
    book = openpyxl.load_workbook(path, data_only=True)
    for line, cells in changes.items():
        for place, value in cells.items():
            cell = book.worksheets[0].cell(line, place + 1, value)
            cell.data_type = "s" if cell.data_type == "f" else cell.data_type
    with atomic_write(target) as file:
        book.save(file)


def write_frame(frame: Any, path: Path) -> int:
    """Write a frame in the format that the file's name gives, and return how many formulas were made text."""
    suffix = bare_suffix(path)
    if suffix in (*_UNREAD_SUFFIXES, ".npy") or (suffix in _PACKAGES and is_gzipped(path)):
        raise ValueError(f"{path} is of a kind that is not written; name it .csv, .tsv, .csv.gz, .xlsx or .parquet")
    if suffix in _PACKAGES:
        _require_package(path)
    formulas = 0

    def safe(cell: Any) -> Any:
        nonlocal formulas
        text = guarded(cell) if isinstance(cell, str) else cell
        formulas += text is not cell
        return text

    if suffix != ".parquet":
        frame = frame.set_axis(list(map(safe, frame.columns)), axis=1)
        for position in [position for position, dtype in enumerate(frame.dtypes) if dtype.kind == "O"]:
            frame.isetitem(position, np.array(list(map(safe, frame.iloc[:, position])), object))
    with atomic_write(path) as file:
        if suffix == ".parquet":
            frame.to_parquet(file, index=False)
        elif suffix == ".xlsx":
            frame.to_excel(file, index=False, engine="openpyxl")
        else:
            packing = {"method": "gzip", "mtime": 0, "filename": ""} if is_gzipped(path) else None
            frame.to_csv(file, sep=separator_for(path), index=False, lineterminator="\n", compression=packing)
    return formulas
