"""New cells for the gaps of a column, in the type and the spelling of those around them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .cells import Cells
from .column import Column
from .times import to_seconds, usual_spelling


def spelled_like(cells: Cells, column: Column, new: NDArray[Any]) -> list[Any]:
    """Return `new` as `cells` would hold them. They are codes if the column has labels, and otherwise its values."""
    is_text = cells.dtype.kind == "O" and len(cells.texts) == len(cells.present)
    is_text &= bool(cells.present or cells.options.separator or cells.dtype.name in ("str", "string"))
    if column.labels:
        own = {code: cells.distinct[position] for position, code in column._matches(cells).items()}
        spellings = [
            own.get(code, _label_text(cells, label) if is_text else label) for code, label in enumerate(column.labels)
        ]
        return [spellings[code] for code in new.astype(np.int64).tolist()]
    if column.times is None:
        values = np.asarray(column._shown(new)).tolist()
        return list(map(cells.number_spelling().write, values)) if is_text else values
    are_digits = cells.are_numbers and not cells.texts and cells.dtype.kind not in "Mm"  # As 20211231 is.
    if not (is_text or are_digits):
        return list(column._shown(new))
    spelling = cells.time_spelling() if cells.present else usual_spelling(column.times)
    texts = map(spelling.write, to_seconds(new, column.times).tolist())
    return list(map(int, texts) if are_digits else texts)


def _label_text(cells: Cells, label: Any) -> str:
    return str(label) if isinstance(label, str | bool) else cells.number_spelling().write(label)


def with_cells(frame: Any, changes: Mapping[int, Any]) -> Any:
    """Return a copy of `frame` with new cells: by the position of a column, a series indexed by those of its rows."""
    frame = frame.copy()
    for position, new in changes.items():
        frame.isetitem(position, _merged(frame.iloc[:, position], new))
    return frame


def _merged(series: Any, new: Any) -> Any:
    """The result has the same dtype if that can hold the new cells."""
    merged = series.astype(object)
    merged.iloc[new.index] = new.to_numpy(object)
    dtype = series.dtype
    if dtype.name == "category":
        return merged.astype(dtype) if new.isin(dtype.categories).all() else merged
    if dtype.kind == "O":
        return merged.astype(dtype)
    inferred = merged.infer_objects()
    holds_them = dtype.kind in "Mm" or new.infer_objects().dtype.kind in (dtype.kind, "i" * (dtype.kind == "f"))
    return merged.astype(dtype) if holds_them else inferred
