"""The observed entries of a matrix, in whatever form they came."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._checks import check_count
from ..._data.frames import column_names, is_frame, is_series, match_columns
from ..._data.rows import as_table, as_tensor
from ..._warn import warn
from .._solutions.ids import UNSEEN, Ids
from .._solutions.modules import LowRank

_MOST_LOG_COLUMNS = 8  # A frame of up to so many, which starts with two columns of ids, may be a log of ratings.
_MOST_SPREAD_RATIO = 20


@dataclass
class Entries:
    """Rows, columns and values, each of shape (entries,).

    Attributes:
        counts: How many entries there are in each row, and in each column.
        ids: What the rows and the columns stand for, unless they came as indices.
        names: The labels of a frame's columns of users, items and ratings.
    """

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]
    counts: tuple[Tensor, Tensor]
    ids: tuple[Ids, Ids] | None = None
    names: list[Hashable] | None = None

    @classmethod
    def read(cls, observed: Any, shape: Any, known: tuple[Ids, Ids] | None, names: list[Hashable] | None) -> "Entries":
        """`known` and `names` are the `ids` and `names` of a fit that is resumed."""
        observed = match_columns(observed, names, "observed")
        if is_frame(observed) and _holds_triples(observed):
            triples = [column for _, column in observed.items()]
            return replace(cls._from_ids(triples, shape, known), names=column_names(observed))
        if is_frame(observed):
            _warn_of_numbered_labels(observed)
        if not _is_three_sequences(observed):
            return cls._from_matrix(as_table(observed, "observed"))
        if known is not None or not (_is_numeric(observed[0]) and _is_numeric(observed[1])):
            return cls._from_ids(observed, shape, known)
        rows, columns, values = (as_tensor(each, "observed").detach() for each in observed)
        return cls._from_indices(rows, columns, values, shape)

    @classmethod
    def _from_matrix(cls, table: Tensor) -> "Entries":
        if table.ndim != 2:
            raise ValueError(f"observed must be a matrix or (rows, columns, values), got shape {tuple(table.shape)}")
        if table.layout != torch.strided:  # Coalescing would add up two ratings of one entry.
            table = table.to_sparse_coo()
            rows, columns = table._indices()
            return cls._from_indices(rows, columns, table._values(), table.shape)
        narrow = table if len(table) > table.shape[1] else table.T
        if narrow.shape[1] in (3, 4) and len(narrow) > 10 and not table.isnan().any():
            pairs = narrow[:, :2].double()
            if (pairs == pairs.abs().round()).all():
                warn(
                    f"observed, of shape {tuple(table.shape)}, is read as a matrix with no gaps; if it lists rows, "
                    "columns and values, pass them as a tuple of three, or as a frame"
                )
        _warn_of_mixed_units(table)
        rows, columns = (~table.isnan()).nonzero(as_tuple=True)
        return cls._from_indices(rows, columns, table[rows, columns], table.shape)

    @classmethod
    def _from_ids(cls, triples: Any, shape: Any, known: tuple[Ids, Ids] | None) -> "Entries":
        if shape is not None:
            raise ValueError("shape is for indices, and observed has ids, which are counted; leave it out")
        values = as_tensor(triples[2], "the third part of observed, its values,").detach()
        if known is None:
            row_ids, rows = Ids.number(triples[0], "observed")
            column_ids, columns = Ids.number(triples[1], "observed")
        else:
            row_ids, column_ids = known
            rows = row_ids.positions(triples[0], "observed")
            columns = column_ids.positions(triples[1], "observed")
            if UNSEEN in rows or UNSEEN in columns:
                raise ValueError("observed has ids that the model in resume lacks; fit all the entries afresh")
        shape = (len(row_ids.values), len(column_ids.values))
        entries = cls._from_indices(torch.from_numpy(rows), torch.from_numpy(columns), values, shape)
        return replace(entries, ids=(row_ids, column_ids))

    @classmethod
    def _from_indices(cls, rows: Tensor, columns: Tensor, values: Tensor, shape: Any) -> "Entries":
        if values.ndim != 1 or not rows.shape == columns.shape == values.shape or not len(values):
            found = ", ".join(str(tuple(each.shape)) for each in (rows, columns, values))
            raise ValueError(f"observed needs rows, columns and values of one length, at least 1; got shapes {found}")
        remedy = "or pass a frame of (user, item, rating), which may have any ids"
        if rows.is_floating_point() or columns.is_floating_point() or min(rows.min(), columns.min()) < 0:
            raise ValueError(f"observed needs rows and columns that are whole numbers from 0; convert them, {remedy}")
        if not values.isfinite().all():
            raise ValueError("observed has NaN or infinite values; leave those entries out")
        needed = (int(rows.max()) + 1, int(columns.max()) + 1)
        if max(needed) > max(2**24, 100 * len(values)) or max(needed) > 2**32:
            raise ValueError(
                f"observed has the index {max(needed) - 1} among {len(values)} entries; "
                f"number rows and columns from 0, {remedy}"
            )
        height, width = (check_count("shape", size, least) for size, least in zip(shape or needed, needed, strict=True))
        rows, columns = (each if each.dtype == torch.int32 else each.long() for each in (rows, columns))
        rows = rows.to(values.device)
        columns = columns.to(values.device)
        counts = (rows.bincount(minlength=height), columns.bincount(minlength=width))
        return cls(rows, columns, values if values.dtype == torch.float64 else values.float(), (height, width), counts)

    def standardised(self, mean: float, spread: float) -> "Entries":
        return replace(self, values=(self.values - mean).div_(spread))

    def restore_units(self, model: LowRank, mean: float, spread: float) -> None:
        """Turn a model of the `standardised` entries into one of these, with their ids."""
        for parameter in model.parameters():
            parameter.mul_(spread ** (1 / parameter.ndim))
        model.mean.fill_(mean)
        model._ids = self.ids


def _warn_of_numbered_labels(frame: Any) -> None:
    """A pivot table's ids, if they are numbers, would be taken for positions when the model is called."""
    for labels in (frame.columns, frame.index):
        is_axis_of_ids = labels is frame.columns or labels.name is not None
        if is_axis_of_ids and labels.dtype.kind in "iu" and (labels != np.arange(len(labels))).any():
            warn(
                f"observed is read as a matrix, so the model takes positions from 0, not labels such as {labels[-1]}; "
                "to use the labels, pass observed.stack().dropna().reset_index(), or else pass observed.to_numpy()"
            )
            return


