"""Sparse tables. Their indices are checked on the way in, because nothing that reads them checks bounds."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor


def _refuse(name: str, fault: str) -> ValueError:
    return ValueError(f"{name} is a corrupt sparse matrix: {fault}; build it again from its entries")


def _check_indices(indices: Any, size: int, name: str) -> None:
    if 0 not in indices.shape and not 0 <= indices.min() <= indices.max() < size:
        raise _refuse(name, f"an index runs from {int(indices.min())} to {int(indices.max())} on an axis of {size}")


def _check_compressed(pointers: Any, indices: Any, entries: int, sizes: tuple[int, int], name: str) -> None:
    """`sizes` are those of the compressed axis and of the other one."""
    is_whole = len(pointers) == sizes[0] + 1 and pointers[0] == 0 and pointers[-1] <= len(indices) == entries
    if not is_whole or (pointers[1:] < pointers[:-1]).any():
        raise _refuse(name, f"its {sizes[0] + 1} index pointers must rise from 0 to its {entries} entries")
    _check_indices(indices[: pointers[-1]], sizes[1], name)


def check_sparse(table: Tensor, name: str) -> None:
    """Refuse a sparse tensor whose indices lead outside it. PyTorch builds such without complaint."""
    if table.layout == torch.sparse_coo:
        for indices, size in zip(table._indices(), table.shape, strict=False):
            _check_indices(indices, size, name)
    elif table.layout != torch.strided and table.ndim == 2:
        values = table.values()
        block = values.shape[1:] or (1, 1)
        rows = table.shape[0] // block[0]
        columns = table.shape[1] // block[1]
        if table.layout in (torch.sparse_csr, torch.sparse_bsr):
            _check_compressed(table.crow_indices(), table.col_indices(), len(values), (rows, columns), name)
        else:
            _check_compressed(table.ccol_indices(), table.row_indices(), len(values), (columns, rows), name)


def scipy_entries(matrix: Any, name: str) -> tuple[Tensor, Any]:
    """Return the indices, of shape (2, entries), and the values of one of SciPy's sparse arrays."""
    if len(matrix.shape) != 2:
        raise ValueError(f"sparse {name} must have two dimensions, got shape {matrix.shape}")
    if hasattr(matrix, "indptr"):
        block = getattr(matrix, "blocksize", (1, 1))
        rows = matrix.shape[0] // block[0]
        columns = matrix.shape[1] // block[1]
        sizes = (columns, rows) if matrix.format == "csc" else (rows, columns)
        _check_compressed(matrix.indptr, matrix.indices, len(matrix.data), sizes, name)
    entries = matrix.tocoo()
    if not len(entries.row) == len(entries.col) == len(entries.data):
        raise _refuse(name, "its rows, columns and values differ in number")
    _check_indices(entries.row, matrix.shape[0], name)
    _check_indices(entries.col, matrix.shape[1], name)
    return torch.from_numpy(np.stack([entries.row, entries.col])), entries.data


def to_csr(table: Tensor) -> Tensor:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")
        return table if table.layout == torch.sparse_csr else table.to_sparse_coo().coalesce().to_sparse_csr()


def take_sparse_rows(table: Tensor, rows: Tensor, longest_row: int) -> Tensor:
    """Return some rows of a CSR table, dense. All are padded to one length, or a GPU would wait for the host."""
    row_starts = table.crow_indices()
    values = table.values()
    entries = row_starts[rows, None] + torch.arange(longest_row, device=rows.device)
    is_real = entries < row_starts[rows + 1, None]
    entries *= is_real
    dense = values.new_zeros(len(rows), table.shape[1])
    return dense.scatter_add_(1, table.col_indices()[entries].long(), values[entries].masked_fill(~is_real, 0))
