"""Sparse quadratic functions of binary variables."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._checks import check_count
from ..._data.rows import as_table, as_tensor
from ..._kernels.spins.couplings import Couplings


class Quadratic:
    """The log-density xᵀJx + hᵀx + offset, for which `sample` and `anneal` have a compiled path.

    Args:
        couplings: J: a square matrix, dense or sparse, from PyTorch, NumPy or SciPy. Both J[i, j] and J[j, i] count.
            To minimise a QUBO, pass −Q.
        fields: h.
        spins: The variables are −1 and 1, as in an Ising model, and not 0 and 1.

    Example:
        >>> triangle = Quadratic.max_cut([[0, 1], [1, 2], [0, 2]])
        >>> triangle(torch.tensor([[0, 0, 0], [0, 1, 1]])).tolist()
        [0.0, 2.0]
    """

    def __init__(self, couplings: Any, fields: Any = None, *, spins: bool = False, offset: float = 0.0) -> None:
        matrix = as_table(couplings, "couplings")
        if matrix.ndim != 2 or matrix.shape[0] != matrix.shape[1] or not len(matrix):
            raise ValueError(f"couplings must be a square matrix, got shape {tuple(matrix.shape)}")
        self.size = len(matrix)
        self.spins = bool(spins)
        self.offset = float(offset)
        self._matrix = matrix.cpu().double().to_sparse_coo().coalesce()
        self._fields = torch.zeros(self.size, device="cpu") if fields is None else as_tensor(fields, "fields").detach()
        self._fields = self._fields.cpu().double()
        if self._fields.shape != (self.size,):
            raise ValueError(f"fields must have shape ({self.size},) as couplings has, got {tuple(self._fields.shape)}")
        if not (self._matrix.values().isfinite().all() and self._fields.isfinite().all()):
            raise ValueError("couplings or fields has NaN or infinite values; use a large finite penalty")

    @classmethod
    def max_cut(cls, edges: Any, weights: Any = None, *, nodes: int | None = None) -> "Quadratic":
        """The weight of the edges between the nodes at 0 and those at 1. `edges` has a pair of nodes in each row."""
        pairs = as_tensor(edges, "edges").cpu()
        if pairs.ndim != 2 or pairs.shape[1] != 2 or pairs.is_floating_point() or not len(pairs) or pairs.min() < 0:
            raise ValueError(
                f"edges must be pairs of node numbers from 0, got {pairs.dtype} of shape {tuple(pairs.shape)}"
            )
        size = check_count("nodes", nodes or int(pairs.max()) + 1, int(pairs.max()) + 1)
        values = torch.ones_like(pairs[:, 0]) if weights is None else as_tensor(weights, "weights")
        values = values.cpu().double()
        if values.shape != (len(pairs),):
            raise ValueError(
                f"weights must have one value for each of {len(pairs)} edges, got shape {tuple(values.shape)}"
            )
        degrees = values.new_zeros(size).index_add_(0, pairs.long().T.flatten(), values.repeat(2))
        return cls(
            torch.sparse_coo_tensor(pairs.T, -2 * values, (size, size), device="cpu", check_invariants=True), degrees
        )

    def __call__(self, states: Tensor) -> Tensor:
        """The value of each row of `states`, in float64 where the device has it."""
        if not isinstance(states, Tensor) or states.shape[1:] != (self.size,):
            raise ValueError(f"a state of this model is a tensor of shape (chains, {self.size})")
        return self._couplings.values(self._to_spins(states))

    def _to_spins(self, states: Tensor) -> Tensor:
        return (states > 0).to(torch.int8) * 2 - 1

    def _from_spins(self, spins: Tensor, like: Tensor) -> Tensor:
        return (spins if self.spins else spins > 0).to(like.dtype)

    @cached_property
    def _couplings(self) -> Couplings:
        """The same function of spins s: with x = (s + 1) / 2 if need be, and s² = 1."""
        (rows, columns) = self._matrix.indices()
        values = self._matrix.values()
        fields = self._fields
        offset = self.offset
        if not self.spins:
            values, offset = values / 4, offset + float(values.sum() / 4 + fields.sum() / 2)
            fields = (fields / 2).index_add(0, rows, values).index_add(0, columns, values)
        apart = rows != columns
        indices = torch.stack([rows, columns])[:, apart]
        half = torch.sparse_coo_tensor(indices, values[apart], self._matrix.shape, device="cpu", check_invariants=False)
        return Couplings((half + half.T).coalesce(), fields, offset + float(values[~apart].sum()))
