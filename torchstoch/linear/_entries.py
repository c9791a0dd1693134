"""The observed entries of a matrix, in whatever form they came."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._checks import check_count
from .._data.rows import as_table, as_tensor


@dataclass
class Entries:
    """`counts` says how many there are in each row, and in each column."""

    rows: Tensor
    columns: Tensor
    values: Tensor
    shape: tuple[int, int]
    counts: tuple[Tensor, Tensor]

    @classmethod
    def read(cls, observed: Any, shape: Any) -> "Entries":
        if isinstance(observed, tuple) and len(observed) == 3:
            rows, columns, values = (as_tensor(each, "observed").detach() for each in observed)
        elif (table := as_table(observed, "observed")).ndim != 2:
            raise ValueError(f"observed must be a matrix or (rows, columns, values), got shape {tuple(table.shape)}")
        elif table.layout == torch.strided:
            rows, columns = (~table.isnan()).nonzero(as_tuple=True)
            values = table[rows, columns]
            shape = table.shape
        else:  # Coalescing would add up two ratings of one entry.
            table = table.to_sparse_coo()
            (rows, columns) = table._indices()
            values = table._values()
            shape = table.shape
        if values.ndim != 1 or not rows.shape == columns.shape == values.shape or not len(values):
            found = ", ".join(str(tuple(each.shape)) for each in (rows, columns, values))
            raise ValueError(f"observed needs rows, columns and values of one length, at least 1; got shapes {found}")
        if rows.is_floating_point() or columns.is_floating_point() or min(rows.min(), columns.min()) < 0:
            raise ValueError(
                "observed needs rows and columns that are whole numbers from 0; see numpy.unique's return_inverse"
            )
        if not values.isfinite().all():
            raise ValueError("observed has NaN or infinite values; leave those entries out")
        needed = int(rows.max()) + 1, int(columns.max()) + 1
        if max(needed) > max(2**24, 100 * len(values)) or max(needed) > 2**32:
            raise ValueError(
                f"observed has the index {max(needed) - 1} among {len(values)} entries; number rows and columns from 0"
            )
        height, width = (check_count("shape", size, least) for size, least in zip(shape or needed, needed, strict=True))
        rows, columns = (each if each.dtype == torch.int32 else each.long() for each in (rows, columns))
        counts = rows.bincount(minlength=height), columns.bincount(minlength=width)
        return cls(rows, columns, values if values.dtype == torch.float64 else values.float(), (height, width), counts)

    def standardised(self, mean: float, spread: float) -> "Entries":
        return replace(self, values=(self.values - mean).div_(spread))
