"""Tables: their files, the kinds of their columns, and models for them. docs/your-own-data.md has the rules."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ._checks import check_count
from ._data.columns.cells import Options
from ._data.columns.column import Column
from ._data.columns.filling import with_cells
from ._data.columns.inference import infer_schema as _infer_schema
from ._data.columns.schema import Schema
from ._data.reading.tables import TableFile, write_frame
from ._seeds import resolve_seed
from ._storage.files import PathLike
from ._tabular.gaps import GapFiller
from ._tabular.samples import sample_frame
from .nn import DBN, RBM
from .nn._belief_net import check_model

__all__ = ["Column", "Schema", "build_model", "impute", "infer_schema", "read", "sample", "schema_of", "write"]


def read(
    path: PathLike,
    *,
    separator: str | None = None,
    encoding: str | None = None,
    header: bool | None = None,
    decimal: str | None = None,
    dates: str | None = None,
    missing: Iterable[str] = (),
) -> Any:
    """Return a CSV, TSV, .xlsx, .parquet or .npy file of up to 10⁸ cells as a pandas frame. Text may be gzipped.

    The cells of a text file stay text, and the frame's index holds their line numbers. A `Schema` reads them as numbers
    and dates, and the last three options travel to it in the frame's `attrs`.

    Args:
        path: The file.
        separator: Between cells; by default the comma, semicolon, tab or bar that parts the lines alike.
        encoding: Of the text; by default UTF-8.
        header: Whether the first row names the columns. By default it does, and is refused if it looks like data.
        decimal: "." or ",", for columns in which the mark could also part thousands.
        dates: "dmy", "mdy" or "ymd", for columns of dates that could be read in several orders.
        missing: More words that stand for an empty cell, such as "-999".
    """
    words = (missing,) if isinstance(missing, str) else tuple(map(str, missing))
    return TableFile.read(Path(path), Options(separator, decimal, dates, words), encoding, header).frame


def write(frame: Any, path: PathLike) -> None:
    """Write a pandas `frame` to `path`, atomically and without its index, as CSV in UTF-8 or as the suffix says.

    The suffix may be .tsv, .xlsx or .parquet, and text may end in .gz. Text that a spreadsheet would run as a formula
    gets an apostrophe in front, which a `Schema` reads past.
    """
    write_frame(frame, Path(path))


def infer_schema(
    frame: Any,
    *,
    kinds: Mapping[Any, str] | None = None,
    drop: Iterable[Any] = (),
    keep_rare: bool = False,
    name: str = "data",
) -> Schema:
    """Tell the kind of each column from its cells, and find the rules between columns. Print the result to check it.

    A column with two values is binary, and other text is categorical. Other numbers and dates are ordered: they are cut
    into bins, with one for each value that many rows share. A column that looks like ids is refused. The result holds
    no value or label that fewer than five rows share, so infer it from the training rows alone.

    Args:
        frame: A pandas frame, whose empty cells are gaps.
        kinds: "binary", "categorical", "real" or "gaussian", by name, for the columns that should not be guessed.
        drop: The names of columns to leave out.
        keep_rare: Keep the labels of fewer than five rows, and do not pool them as "(other)".
        name: What messages call the table.

    Example:
        >>> import pandas
        >>> print(infer_schema(pandas.DataFrame({"pet": ["cat", "dog"] * 10 + ["eel"], "stars": [1, 2, 5] * 7})))
        'pet': 3 categories: 'cat', 'dog', '(other)'
        'stars': 3 ordered values: 1, 2, 5
    """
    return _infer_schema(frame, kinds or {}, drop, name, keep_rare)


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


def sample(
    model: RBM | DBN,
    count: int,
    *,
    given: Mapping[Any, Any] | None = None,
    seed: int | None = None,
    steps: int | None = None,
    progress: bool = True,
) -> Any:
    """Return `count` new rows as a pandas frame, in the table's own labels and keeping its rules.

    Args:
        model: A fitted model.
        count: The number of rows.
        given: Cells that all the rows have, by the names of their columns. The others are drawn given those.
        seed: For a repeatable result; by default one is drawn from PyTorch's global generator.
        steps: The length of the chains. Raise it if a warning says so.
        progress: Show a bar for work that takes over a second.
    """
    count = check_count("count", count)
    return sample_frame(model, schema_of(model), count, given or {}, resolve_seed(seed), steps, progress)


def impute(
    model: RBM | DBN,
    frame: Any,
    *,
    draw: bool = False,
    seed: int | None = None,
    steps: int | None = None,
    name: str = "data",
    progress: bool = True,
) -> Any:
    """Return a copy of a pandas `frame` with its gaps filled in its own labels. All other cells stay as they are.

    A cell stays empty if the model's table was always empty there, given the rest of its row.

    Args:
        model: A fitted model. Its columns are matched to the frame's by name, and any others are left alone.
        frame: The table, whose empty cells are gaps.
        draw: Give each gap a random draw, and not its likeliest category or its expected value.
        seed: For a repeatable result; by default one is drawn from PyTorch's global generator.
        steps: The length of the chains. Raise it if a warning says so.
        name: What messages call the table.
        progress: Show a bar for work that takes over a second.
    """
    filler = GapFiller(model, schema_of(model), draw, resolve_seed(seed), steps, progress)
    return with_cells(frame, filler.new_cells(frame, name))
