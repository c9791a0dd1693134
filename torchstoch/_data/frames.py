"""pandas frames as tables of numbers, with their columns matched by name. Nothing here imports pandas."""

import sys
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_NAMES_SHOWN = 5
_NUMERIC_CONTENTS = {"boolean", "integer", "floating", "mixed-integer-float", "integer-na", "decimal", "empty"}


def is_frame(data: Any) -> bool:
    """Say whether `data` is a `pandas.DataFrame`, which it can be only if its owner has imported pandas."""
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def is_series(data: Any) -> bool:
    """Say whether `data` is a `pandas.Series`."""
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].Series)


def column_names(data: Any) -> list[Hashable] | None:
    """Return the labels of a frame's columns, or None if `data` is not a frame."""
    return data.columns.tolist() if is_frame(data) else None


def frame_numbers(data: Any, name: str) -> NDArray[Any]:
    """Return the cells of a frame, of shape (rows, columns), or those of a series, of shape (rows,).

    Columns of one plain numeric or bool type keep it, and share the frame's memory where pandas allows. Any other mix
    is copied, into float32 if that holds every column exactly and otherwise into float64. A missing cell becomes NaN,
    for the caller to judge. Times become seconds since 1970 in UTC, and durations become seconds.

    Args:
        data: The frame or series.
        name: What the user calls it, for messages.
    """
    if is_series(data):
        return _column_numbers(data, name)
    dtypes = set(data.dtypes)
    if len(dtypes) <= 1 and all(map(_is_plain, dtypes)):
        return data.to_numpy()
    plain_dtypes = [getattr(dtype, "numpy_dtype", dtype) for dtype in dtypes]
    is_narrow = all(_is_plain(dtype) and np.can_cast(dtype, np.float32) for dtype in plain_dtypes)
    table = np.empty(data.shape, np.float32 if is_narrow else np.float64)
    for position, (label, column) in enumerate(data.items()):
        table[:, position] = _column_numbers(column, f"column {label!r} of {name}")
    return table


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _column_numbers(column: Any, name: str) -> NDArray[Any]:
    pandas = sys.modules["pandas"]
    if _is_plain(column.dtype):
        return column.to_numpy()
    if column.dtype.kind == "M":
        column = pandas.to_datetime(column, utc=True) - pandas.Timestamp(0, unit="s", tz="UTC")
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype.kind not in "biuf":
        column = column.astype(object)
        present = column.dropna()
        if pandas.api.types.infer_dtype(present) not in _NUMERIC_CONTENTS:
            example = next((cell for cell in present if not isinstance(cell, int | float)), present.iloc[0])
            raise ValueError(
                f"{name} holds {example!r}, which is not a real number; drop it, or encode it with pandas.get_dummies"
            )
    numbers = column.to_numpy(np.float64, na_value=np.nan)
    # Nullable whole numbers and bools with no gap stay what they are, as labels and indices must.
    plain_dtype = getattr(column.dtype, "numpy_dtype", None)
    return column.to_numpy(plain_dtype) if plain_dtype is not None and not column.hasnans else numbers


def match_columns(data: Any, expected: Sequence[Hashable] | None, name: str) -> Any:
    """Return `data` with the columns `expected`, in their order. Other columns are left out.

    Where there are no names to go by, `data` is returned as it is and its columns count by position. That is so if it
    is not a frame, if `expected` is None, or if one side has only pandas' default labels 0, 1, 2, ... and the other has
    none of those.

    Args:
        data: A frame or any other table.
        expected: The `column_names` of the table that a model was fitted to.
        name: What the user calls `data`, for messages.
    """
    found = column_names(data)
    if found is None or expected is None or found == list(expected):
        return data
    positions = {label: position for position, label in enumerate(found)}
    missing = [label for label in expected if label not in positions]
    if len(missing) == len(expected) and (_are_default(found) or _are_default(expected)):
        return data
    if missing:
        wanted = set(expected)
        unknown = [label for label in found if label not in wanted]
        instead = f", and has {listed(unknown)} instead" if unknown else ""
        raise ValueError(
            f"{name} lacks the columns {listed(missing)} that the model was fitted to{instead}; add or rename them "
            "(for absent dummies, use reindex with fill_value=0), or pass an array to match by position"
        )
    repeated = [*_repeated(expected), *(label for label in _repeated(found) if label in expected)]
    if repeated:
        raise ValueError(
            f"{name} cannot be matched to the model's columns, because several are named {repeated[0]!r}; "
            "give each its own name, or pass an array to match by position"
        )
    return data.iloc[:, [positions[label] for label in expected]]


def _are_default(labels: Sequence[Hashable]) -> bool:
    return list(labels) == list(range(len(labels)))


def _repeated(labels: Sequence[Hashable]) -> list[Hashable]:
    last_positions = {label: position for position, label in enumerate(labels)}
    return [label for position, label in enumerate(labels) if last_positions[label] != position]


def listed(labels: Sequence[Hashable]) -> str:
    rest = f" and {len(labels) - _NAMES_SHOWN} more" if len(labels) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, labels[:_NAMES_SHOWN])) + rest
