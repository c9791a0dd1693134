"""The matrix of features, wherever it lies and without a copy."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._checks import device_memory
from ..._data.frames import column_names
from ..._data.rows import as_tensor
from ..._data.sparse import check_sparse, scipy_entries, take_sparse_rows, to_csr
from ..._kernels.linear.arguments import Indices, SparseRows, Table, Visits

_CONVERTED_ENTRIES = 2**20  # A table that the kernels cannot read in place is converted this many at a time.
_RUN_BYTES = 2**20  # A file larger than memory is read in runs of this size,
_RUNS_MIXED = 256  # and this many are shuffled together.


class Design:
    """A table with one example a row.

    Args:
        on_cpu: Copy it to the CPU if it is elsewhere. That is also done for Apple's GPUs, which have no float64.

    Attributes:
        home: The device that it came from, to which its model goes.
        names: The labels of a frame's columns, or None.
        table: A dense tensor of any type, or one of floats in CSR form.
        dtype: The type of float in which it is read, which is also that of its model.
        stored: The number of entries that it holds.
    """

    def __init__(self, data: Any, *, on_cpu: bool = False) -> None:
        if isinstance(data, np.ndarray) and data.dtype.kind == "u" and data.itemsize > 2:
            data = data.astype(np.float64)  # PyTorch cannot index these, and float32 would lose their digits.
        table = _from_scipy(data) if hasattr(data, "tocsr") else as_tensor(data, "X").detach()
        if table.ndim != 2 or 0 in table.shape:
            raise ValueError(f"X must have one example a row and at least one column, got shape {tuple(table.shape)}")
        self.home = table.device
        self.names = column_names(data)
        if on_cpu or table.is_mps:
            table = table.cpu()
        self.sparse = table.layout != torch.strided
        self.device = table.device
        self.rows, self.columns = table.shape
        is_wide = table.dtype in (torch.float64, torch.int32, torch.int64)
        self.dtype = torch.float64 if is_wide else torch.float32
        self.exceeds_memory = isinstance(data, np.memmap) and data.nbytes > device_memory(self.device) / 4
        if self.sparse:
            check_sparse(table, "X")
            self.table = to_csr(table).to(self.dtype)
            self.longest_row = int(self.table.crow_indices().diff().max())
        elif table.numel() <= _CONVERTED_ENTRIES:
            self.table = table.to(self.dtype).contiguous()
        else:
            self.table = table
        self.stored = len(self.table.values()) if self.sparse else table.numel()

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle a sparse table as its parts, which PyTorch reads back without a warning."""
        origin = {"home": self.home, "names": self.names}
        return (_from_parts, (*self._parts(), self.columns), origin) if self.sparse else (Design, (self.table,), origin)

    def __deepcopy__(self, memo: Any) -> "Design":
        """It is never changed, so copies of a solution can share it."""
        return self

    def _derive(self, other: "Design") -> "Design":
        other.home = self.home
        other.names = self.names
        return other

    def _parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.table.crow_indices(), self.table.col_indices(), self.table.values()

    @staticmethod
    def joined(designs: Sequence["Design"]) -> "Design":
        """Return a copy of the rows of all, in the layout and type of the first."""
        first = designs[0]
        if not first.sparse:
            return first._derive(Design(torch.cat([each.table.to_dense().to(first.dtype) for each in designs])))
        tables = [each.table if each.sparse else to_csr(each.table) for each in designs]
        lengths = torch.cat([table.crow_indices().diff().long() for table in tables])
        columns = torch.cat([table.col_indices() for table in tables])
        values = torch.cat([table.values().to(first.dtype) for table in tables])
        return first._derive(_from_parts(_starts_of(lengths), columns, values, first.columns))

    def select(self, rows: Tensor) -> "Design":
        """Return a copy of some rows, in this layout."""
        if not self.sparse:
            return self._derive(Design(self.take(rows)))
        starts, columns, values = self._parts()
        lengths = (starts[rows + 1] - starts[rows]).long()
        new_starts = _starts_of(lengths)
        moves = (starts[rows] - new_starts[:-1]).repeat_interleave(lengths)
        entries = moves + torch.arange(len(moves), device=self.device)
        return self._derive(_from_parts(new_starts, columns[entries], values[entries], self.columns))

    def without_repeats(self) -> "Design":
        """Return it with the entries that a sparse row has in one column added up, as the kernels need."""
        if not self.sparse or self.device.type != "cpu":
            return self

        from ..._kernels.linear.passes import has_repeats

        if not has_repeats(self._sparse_rows()):
            return self
        return self._derive(Design(self.table.to_sparse_coo()._coalesced_(False)))

    def _sparse_rows(self) -> SparseRows:
        return SparseRows(*(part.contiguous().numpy() for part in self._parts()))

    def take(self, rows: Tensor) -> Tensor:
        """Return some rows as a dense tensor of floats."""
        if self.sparse:
            return take_sparse_rows(self.table, rows, self.longest_row)
        return self.table.index_select(0, rows).to(self.dtype)

    def chunks(self, rows: Tensor | None = None) -> tuple[Tensor, ...]:
        """Return the indices `rows`, or those of all rows, in pieces that are small when dense."""
        rows = torch.arange(self.rows, device=self.device) if rows is None else rows
        entries = _CONVERTED_ENTRIES // 4 if self.device.type == "cpu" else 16 * _CONVERTED_ENTRIES
        return rows.split(max(1, entries // self.columns))

    def shuffle(self, seed: int, count: int | None = None, run: int = 1) -> Indices:
        """Return a random order of the rows, or of `count` things that lie along them, in runs of `run` neighbours."""
        count = self.rows if count is None else count
        rng = np.random.default_rng(seed)
        if not self.exceeds_memory:
            return rng.permutation(count) if run == 1 else _shuffled_runs(rng, count, run)
        run = max(1, _RUN_BYTES // self.table[0].nbytes)
        order = _shuffled_runs(rng, count, run)
        for start in range(0, count, run * _RUNS_MIXED):
            rng.shuffle(order[start : start + run * _RUNS_MIXED])
        return order

    def pieces(self, order: Indices, multiple: int = 1) -> Iterator[tuple[Table, Visits]]:
        """Yield tables for the kernels, each with its part of the rows in `order`.

        Data that they cannot read in place is converted a little at a time, a `multiple` of rows in each piece.
        """
        if self.sparse:
            yield self._sparse_rows(), Visits(order, order)
        elif self.table.dtype == self.dtype and self.table.is_contiguous():
            yield self.table.numpy(), Visits(order, order)
        else:
            size = -(-_CONVERTED_ENTRIES // (self.columns * multiple)) * multiple
            for start in range(0, len(order), size):
                examples = order[start : start + size]
                table = self.take(torch.from_numpy(examples)).contiguous().numpy()
                yield table, Visits(np.arange(len(examples)), examples)

    def check_finite(self) -> None:
        """Refuse NaN and infinities. It takes a pass, so it is called only once a result has come out as one."""
        if self.sparse:
            entries = (~self.table.values().isfinite()).nonzero()[:1, 0]
            bad = torch.searchsorted(self.table.crow_indices().long(), entries, right=True) - 1
        else:
            bad = torch.cat([rows[~self.take(rows).isfinite().all(1)][:1] for rows in self.chunks()])
        if len(bad):
            raise ValueError(f"X has NaN or infinite values, first in row {int(bad[0])}; drop or fill in those rows")


def _shuffled_runs(rng: np.random.Generator, count: int, run: int) -> Indices:
    order = (rng.permutation(-(-count // run))[:, None] * run + np.arange(run)).ravel()
    return order[order < count]


def _starts_of(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


def _csr(starts: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        starts = starts.to(columns.dtype)
        return torch.sparse_csr_tensor(starts, columns, values, shape, device=values.device, check_invariants=False)


def _from_parts(starts: Tensor, columns: Tensor, values: Tensor, width: int) -> Design:
    return Design(_csr(starts, columns, values, (len(starts) - 1, width)))


def _from_scipy(matrix: Any) -> Tensor:
    if matrix.format != "csr" or matrix.ndim != 2:
        scipy_entries(matrix, "X")  # It checks the indices, which SciPy's conversion trusts.
    matrix = matrix.tocsr()
    starts, columns, values = (as_tensor(part, "X") for part in (matrix.indptr, matrix.indices, matrix.data))
    return _csr(starts, columns, values, matrix.shape)
