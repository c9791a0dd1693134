"""The matrix of features, wherever it lies and without a copy."""

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._checks import device_memory
from .._data.rows import as_tensor
from .._data.sparse import take_sparse_rows, to_csr

Order = NDArray[np.int64]

_CONVERTED_ENTRIES = 2**20
_RUN_BYTES = 2**20  # A file larger than memory is read in runs of this size,
_RUNS_MIXED = 256  # and this many are shuffled together.


class Design:
    def __init__(self, data: Any) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
            table = _from_scipy(data.tocsr()) if hasattr(data, "tocsr") else as_tensor(data, "X").detach()
        if table.ndim != 2 or 0 in table.shape:
            raise ValueError(f"X must have one example a row and at least one column, got shape {tuple(table.shape)}")
        self.sparse = table.layout != torch.strided
        self.device = table.device
        (self.rows, self.columns) = table.shape
        is_wide = table.dtype in (torch.float64, torch.int32, torch.int64)
        self.dtype = torch.float64 if is_wide else torch.float32
        self.table = to_csr(table).to(self.dtype) if self.sparse else table
        self.exceeds_memory = isinstance(data, np.memmap) and data.nbytes > device_memory(self.device) / 4
        if self.sparse:
            self.longest_row = self._check_indices()

    def _check_indices(self) -> int:
        """The compiled loops trust them."""
        starts = self.table.crow_indices()
        columns = self.table.col_indices()
        low, high = map(int, columns.aminmax()) if len(columns) else (0, 0)
        fits = (
            len(starts) == self.rows + 1
            and len(self.table.values()) == len(columns)
            and 0 <= low <= high < self.columns
        )
        if not fits or starts[0] != 0 or starts[-1] > len(columns) or starts.diff().min() < 0:
            raise ValueError(
                f"X is a damaged sparse matrix: its indices do not fit its shape {tuple(self.table.shape)}"
            )
        return int(starts.diff().max())

    def shuffle(self, seed: int) -> Order:
        random = np.random.default_rng(seed)
        if not self.exceeds_memory:
            return random.permutation(self.rows)
        run = max(1, _RUN_BYTES // self.table[0].nbytes)
        order = (random.permutation(-(-self.rows // run))[:, None] * run + np.arange(run)).ravel()
        order = order[order < self.rows]
        for start in range(0, self.rows, run * _RUNS_MIXED):
            random.shuffle(order[start : start + run * _RUNS_MIXED])
        return order

    def pieces(self, order: Order, multiple: int = 1) -> Iterator[tuple[Any, Order, Order]]:
        """For the compiled loops: a table, its rows to visit, and the examples that those are.

        Data that they cannot read in place is converted a little at a time, a `multiple` of rows in each piece.
        """
        table = self.table
        if self.sparse:
            yield (
                tuple(
                    part.contiguous().numpy() for part in (table.crow_indices(), table.col_indices(), table.values())
                ),
                order,
                order,
            )
        elif table.dtype == self.dtype and table.is_contiguous():
            yield table.numpy(), order, order
        else:
            size = -(-_CONVERTED_ENTRIES // (self.columns * multiple)) * multiple
            for examples in np.split(order, range(size, len(order), size)):
                yield self.take(torch.from_numpy(examples)).contiguous().numpy(), np.arange(len(examples)), examples

    def take(self, rows: Tensor) -> Tensor:
        """Some rows, dense."""
        return take_sparse_rows(self.table, rows, self.longest_row) if self.sparse else self.table[rows].to(self.dtype)

    def chunks(self) -> tuple[Tensor, ...]:
        """The indices of all rows, in pieces that are small when dense."""
        return torch.arange(self.rows, device=self.device).split(max(1, 16 * _CONVERTED_ENTRIES // self.columns))

    def check_finite(self) -> None:
        """It takes a pass over the data, so it is called only once something has come out as NaN."""
        if self.sparse:
            entries = (~self.table.values().isfinite()).nonzero()[:1, 0]
            bad = torch.searchsorted(self.table.crow_indices().long(), entries, right=True) - 1
        else:
            bad = torch.cat([rows[~self.take(rows).isfinite().all(1)][:1] for rows in self.chunks()])
        if len(bad):
            raise ValueError(f"X has NaN or infinite values, first in row {int(bad[0])}; drop or fill in those rows")


def _from_scipy(matrix: Any) -> Tensor:
    parts = [as_tensor(part, "X") for part in (matrix.indptr, matrix.indices, matrix.data)]
    return torch.sparse_csr_tensor(parts[0], parts[1], parts[2], matrix.shape, check_invariants=False)
