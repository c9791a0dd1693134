"""Tables: their files, the kinds of their columns, and models for them. docs/your-own-data.md has the rules."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from ._data.columns.inference import infer_schema as _infer_schema
from ._data.columns.schema import Column, Schema
from ._data.reading.tables import bare_suffix, read_delimited, read_npy, write_csv
from ._seeds import derive_seed, resolve_seed
from ._storage.files import PathLike
from .nn import DBN, RBM
from .nn._belief_net import check_model

__all__ = ["Column", "Schema", "build_model", "impute", "infer_schema", "read", "schema_of", "write"]

_PIECE_CELLS = 10**6
_CHAINS_FOR_A_MEAN = 32  # The noise of so many draws adds 3% to the squared error of a filled value.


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
    repeat. Other numbers are real, on a log scale if their tail is long, and so are dates. A column that looks like
    ids is refused.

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


def impute(model: RBM | DBN, frame: Any, *, draw: bool = False, seed: int | None = None, name: str = "data") -> Any:
    """Return a copy of a pandas `frame` with its gaps filled in its own labels. All other cells stay as they are.

    Args:
        model: A fitted model. Its columns are matched to the frame's by name, and any others are left alone.
        frame: The table, whose empty cells are gaps.
        draw: Give each gap a random draw, and not its likeliest category or its expected value.
        seed: For a repeatable result; by default one is drawn from PyTorch's global generator.
        name: What messages call the table.
    """
    schema = schema_of(model)
    values, known = schema.encode(frame, name)
    frame = frame.copy()
    if known is None:
        return frame
    seed = resolve_seed(seed)
    values = values.nan_to_num()
    # On a curved scale, the mean of the model's numbers is not that of the values: for money it is far too low.
    curved = {place: each.scale for place, each in enumerate(schema.columns) if each.scale and not each.scale.is_linear}
    options: dict[str, Any] = {"chains": _CHAINS_FOR_A_MEAN} if curved and not draw else {}
    incomplete = (~known).any(1).nonzero()[:, 0]
    for number, rows in enumerate(incomplete.split(max(1, _PIECE_CELLS // values.shape[1]))):
        result = model.impute(values[rows], known[rows], seed=derive_seed(seed, number), **options)
        values[rows] = (result.draws[0] if draw else result.mean).to(values)
        for place, scale in () if draw else curved.items():
            means = schema.columns[place]._values(result.draws[..., place].cpu().double().numpy()).mean(0)
            values[rows, place] = torch.from_numpy(scale.forward(means))
    filled = schema.decode(values)
    for place, position in enumerate(schema.positions_in(frame, name)):
        if not known[:, place].all():
            frame.isetitem(position, _merged(frame.iloc[:, position], filled.iloc[:, place], known[:, place].numpy()))
    return frame


def _merged(cells: Any, filled: Any, is_known: Any) -> Any:
    """Return the series `cells` with `filled` in its gaps, in the same dtype where that can hold them."""
    if filled.dtype.kind == "M" and cells.dtype.kind != "M":
        filled = filled.astype(str)
    merged = cells.astype(object).where(is_known, filled.to_numpy(object))
    have_zones = all(getattr(each.dtype, "tz", None) is not None for each in (cells, filled))
    has_categories = cells.dtype.name == "category" and merged.isin(cells.dtype.categories).all()
    if have_zones or has_categories or cells.dtype.name in ("str", "string"):
        return merged.astype(cells.dtype)
    return merged if cells.dtype.kind == "O" else merged.infer_objects()
