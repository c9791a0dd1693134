"""Tables: their files, the kinds of their columns, and models for them. docs/your-own-data.md has the rules."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ._data.inference import infer_schema as _infer_schema
from ._data.schema import Column, Schema
from ._data.table_files import bare_suffix, read_delimited, read_npy, write_csv
from ._storage.files import PathLike
from .nn import DBN, RBM
from .nn._belief_net import check_model

__all__ = ["Column", "Schema", "build_model", "infer_schema", "read", "schema_of", "write"]


def read(
    path: PathLike, *, separator: str | None = None, encoding: str | None = None, header: bool | None = None
) -> Any:
    """Return a CSV, TSV or .npy file of up to 10⁸ cells as a pandas frame. Text files may be gzipped.

    The cells of a text file stay text, and the frame's index holds their line numbers.

    Args:
        path: The file.
        separator: Between cells; by default a tab in .tsv and .tab files, and otherwise a comma.
        encoding: Of the text; by default UTF-8.
        header: Whether the first row names the columns. By default it does, and is refused if it looks like data.
    """
    path = Path(path)
    if bare_suffix(path) in (".xls", ".xlsx", ".ods", ".parquet", ".npz"):
        raise ValueError(f"{path} is not CSV, TSV or .npy; save it as CSV, or read it into a frame yourself")
    if bare_suffix(path) == ".npy":
        return read_npy(path)
    return read_delimited(path, separator, encoding or "utf-8-sig", header)


def write(frame: Any, path: PathLike) -> None:
    """Write a pandas `frame` to `path` as CSV in UTF-8, atomically, without its index.

    Text that a spreadsheet would run as a formula gets an apostrophe in front, which a `Schema` reads past.
    """
    write_csv(frame, Path(path))


def infer_schema(
    frame: Any, *, kinds: Mapping[Any, str] | None = None, drop: Iterable[Any] = (), name: str = "data"
) -> Schema:
    """Tell the kind of each column from its cells. Printing the result shows how each was read.

    A column with two values is binary. Other text is categorical, and so are numbers with up to 20 values that
    repeat. Other numbers are real. A column that looks like ids is refused.

    Args:
        frame: A pandas frame, whose empty cells are gaps.
        kinds: "binary", "categorical" or "real", by name, for the columns that should not be guessed.
        drop: The names of columns to leave out.
        name: What messages call the table.

    Example:
        >>> import pandas
        >>> print(infer_schema(pandas.DataFrame({"pet": ["cat", "dog", "eel"], "kg": [4.1, 30.2, 0.9]})))
        'pet': 3 categories: 'cat', 'dog', 'eel'
        'kg': real
    """
    return _infer_schema(frame, kinds or {}, drop, name)


def schema_of(model: Any) -> Schema:
    """Return the schema of `model`, or if it has none, one with columns that are numbered from 0 and hold numbers."""
    check_model(model)
    kinds = model._units.kinds_of(model.n_visible)
    return model.schema or Schema(tuple(map(Column, range(len(kinds)), kinds)))


def build_model(columns: Any, hidden: int | Sequence[int] = 100) -> RBM | DBN:
    """Return a new model that remembers its columns, and so takes frames in the table's own labels.

    Args:
        columns: A `Schema`, or a pandas frame from which to infer one.
        hidden: The hidden units of an RBM, or those of each layer of a DBN.
    """
    schema = columns if isinstance(columns, Schema) else infer_schema(columns)
    sizes = [len(schema.columns), *(hidden if isinstance(hidden, Iterable) else [hidden])]
    options = schema.unit_options
    model = RBM(sizes[0], sizes[1], **options) if len(sizes) == 2 else DBN(sizes, **options)
    model.schema = schema
    return model