def _warn_of_mixed_units(table: Tensor) -> None:
    """All entries share one level of noise, so a column in small units would be filled with the errors of the rest."""
    if len(table) < 20 or not table.numel():
        return
    sample = table[:: 1 + len(table) // 1000].float()
    spreads = (sample - sample.nanmedian(0).values).abs().nanmedian(0).values
    spreads = spreads[spreads > 0]
    if len(spreads) and spreads.max() > _MOST_SPREAD_RATIO * spreads.median():
        warn(
            f"observed has columns of very different spreads, {float(spreads.max()):.3g} beside "
            f"{float(spreads.median()):.3g}, and the small ones will be filled badly; standardise each column first"
        )


def _is_numeric(sequence: Any) -> bool:
    if is_series(sequence):
        return sequence.dtype.kind in "biuf"
    return isinstance(sequence, Tensor) or np.asarray(sequence).dtype.kind in "biuf"


def _is_three_sequences(observed: Any) -> bool:
    """A list may also be the three rows of a matrix, unless the first two are not real numbers."""
    if not isinstance(observed, tuple | list) or len(observed) != 3:
        return False
    return isinstance(observed, tuple) or not any(
        _is_numeric(each) and as_tensor(each, "observed").is_floating_point() for each in observed[:2]
    )


def _holds_triples(frame: Any) -> bool:
    """Tell a frame of (user, item, rating) from one that is the matrix, and refuse one that could be either."""
    if frame.shape[1] < 3:
        return False
    first_two = [frame.iloc[:, position] for position in (0, 1)]
    are_ids = all(not _is_numeric(column) or (column.dropna() % 1 == 0).all() for column in first_two)
    if not are_ids or frame.shape[1] > _MOST_LOG_COLUMNS:
        return False
    # Gaps turn whole numbers into floats, in a matrix of ratings as among ids. But ids take many more values.
    if any(column.dtype.kind in "iuf" and column.hasnans for column in first_two):
        is_matrix = all(map(_is_numeric, first_two)) and max(column.nunique() for column in first_two) <= 11
        if is_matrix or frame.iloc[:, 2].hasnans:
            return False
    if frame.shape[1] > 3:
        raise ValueError(
            f"observed has the columns {column_names(frame)}, which may be a matrix or a list of ratings; select the "
            "three of user, item and rating, in that order, or for a matrix pass observed.to_numpy()"
        )
    return True
